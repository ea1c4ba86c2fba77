"""A run's state and variables on disk."""

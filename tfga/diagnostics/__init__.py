"""Checking that a split batch gives the result of the full batch."""

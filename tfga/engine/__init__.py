"""Tracing an objective into compiled loops, and running plans through them."""

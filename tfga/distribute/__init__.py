"""Replicas and workers: tracing on each, and communication between them."""

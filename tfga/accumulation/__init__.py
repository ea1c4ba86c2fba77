"""Replica-local buffers, and the update that reduces and applies them."""

"""Selecting the micro-batch size and the use of XLA."""

"""Equivalent forms of a few ops, which run faster on a CPU."""

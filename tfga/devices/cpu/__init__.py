"""The CPU's policy, and the optimizations that were measured on one."""

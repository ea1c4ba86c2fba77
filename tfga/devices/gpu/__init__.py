"""The policy for GPUs, and their memory."""

"""What happens between calls of the compiled loop."""

"""The commands: flags, gin and the strategy."""

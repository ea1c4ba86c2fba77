"""Reading examples, and planning which go into each micro-batch."""

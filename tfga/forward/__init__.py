"""The state that a forward pass touches: random draws, statistics and variable writes."""

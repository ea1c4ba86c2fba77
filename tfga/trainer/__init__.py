"""`Trainer`: the outer loop and its callbacks."""

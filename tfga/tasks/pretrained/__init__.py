"""Fine-tuning keras-hub's pretrained models on the user's files."""

"""Private: training adapters and whole models on the PyTorch back end."""

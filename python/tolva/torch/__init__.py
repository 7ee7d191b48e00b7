"""PyTorch functions and modules."""

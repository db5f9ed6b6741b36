"""The arithmetic that the families' references share, in plain PyTorch."""

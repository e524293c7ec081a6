"""The third level: whole programs, against eager PyTorch."""

"""The Intel XPU target. Build workers import this package, so it must not import torch."""

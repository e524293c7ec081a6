"""What eager PyTorch would do with a graph: which calls it makes, and which it refuses."""

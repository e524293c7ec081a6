"""Matmuls and convolutions on `tl.dot`."""

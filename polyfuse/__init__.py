"""Polyfuse: a compiler for PyTorch models."""

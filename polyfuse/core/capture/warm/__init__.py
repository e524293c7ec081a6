"""Warm starts: what one process traced and compiled, taken up by another."""

"""Warm starts: a graph that one process compiled, taken from the cache by another."""

"""The way from a lowered program to a function."""

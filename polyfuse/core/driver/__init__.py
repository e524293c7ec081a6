"""The compiler's driver: from a lowered program to a function."""

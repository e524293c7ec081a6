"""Users' programs. Each file stands alone, so that any backend can replay it by its path."""

"""The executable, its memory and its host code. Nothing here compiles."""

"""From an ATen graph to a program."""

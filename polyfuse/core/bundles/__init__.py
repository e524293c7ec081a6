"""A kernel launch as something to keep, guard and replay."""

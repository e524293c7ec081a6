"""Saving a kernel launch as a bundle, launching between guard bands, and recording crashes."""

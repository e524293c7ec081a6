"""Gradients of gradients: `higher_order=True`, and the error that a second pass gets without it."""

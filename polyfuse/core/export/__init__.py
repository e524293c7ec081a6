"""Exported programs: tracing a whole model, the file, and calling what it holds."""

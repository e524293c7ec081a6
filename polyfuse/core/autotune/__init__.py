"""Measuring candidates on the device, and remembering the fastest."""

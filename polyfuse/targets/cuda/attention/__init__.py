"""Attention on the tensor cores, and the choice between that and the library's."""

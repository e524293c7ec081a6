"""The first level: kernels as IR text, against the reference interpreter."""

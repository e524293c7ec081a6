"""Finding targets, building kernels, and running what was built."""

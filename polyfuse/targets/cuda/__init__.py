"""The CUDA target: loop nests become Triton kernels. Build workers import this, so it is empty."""

"""Writing a C library: host code, and its link with the kernels. See docs/c-library.md."""

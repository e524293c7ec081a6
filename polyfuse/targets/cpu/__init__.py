"""The CPU target: explicit SIMD in C++, on the threads of torch."""

"""A test bench that runs the XPU target's own SPIR-V, in its GPU schedules, on an NVIDIA GPU.

    cd tests && polyfuse conform --target xpu_bench.target:BenchTarget

It tests barriers, shuffles, local memory and coalescing under real parallelism. It says nothing of
Intel's compiler, or of an Intel GPU's speed. Build workers import this package: keep torch out.
"""

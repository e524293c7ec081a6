"""Running kernels in the reference interpreter, to compare a rewrite with its original."""

import torch

from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.verifier import verify_kernel
from polyfuse.core.reference.interpreter import run_kernel


def kernel_of(text):
    (kernel,) = parse(text).steps
    verify_kernel(kernel)
    return kernel


def random_memory(kernels, **sizes):
    """Small negative numbers: sums are exact, and a 0 in place of an identity wins a maximum."""
    generator = torch.Generator().manual_seed(0)
    return {
        b: torch.randint(-9, 0, (b.span.evaluate(sizes),), generator=generator).to(b.dtype.torch)
        for b in dict.fromkeys(b for kernel in kernels for b in kernel.buffers)
    }


def outputs(kernels, whole, **sizes):
    """What the buffers of `whole` hold once `kernels` have run in turn."""
    tensors = random_memory([whole, *kernels], **sizes)
    for kernel in kernels:
        run_kernel(kernel, tensors, sizes)
    return [tensors[b].tolist() for b in whole.buffers]

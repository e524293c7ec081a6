"""The target's one module that uses what torch does not document."""

import torch


def current_queue(device: torch.device) -> int:
    """The address of the current stream's `sycl::queue`, which keeps kernels in torch's order."""
    return int(torch.xpu.current_stream(device).sycl_queue)

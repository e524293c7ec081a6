"""The CUDA target's own lowerings, which suit cuBLAS and cuDNN or take their place."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from polyfuse.sdk import DType, access, nonnegative
from polyfuse.sdk.lowering import (
    ChannelsLastConvolutions,
    Graph,
    Settings,
    Tensor,
    Unsupported,
    WideDepthwise,
    depth_in_groups,
    integer_matmul,
    rows_in_groups,
)
from polyfuse.targets.cuda.aligned_rows import aligned_matmul
from polyfuse.targets.cuda.gpus import Gpu
from polyfuse.targets.cuda.matmuls.form import can_be_grouped
from polyfuse.targets.cuda.short_sorts import sort

aten = torch.ops.aten

# `_int_mm` refuses fewer rows, and a depth or columns that are no multiple of this.
_FEWEST_INTEGER_ROWS, _INTEGER_UNIT = 17, 8
_FEWEST_FOR_DEPTHWISE = 1 << 20  # elements
_GROUPED_BY_CUTLASS = 90, 100, 103  # Elsewhere the library loops on the host, and waits for `ends`.


class _Convolutions(ChannelsLastConvolutions):
    def forward(
        self, graph: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
    ) -> Tensor:
        """A large depthwise convolution is a loop, which takes on the work that follows it."""
        is_large = x.numel.hint >= _FEWEST_FOR_DEPTHWISE and x.dtype.arithmetic is DType.F32
        if is_large and (
            form := WideDepthwise.of(graph, x, weight, graph.result.shape, Settings(*rest))
        ):
            return form.result(bias)
        return super().forward(graph, x, weight, bias, *rest)

    def rounds_before_bias(self, graph: Graph, settings: Settings) -> bool:
        """Eager adds the bias to cuDNN's result. Its own depthwise kernel starts from the bias."""
        return not graph.on_host and bool(settings.groups == 1)


def lowerings(gpu: Gpu) -> dict[Any, Callable[..., Any]]:
    return {
        **_Convolutions().lowerings(),
        aten.mm.default: aligned_matmul,
        aten.addmm.default: aligned_matmul,
        aten.sort.default: sort,
        aten.sort.stable: sort,
        aten._int_mm.default: _integer_matmul,
        aten._grouped_mm.default: partial(_grouped_matmul, gpu),
    }


def _integer_matmul(graph: Graph, a: Tensor, b: Tensor) -> Tensor:
    if any(access.divisor(n) % _INTEGER_UNIT or not nonnegative(n - 1) for n in b.shape):
        raise Unsupported("the library may refuse these sizes")
    if not graph.on_host:
        message = f"self.size(0) needs to be greater than {_FEWEST_INTEGER_ROWS - 1}"
        graph.require_size(a.shape[0] - _FEWEST_INTEGER_ROWS, RuntimeError, message)
    return integer_matmul(graph, a, b)


def _grouped_matmul(
    gpu: Gpu,
    graph: Graph,
    a: Tensor,
    b: Tensor,
    ends: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if bias is not None or not a.dtype.is_half or not nonnegative(a.shape[-1] - 2):
        raise Unsupported("only the library has this form")
    if b.rank == 3 and not can_be_grouped(b.shape[0]):
        raise Unsupported("each row would read its own weights")
    is_one_call = a.dtype is DType.BF16 and gpu.capability in _GROUPED_BY_CUTLASS
    if is_one_call and (b.rank == 2 or not gpu.has_descriptors):
        raise Unsupported("the library is faster")
    return (depth_in_groups if b.rank == 2 else rows_in_groups)(graph, a, b, ends)

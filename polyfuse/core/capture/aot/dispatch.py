"""Changes to PyTorch's tracing dispatcher that hold while Polyfuse traces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polyfuse.core.capture.aot import eager_rules
from polyfuse.core.lowering.interpolation import RESIZE_OPERATORS
from polyfuse.core.torch_internals.dispatcher import DispatchKey, traced_as
from polyfuse.core.torch_internals.dynamo import compile_lock
from polyfuse.core.torch_internals.fakes import faked_as, guard_or_false
from polyfuse.core.torch_internals.tensors import suggested_memory_format

aten = torch.ops.aten
_EXPANDING = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
EXPANDED = (
    aten.hardshrink.default,
    aten.multi_margin_loss.default,
    aten.multilabel_margin_loss_forward.default,
)


@contextmanager
def keeping_operators_whole() -> Iterator[None]:
    """Trace resizing as the operators that eager runs, and others by `eager_rules`.

    PyTorch's tracing dispatcher expands resizes before any table is consulted, into dozens of
    nodes that get some sizes wrong. It is off outside tracing, so eager sees no change.
    """
    # The tables are the whole process's, so one thread changes them at a time.
    with compile_lock, ExitStack() as stack:
        for name in RESIZE_OPERATORS:
            packet, backward = getattr(aten, name), getattr(aten, f"{name}_backward").default
            sized = partial(_resize_to_size, packet.default)
            stack.enter_context(traced_as(packet.default, dict.fromkeys(_EXPANDING)))
            stack.enter_context(traced_as(packet.vec, dict.fromkeys(_EXPANDING, sized)))
            stack.enter_context(traced_as(backward, {DispatchKey.Meta: _resize_gradient_like}))
        for operator, kernels in eager_rules.tracing_kernels():
            stack.enter_context(traced_as(operator, kernels))
        for operator, rule in eager_rules.FAKE_RESULTS.items():
            stack.enter_context(faked_as(operator, rule))
        yield


@contextmanager
def showing_expanded_operators() -> Iterator[None]:
    """Do not expand, while tracing, operators whose expansions accept types that eager refuses."""
    with compile_lock, ExitStack() as stack:
        for operator in EXPANDED:
            stack.enter_context(traced_as(operator, dict.fromkeys(_EXPANDING)))
        yield


def _resize_to_size(operator: Any, x: Tensor, size: Any, *settings: Any) -> Any:
    """The overload that takes a size or scales, without fixing symbolic sizes as eager's does."""
    *flags, scales = settings
    if size is None:
        size = [_scaled_extent(n, scale) for n, scale in zip(x.shape[2:], scales, strict=True)]
    if scales and x.is_cpu and operator.name().rstrip("123d").endswith("linear"):
        # The host's linear kernels copy along a dimension that keeps its size.
        kept = [guard_or_false(m == n) for m, n in zip(size, x.shape[2:], strict=True)]
        scales = [None if same else scale for same, scale in zip(kept, scales, strict=True)]
    return operator(x, size, *flags, *(scales or ()))


def _scaled_extent(extent: Any, scale: float) -> Any:
    whole = extent * int(scale)
    if int(scale) == scale:
        return whole
    scaled = torch.sym_int(extent * scale)
    # Eager has shortcuts for a size that stays or doubles, so the lowering must see those.
    return whole if int(scale) in (1, 2) and guard_or_false(scaled == whole) else scaled


def _resize_gradient_like(grad: Tensor, size: Any, shape: Sequence[int], *_: Any) -> Any:
    """Most of eager's shape rules for these gradients take no symbolic sizes."""
    layout = suggested_memory_format(grad)
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=layout)

"""Where tracing disagrees with eager's kernels on strides, aliases or errors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polyfuse.core.torch_internals.dispatcher import DispatchKey, kernel_of
from polyfuse.core.torch_internals.fakes import guard_or_false, hint
from polyfuse.core.torch_internals.tensors import suggested_memory_format

aten = torch.ops.aten
Rule = Callable[..., Any]


def _in_format_of_input(usual: Rule, x: Tensor, *args: Any) -> Any:
    result, layout = usual(x, *args), suggested_memory_format(x)
    if isinstance(result, Tensor):
        return result.contiguous(memory_format=layout)
    return result[0].contiguous(memory_format=layout), *result[1:]


def _roll(usual: Rule, x: Tensor, shifts: Any, dims: Any = ()) -> Any:
    return _in_format_of_input(usual, x, shifts, dims) if dims else usual(x, shifts, dims)


def _of_contiguous(usual: Rule, *args: Any) -> Any:
    return usual(*[x.contiguous() if isinstance(x, Tensor) else x for x in args])


def _in_order_of_operands(usual: Rule, a: Any, b: Any, **kwargs: Any) -> Any:
    """Tracing lets the second operand choose the layout, where eager asks the first one first."""
    result = usual(a, b, **kwargs)
    if not all(isinstance(x, Tensor) and x.dim() > 0 for x in (a, b)) or result.dim() < 2:
        return result
    return torch.empty_like(a == b, dtype=result.dtype).copy_(result)


def _dropout(usual: Rule, x: Tensor, p: float, train: bool) -> Any:
    """A dropout that is off gives its input, so a later write to either changes both."""
    return usual(x, p, train) if train and p != 0 else x


def _one_hot(usual: Rule, x: Tensor, num_classes: int = -1) -> Any:
    """`one_hot` as a look-up, so that a bad class is an IndexError like any other bad index."""
    if num_classes <= 0 or x.dtype is not torch.int64:
        return usual(x, num_classes)
    classes = torch.arange(num_classes, device=x.device)
    return (torch.embedding(classes[:, None], x) == classes).long()


def _unique_slices(usual: Rule, x: Tensor, dim: int, *flags: bool) -> Any:
    """`unique_dim`: the CPU lays `dim` out outermost, and tracing gets the shape wrong for -1."""
    if not x.is_cpu:
        return usual(x, dim % max(x.dim(), 1), *flags)
    slices, *rest = usual(x.movedim(dim, 0), 0, *flags)
    return slices.movedim(0, dim), *rest


def _unique_runs(
    usual: Rule, x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Any:
    if dim is None:
        return usual(x, inverse, counts)
    return _unique_slices(lambda y, along: usual(y, inverse, counts, along), x, dim)


def _attention_of_doubles(
    usual: Rule, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kw: Any
) -> Any:
    """Torch 2.11 traces the statistics for the backward pass as f32, so do without them."""
    result, statistics = usual(q, k, v, *args, **kw)
    if q.dtype is torch.float64 and statistics.dtype is not torch.float64:
        mask, kw["enable_gqa"] = kw.pop("attn_mask", None), True
        written_out, _ = aten._scaled_dot_product_attention_math(q, k, v, mask, *args, **kw)
        result = torch.empty_like(result).copy_(written_out)
    return result, statistics


def _loss_like_input(usual: Rule, x: Tensor, *args: Any) -> Any:
    loss = usual(x, *args)
    return torch.empty_like(x).copy_(loss) if loss.dim() > 1 else loss


def _each_contiguous(usual: Rule, *args: Any) -> Any:
    return [x.contiguous() for x in usual(*args)]


def _scaled_by_power(usual: Rule, x: Tensor, exponent: Tensor) -> Any:
    """For a float exponent, eager makes the power first, with its own layout and rounding."""
    return x * torch.pow(2.0, exponent) if exponent.is_floating_point() else usual(x, exponent)


def _whole_storage(x: Tensor, storage: Any) -> Tensor:
    """AOTAutograd joins inputs that share memory by this `set_`, which takes no symbolic size."""
    return x.set_(storage, 0, [storage.nbytes() // x.itemsize], [1])


_BINARY = [
    *(aten.floor_divide.default, aten.div.Tensor_mode, aten.copysign.Tensor, aten.xlogy.Tensor),
    *(aten.special_xlog1py.default, aten.logaddexp.default, aten.logaddexp2.default),
    *(aten.logical_and.default, aten.logical_or.default, aten.logical_xor.default),
    aten.heaviside.default,
]
# For operators whose results tracing gets wrong on any device.
_SHAPES: dict[Any, Rule] = {
    aten.binary_cross_entropy.default: _loss_like_input,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention_of_doubles,
    aten.unique_dim.default: _unique_slices,
    aten.unique_consecutive.default: _unique_runs,
    aten.ldexp.Tensor: _scaled_by_power,
    aten.pow.Scalar: _of_contiguous,
    **dict.fromkeys(_BINARY, _in_order_of_operands),
}

# For operators that tracing expands into others.
_EXPANSIONS: dict[Any, Rule] = {aten.dropout.default: _dropout, aten.one_hot.default: _one_hot}

# For operators whose kernels on the host lay their results out in a way of their own.
_HOST_LAYOUTS: dict[Rule, list[Any]] = {
    _roll: [aten.roll.default],
    _in_format_of_input: [
        aten.channel_shuffle.default,
        aten.max_unpool2d.default,
        aten.native_group_norm.default,
        aten.reflection_pad3d.default,
        aten.replication_pad3d.default,
        aten._native_batch_norm_legit.default,
        aten._native_batch_norm_legit.no_stats,
        aten._native_batch_norm_legit_no_training.default,
    ],
    _of_contiguous: [aten.log_sigmoid_forward.default],
    _each_contiguous: [aten._foreach_pow.ScalarAndTensor],
}


def tracing_kernels() -> Iterator[tuple[Any, dict[DispatchKey, Rule]]]:
    """Kernels for the tracing dispatcher.

    Decompositions would not do: AOTAutograd works out which outputs are views without them.
    """
    yield aten.set_.source_Storage, {DispatchKey.Meta: _whole_storage}
    for operator, rule in _EXPANSIONS.items():
        kernel = partial(rule, kernel_of(operator, DispatchKey.CompositeImplicitAutograd))
        yield (
            operator,
            {DispatchKey.Autograd: kernel, DispatchKey.CompositeImplicitAutograd: kernel},
        )
    for operator, rule in _SHAPES.items():
        yield (
            operator,
            {DispatchKey.Autograd: partial(rule, kernel_of(operator, DispatchKey.Autograd))},
        )
    for rule, operators in _HOST_LAYOUTS.items():
        for operator in operators:
            kernel = partial(rule, kernel_of(operator, DispatchKey.Autograd))
            yield operator, {DispatchKey.AutogradCPU: kernel}


def _with_integer_counts(usual: Rule, *args: Any, **kwargs: Any) -> Any:
    values, *counts = usual(*args, **kwargs)
    return values, *(x.long() for x in counts)


def _with_type_of_weights(
    usual: Rule, mode: Any, operator: Any, x: Tensor, weights: Any = None, minlength: int = 0
) -> Any:
    totals = usual(mode, operator, x, weights, minlength)
    if weights is None:
        return totals.long()
    return totals.float() if weights.dtype is torch.float32 else totals.double()


def with_one_count(usual: Rule, mode: Any, operator: Any, x: Tensor, indices: Any) -> Any:
    """Tracing makes a size for the count of each mask, and fails if one is not in the result."""
    given = [index for index in indices if index is not None]
    masks = [index for index in given if index.dtype in (torch.bool, torch.uint8) and index.dim()]
    if not masks or len(given) == 1:
        return usual(mode, operator, x, indices)
    others = [index for index in given if index.dim() and not any(index is m for m in masks)]
    is_fixed = any(guard_or_false(index.shape[-1] != 1) for index in others)
    counted = None if is_fixed else max(masks, key=lambda mask: hint(mask.numel()) or 0)
    simpler: list[Tensor | None] = []
    with mode:
        for index in indices:
            if index is counted or not any(index is mask for mask in masks):
                simpler.append(index)
                counted = None if index is counted else counted
            else:
                extents = x.shape[sum(map(_dimensions_taken, simpler)) :]
                if any(guard_or_false(m != n) for m, n in zip(index.shape, extents, strict=False)):
                    raise IndexError("the shape of a mask does not match that of the tensor")
                simpler += [index.new_empty([1], dtype=torch.long)] * index.dim()
    return usual(mode, operator, x, simpler)


def _dimensions_taken(index: Tensor | None) -> int:
    return index.dim() if index is not None and index.dtype in (torch.bool, torch.uint8) else 1


FAKE_RESULTS: dict[Any, Rule] = {
    aten.index.Tensor: with_one_count,
    # These have their input's type in torch 2.11.
    aten._unique2.default: _with_integer_counts,
    aten.unique_dim.default: _with_integer_counts,
    aten.unique_consecutive.default: _with_integer_counts,
    aten.bincount.default: _with_type_of_weights,
}

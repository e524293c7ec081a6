"""The sizes and overlaps that eager's kernels refuse, and that tracing does not check."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from polyfuse.core.capture.eager.dry_run import AtenCall, Layout, layouts_in
from polyfuse.core.capture.nodes import aten
from polyfuse.core.torch_internals.fakes import guard_or_false, hint

Rule = Callable[..., Any]

_RULES: dict[Any, Rule] = {}
# Operators that may write to an expanded tensor.
_WRITES_TO_REPEATS = {aten.fill_, aten.zero_, aten.masked_fill_, aten.index_fill_, aten.index_put_}
# Operators whose output must not overlap their inputs at all.
_APART_FROM_OPERANDS = """
    cat gather index_add index_copy index_reduce index_select put scatter scatter_add
    scatter_reduce take
""".split()


def is_refused(call: AtenCall) -> bool:
    rule = _RULES.get(call.operator) or _RULES.get(call.operator.overloadpacket)
    return bool(rule and rule(*call.arguments.values())) or _overlaps_wrongly(call)


def repeats(x: Layout) -> bool:
    """Whether the tensor is expanded."""
    pairs = zip(x.shape, x.strides, strict=True)
    return any(guard_or_false(step == 0) and guard_or_false(n > 1) for n, step in pairs)


def _refuses(*operators: Any) -> Callable[[Rule], Rule]:
    """Register a rule. It takes all of the operator's arguments, and tells if they are refused."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def _differ(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) != len(second) or any(map(_unequal, first, second))


def _unequal(first: Any, second: Any) -> bool:
    return _holds(first != second)


def _holds(condition: Any) -> bool:
    """An export adds no guard on a size that may be 1, so there its example decides."""
    return bool(guard_or_false(condition) or hint(condition))


def _without(shape: Sequence[Any], *dims: int) -> list[Any]:
    return [n for d, n in enumerate(shape) if d not in [dim % len(shape) for dim in dims]]


def _overlaps_wrongly(call: AtenCall) -> bool:
    """Eager notices a write to an expanded tensor, and one to part of what the operator reads."""
    if not (written := call.written) or call.operator.overloadpacket in _WRITES_TO_REPEATS:
        return False
    if any(map(repeats, written)):
        return True
    if len(written) > 1:
        return False
    (out,) = written
    # With `out=x`, a scatter may still update `x` itself.
    updated = (
        call.arguments.get("self") if {"src", "source", "value"} & call.arguments.keys() else None
    )
    others = [x for x in layouts_in(call.arguments) if x.storage == out.storage]
    others = [x for x in others if x is not out and x is not updated]
    if call.operator.overloadpacket.__name__.removesuffix("_") in _APART_FROM_OPERANDS:
        return any(_meet(out, x) for x in others)
    is_elementwise = torch.Tag.pointwise in call.operator.tags
    is_elementwise |= call.operator.overloadpacket is aten.copy_
    return is_elementwise and any(_meet_partly(out, x) for x in others)


def _meet(first: Layout, second: Layout) -> bool:
    one, other = filled_run(first), filled_run(second)
    if one is None or other is None:
        return False
    return _holds(one[0] < other[1]) and _holds(other[0] < one[1])


def _meet_partly(first: Layout, second: Layout) -> bool:
    places = [(*(filled_run(x) or ()), *x.strides) for x in (first, second)]
    return _meet(first, second) and _differ(*places)


def filled_run(x: Layout) -> tuple[Any, Any] | None:
    """The range of bytes that the tensor covers, if it is dense."""
    left, reach = [(n, s) for n, s in zip(x.shape, x.strides, strict=True) if _unequal(n, 1)], 1
    while left:
        if (
            found := next((i for i, (_, s) in enumerate(left) if not _unequal(s, reach)), None)
        ) is None:
            return None
        reach = reach * left.pop(found)[0]
    start = x.offset * x.dtype.itemsize
    return (
        None
        if guard_or_false(math.prod(x.shape) == 0)
        else (start, start + reach * x.dtype.itemsize)
    )


@_refuses(aten.slice_scatter.default)
def _slice(x: Layout, part: Layout, dim: int, start: Any, end: Any, step: Any) -> bool:
    extent = x.shape[dim]

    def clamped(bound: Any, usual: Any) -> Any:
        if bound is None:
            return usual
        bound = bound + extent if guard_or_false(bound < 0) else bound
        return torch.sym_min(torch.sym_max(bound, 0), extent)

    shape = list(x.shape)
    shape[dim] = (torch.sym_max(clamped(end, extent) - clamped(start, 0), 0) + step - 1) // step
    return _differ(shape, part.shape)


@_refuses(aten.select_scatter.default)
def _layer(x: Layout, part: Layout, dim: int, position: Any) -> bool:
    outside = guard_or_false(position >= x.shape[dim]) or guard_or_false(position < -x.shape[dim])
    return outside or _differ(_without(x.shape, dim), part.shape)


@_refuses(aten.diagonal_scatter.default)
def _diagonal(x: Layout, part: Layout, offset: int, first: int, second: int) -> bool:
    rows, columns = x.shape[first] + min(offset, 0), x.shape[second] - max(offset, 0)
    length = torch.sym_max(torch.sym_min(rows, columns), 0)
    return _differ([*_without(x.shape, first, second), length], part.shape)


@_refuses(aten.index_add, aten.index_add_, aten.index_reduce, aten.index_reduce_)
def _slices_added(x: Layout, dim: int, index: Layout, source: Layout, *_: Any) -> bool:
    if not (x.shape and source.shape):
        return False
    if len(x.shape) != len(source.shape) or _unequal(math.prod(index.shape), source.shape[dim]):
        return True
    return _differ(_without(x.shape, dim), _without(source.shape, dim))


@_refuses(aten.bucketize)
def _boundaries(x: Any, boundaries: Layout, *_: Any) -> bool:
    return len(boundaries.shape) != 1

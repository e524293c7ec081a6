"""Helpers that every family of lowerings uses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from polyfuse.core.ir.dtypes import DType, Number
from polyfuse.core.ir.index import Index, Size, as_index, maximum, minimum
from polyfuse.core.ir.program import CallKind
from polyfuse.core.ir.scalar import TRUE, Const, Value, apply, const, select
from polyfuse.core.lowering.graph import Graph
from polyfuse.core.lowering.registry import Unsupported
from polyfuse.core.lowering.tensor import Point, Spec, Tensor

aten = torch.ops.aten
prims = torch.ops.prims

Int = Index | int
Element = Callable[[Point], Value]


def static(number: object) -> int:
    """An integer argument that the lowering must know now."""
    known = number.static if isinstance(number, Index) else number
    if not isinstance(known, int):
        raise Unsupported(f"{number} is not known until run time")
    return known


def require_types(graph: Graph, *dtypes: DType) -> None:
    """For a lowering that computes in types which are not its tensors'."""
    if missing := [str(dtype) for dtype in dtypes if dtype not in graph.capabilities.dtypes]:
        raise Unsupported(f"it is computed in {' and '.join(missing)}, which the target lacks")


def dimension(dim: Int, rank: int) -> int:
    """`dim` counted from the front. A 0-d tensor is taken to have one dimension."""
    return static(dim) % max(rank, 1)


def wrapped(position: Int, extent: Index) -> Index:
    """A position that counts from the end if it is negative."""
    position = as_index(position)
    return position + extent * minimum(maximum(-position, 0), 1)


def replaced(at: Sequence[Index], dim: int, coordinate: Int) -> Point:
    return (*at[:dim], as_index(coordinate), *at[dim + 1 :])


def inserted(at: Sequence[Index], dim: int, coordinate: Int) -> Point:
    return (*at[:dim], as_index(coordinate), *at[dim:])


def without(at: Sequence[Index], dim: int) -> Point:
    return (*at[:dim], *at[dim + 1 :])


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else x.reshape([1])


def like(value: Value, number: Number) -> Value:
    """A constant of this value's type."""
    return const(number, value.dtype)


def known(value: Value | Number) -> Number | None:
    """The number, if it is one at compile time."""
    if isinstance(value, Value):
        return value.value if isinstance(value, Const) else None
    return value


def widened(value: Value) -> Value:
    return value.to(value.dtype.arithmetic)


def all_of(masks: Iterable[Value]) -> Value:
    result: Value = TRUE
    for mask in masks:
        result = result & mask
    return result


def or_else(mask: Value, loaded: Value, other: Value) -> Value:
    """`other` where `mask` is false, for a value whose load already gave +0 there."""
    zero = isinstance(other, Const) and other.value == 0 and math.copysign(1, other.value) > 0
    return loaded if zero else select(mask, loaded, other)


def position_type(extent: Index) -> DType:
    """The narrowest type that is sure to hold every position below `extent`."""
    return DType.I32 if extent.interval[1] < 2**31 - 1 else DType.I64


def result(graph: Graph, element: Element, which: int = 0) -> Tensor:
    """One of the operator's results, given what its element `at` is."""
    spec = result_spec(graph, which)
    return graph.pointwise(spec.shape, element, spec.dtype)


def result_spec(graph: Graph, which: int) -> Spec:
    spec = graph.operator.results[which]
    assert spec is not None
    return spec


def is_wanted(graph: Graph, which: int) -> bool:
    operator = graph.operator
    return operator.results[which] is not None and operator.wanted[which]


def cast(graph: Graph, x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else graph.pointwise(x.shape, x.load, dtype)


def conformed(graph: Graph, x: Tensor, which: int = 0) -> Tensor:
    """`x` with the dtype and shape of one of the operator's results."""
    spec = result_spec(graph, which)
    x = cast(graph, x, spec.dtype)
    return x if x.shape == spec.shape else x.reshape(spec.shape)


def filled(graph: Graph, shape: Sequence[Int], value: Value) -> Tensor:
    return graph.pointwise(shape, lambda at: value)


def read_size(graph: Graph, value: Value, hint: int) -> Index:
    """An integer from the data as a size, for which the host waits. A negative one gives 0."""
    size, number = Size(graph.name("size"), 0, hint), filled(graph, (), apply("max", value, 0))
    graph.library("aten.item.default", [number], results=[size], kind=CallKind.HOST)
    return size.index


@contextmanager
def giving(graph: Graph, *results: Spec | None) -> Iterator[None]:
    """Let another lowering run as a part of this one, as though these were eager's results."""
    whole = graph.operator
    graph.operator = replace(
        whole, results=results, wanted=(True,) * len(results), updates_input=False
    )
    try:
        yield
    finally:
        graph.operator = whole

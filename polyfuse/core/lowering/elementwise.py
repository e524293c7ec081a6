"""What pointwise operators share: broadcasting, type promotion, and rounding of the result."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

import torch

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.program import Host
from polyfuse.core.ir.scalar import Value
from polyfuse.core.lowering.common import result, widened
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.registry import Unsupported, lowers
from polyfuse.core.lowering.tensor import Point, Tensor

Operand = Tensor | Scalar
Formula = Callable[..., Value]
Rounding = Callable[[Value], Value]
_F = TypeVar("_F", bound=Formula)


class Operands(enum.Enum):
    """The type that an operator's operands are converted to."""

    RESULT = enum.auto()  # the result's; numbers and 0-d tensors are not rounded to a half
    FACTORS = enum.auto()  # as RESULT, but on the CPU a first operand is rounded
    QUOTIENT = enum.auto()  # as RESULT, but on every device a first operand is rounded
    TERMS = enum.auto()  # as RESULT, but on the CPU all are rounded
    ROUNDED = enum.auto()  # as RESULT, but on every device all are rounded
    PROMOTED = enum.auto()  # their common type, as in a comparison
    BOOL = enum.auto()


def elementwise(*operators: Any, operands: Operands = Operands.RESULT) -> Callable[[_F], _F]:
    """Register a formula for one element. It gets a `Value` for each tensor and each number."""

    def register(formula: _F) -> _F:
        @lowers(*operators)
        def lowering(graph: Graph, *args: Any, **kwargs: Any) -> Tensor:
            return map_elements(graph, formula, args, kwargs, operands)

        return formula

    return register


def map_elements(
    graph: Graph,
    formula: Formula,
    args: Sequence[Any],
    kwargs: dict[str, Any] | None = None,
    operands: Operands = Operands.RESULT,
) -> Tensor:
    if operands is Operands.PROMOTED:
        dtype = promoted([arg for arg in args if _is_operand(arg)])
    else:
        dtype = DType.BOOL if operands is Operands.BOOL else graph.result.dtype

    def is_exact(is_first: bool) -> bool:
        if operands in (Operands.FACTORS, Operands.TERMS):
            return not graph.on_host or (operands is Operands.FACTORS and not is_first)
        return operands is Operands.RESULT or (operands is Operands.QUOTIENT and not is_first)

    def value(arg: Any, at: Point, is_first: bool = False) -> Any:
        if not _is_operand(arg):
            return arg
        is_number = not isinstance(arg, Tensor) or (arg.rank == 0 and arg.dtype.is_float)
        exact = is_number and is_exact(is_first)
        return widened(read(graph, arg, at, dtype.arithmetic if exact else dtype))

    def element(at: Point) -> Value:
        named = {name: value(arg, at) for name, arg in (kwargs or {}).items()}
        return formula(*[value(arg, at, n == 0) for n, arg in enumerate(args)], **named)

    return result(graph, element)


def in_steps(*operators: Any, operands: Operands = Operands.RESULT) -> Callable[[_F], _F]:
    """Like `elementwise`, for a formula whose steps the host computes in a half type.

    Its first parameter is a function that rounds a value as such a step does.
    """

    def register(formula: _F) -> _F:
        @lowers(*operators)
        def lowering(graph: Graph, *args: Any, **kwargs: Any) -> Tensor:
            rounded = rounding(graph.result.dtype) if graph.on_host else widened
            return map_elements(graph, partial(formula, rounded), args, kwargs, operands)

        return formula

    return register


def rounding(dtype: DType) -> Rounding:
    return lambda value: widened(value.to(dtype))


def read(graph: Graph, operand: Operand, at: Point, dtype: DType) -> Value:
    """The element `at` of a tensor, or a number, as a `dtype`."""
    if isinstance(operand, Tensor):
        return graph.convert(operand.load(at), dtype)
    if isinstance(operand, complex):
        raise Unsupported("the IR has no complex numbers")
    return graph.scalar(operand, dtype)


def require_fit(graph: Graph, fill: Operand) -> None:
    """Eager refuses a fill value that the result cannot hold. Constants are tried earlier."""
    dtype = graph.result.dtype
    if isinstance(fill, Tensor):
        given = fill.dtype
    elif isinstance(fill, (Index, Host)):
        given = DType.I64 if isinstance(fill, Index) else DType.F32
    else:
        return
    if dtype.is_bool or dtype.holds(given) or (dtype.is_float and dtype.bits >= 32 >= given.bits):
        return
    limits = torch.finfo(dtype.torch) if dtype.is_float else torch.iinfo(dtype.torch)
    # A negative integer wraps into an unsigned type.
    low = -limits.max if dtype.is_unsigned and given.is_integer else limits.min

    def fits(at: Point) -> Value:
        value = read(graph, fill, at, given.arithmetic if given.is_float else DType.I64)
        if not value.dtype.is_float:
            return (value >= int(max(low, -(2**63)))) & (value <= min(int(limits.max), 2**63 - 1))
        inside = (value >= low) & (value <= limits.max)
        if dtype is DType.F8E4M3:  # It has no infinity.
            return inside | value.isnan()
        return inside | ~(abs(value) < math.inf) if dtype.is_float else inside

    graph.require((), fits, f"value cannot be converted to type {dtype.torch} without overflow")


def _is_operand(arg: Any) -> bool:
    return isinstance(arg, (Tensor, Index, Host, int, float, complex))


def promoted(operands: Sequence[Operand]) -> DType:
    """Eager's common type: 0-d tensors, and then numbers, count only if of a higher kind."""
    tiers: list[list[torch.dtype]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, Tensor):
            tiers[operand.rank == 0].append(operand.dtype.torch)
        elif isinstance(operand, (int, Index)):
            tiers[2].append(torch.bool if isinstance(operand, bool) else torch.int64)
        else:
            tiers[2].append(torch.get_default_dtype())
    candidates = [reduce(torch.promote_types, tier) for tier in tiers if tier]
    dtype = DType.of(max(candidates, key=lambda t: (t.is_floating_point, t is not torch.bool)))
    assert dtype is not None
    return dtype

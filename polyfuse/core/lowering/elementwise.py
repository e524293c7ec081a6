"""The frame of pointwise operators: broadcasting, type promotion, and rounding of the result."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from functools import reduce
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
_F = TypeVar("_F", bound=Formula)


class Operands(enum.Enum):
    """The type that an operator's operands are converted to."""

    RESULT = enum.auto()  # the result's; numbers and 0-d tensors are not rounded to a half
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
        dtype = graph.result.dtype if operands is Operands.RESULT else DType.BOOL

    def value(arg: Any, at: Point) -> Any:
        if not _is_operand(arg):
            return arg
        is_number = not isinstance(arg, Tensor) or (arg.rank == 0 and arg.dtype.is_float)
        exact = is_number and operands is Operands.RESULT
        return widened(read(graph, arg, at, dtype.arithmetic if exact else dtype))

    def element(at: Point) -> Value:
        named = {name: value(arg, at) for name, arg in (kwargs or {}).items()}
        return formula(*[value(arg, at) for arg in args], **named)

    return result(graph, element)


def read(graph: Graph, operand: Operand, at: Point, dtype: DType) -> Value:
    """The element `at` of a tensor, or a number, as a `dtype`."""
    if isinstance(operand, Tensor):
        return operand.load(at).to(dtype)
    if isinstance(operand, complex):
        raise Unsupported("the IR has no complex numbers")
    return graph.scalar(operand, dtype)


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

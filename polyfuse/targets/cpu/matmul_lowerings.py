"""Matmuls that the core leaves to the library, and that the CPU's matrix units do faster."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from polyfuse.sdk import DType, as_index
from polyfuse.sdk.lowering import Graph, Tensor, Unsupported, integer_matmul, rows_in_groups
from polyfuse.targets.cpu.routing import is_large, multiplied_types
from polyfuse.targets.cpu.toolchain import Isa
from polyfuse.targets.cpu.units import Unit, unit_for

aten = torch.ops.aten

_MOST_ROWS_ON_VECTORS = 64


def matmul_lowerings(isa: Isa) -> Mapping[Any, Callable[..., Any]]:
    found: dict[Any, Callable[..., Any]] = {}
    if (unit := unit_for(DType.I8, isa.units)) is not None:
        found[aten._int_mm.default] = partial(_integer_matmul, unit)
    if multiplied_types(isa):
        found[aten._grouped_mm.default] = partial(_grouped_matmul, isa)
    return found


def _integer_matmul(unit: Unit, graph: Graph, a: Tensor, b: Tensor) -> Tensor:
    if not unit.has_tiles and a.shape[0].hint > _MOST_ROWS_ON_VECTORS:
        raise Unsupported("oneDNN is faster")
    _require_large(graph, a)
    return integer_matmul(graph, a, b)


def _grouped_matmul(
    isa: Isa,
    graph: Graph,
    a: Tensor,
    b: Tensor,
    ends: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if bias is not None:
        raise Unsupported("only the library knows what to make of a bias")
    if isa.has_library:
        _require_large(graph, a)
    return rows_in_groups(graph, a, b, ends)


def _require_large(graph: Graph, a: Tensor) -> None:
    *_, rows, columns = graph.result.shape
    if not is_large(as_index(1), rows, columns, a.shape[-1]):
        raise Unsupported("the library is as quick on so small a matmul")

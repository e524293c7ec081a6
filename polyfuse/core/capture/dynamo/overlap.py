"""A Dynamo guard on how the inputs that a graph changes overlap its other inputs.

Functionalisation bakes in the overlap that it sees, and nothing else checks that a later call has
the same: a write through one argument would silently be missed by another.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from polyfuse.core.capture import nodes
from polyfuse.core.torch_internals import guards

_REMEMBERED = 64


class Overlap(NamedTuple):
    """Two inputs whose extents in memory meet, of which one is written."""

    first: int
    second: int
    offsets: tuple[int, int]
    in_one_storage: bool  # Otherwise, as with two `from_numpy` of one array, tracing missed it.


def guard_overlap(
    module: GraphModule, inputs: Sequence[Any], mutated: Collection[int]
) -> list[Overlap]:
    """Guard the present overlaps, and give them. `mutated` are positions among the inputs."""
    placeholders = module.graph.find_nodes(op="placeholder")
    watched = {
        position: node
        for position, (node, value) in enumerate(zip(placeholders, inputs, strict=False))
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
        if guards.name_of(node) and not guards.is_python_number(node)
    }
    written = frozenset(n for n, position in enumerate(watched) if position in mutated)
    if len(watched) < 2 or not written:
        return []
    seen = _overlaps(written, [inputs[position] for position in watched])
    varying = [n for n, node in enumerate(watched.values()) if _has_symbolic_layout(node)]
    names = [str(guards.name_of(node)) for node in watched.values()]
    code = f"overlap_is_as_traced({', '.join(names)})"
    guards.guard_expression(
        next(iter(watched.values())),
        code,
        overlap_is_as_traced=_OverlapGuard(written, varying, seen),
    )
    return seen


class _OverlapGuard:
    """The run-time check. Most calls have addresses seen before, and cost only a look-up."""

    def __init__(self, written: Collection[int], varying: list[int], seen: list[Overlap]) -> None:
        self._written, self._varying, self._seen = written, varying, seen
        self._passed: set[tuple[Any, ...]] = set()

    def __call__(self, *tensors: torch.Tensor) -> bool:
        layouts = [(tensors[n].shape, tensors[n].stride()) for n in self._varying]
        key = (*map(torch.Tensor.data_ptr, tensors), *layouts)
        if key in self._passed:
            return True
        if _overlaps(self._written, tensors) != self._seen:
            return False
        if len(self._passed) >= _REMEMBERED:
            self._passed.clear()
        if not self._seen:  # Addresses do not tell offsets or storages.
            self._passed.add(key)
        return True


def _has_symbolic_layout(placeholder: Node) -> bool:
    value = nodes.example(placeholder)
    return not all(isinstance(number, int) for number in (*value.shape, *value.stride()))


def _overlaps(written: Collection[int], tensors: Sequence[torch.Tensor]) -> list[Overlap]:
    extents = sorted(_extent(x, number) for number, x in enumerate(tensors) if x.data_ptr())
    found = []
    for place, (_, end, number) in enumerate(extents):
        for following in range(place + 1, len(extents)):
            start, _, other = extents[following]
            if start >= end:
                break
            a, b = tensors[number], tensors[other]
            if (number in written or other in written) and a.device == b.device:
                offsets = int(a.storage_offset()), int(b.storage_offset())
                found.append(Overlap(number, other, offsets, nodes.share_memory(a, b)))
    return sorted(found)


def _extent(tensor: torch.Tensor, number: int) -> tuple[int, int, int]:
    """The first address, the one past the end, and `number`."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes, number
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize, number

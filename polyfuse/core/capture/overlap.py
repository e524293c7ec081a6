"""A Dynamo guard on how the inputs that a graph changes overlap its other inputs.

Functionalisation bakes in the overlap that it sees, and nothing else checks that a later call has
the same: a write through one argument would silently be missed by another.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch.fx import GraphModule, Node

# With more tensors than this, a module's own are taken to stay apart, to keep each call cheap.
_FEW_TENSORS = 32


def guard_overlap(module: GraphModule, inputs: Sequence[Any], mutated: Collection[int]) -> None:
    """`mutated` are positions among the inputs of Dynamo's graph."""
    placeholders = module.graph.find_nodes(op="placeholder")
    watched = [
        (position, source)
        for position, (node, value) in enumerate(zip(placeholders, inputs, strict=False))
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
        if (source := getattr(node, "_dynamo_source", None)) is not None
        if source_name(source).startswith(("L[", "G[")) and not _is_number(node)
    ]
    if len(watched) > _FEW_TENSORS:
        watched = [(position, source) for position, source in watched if not _is_state(source)]
    written = frozenset(n for n, (position, _) in enumerate(watched) if position in mutated)
    if len(watched) < 2 or not written:
        return
    seen = _overlaps(written, *(inputs[position] for position, _ in watched))
    code = f"overlap_is_as_traced({', '.join(source_name(source) for _, source in watched)})"

    holds = functools.partial(_holds, written, seen)  # A warm start pickles it.
    install_guard(watched[0][1].make_guard(functools.partial(_add_guard, code=code, holds=holds)))


def _holds(written: Collection[int], seen: list[tuple[int, ...]], *tensors: torch.Tensor) -> bool:
    return _overlaps(written, *tensors) == seen


def _add_guard(builder: Any, guard: Any, code: str, holds: Any) -> None:
    builder.add_python_lambda_leaf_guard_to_root([code], [code], {"overlap_is_as_traced": holds})


def source_name(source: Any) -> str:
    return str(source.name() if callable(source.name) else source.name)


def _is_number(placeholder: Node) -> bool:
    """A Python float that changes between calls is a tensor to the graph, but not to a guard."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def _is_state(source: Any) -> bool:
    return "._parameters[" in source_name(source) or "._buffers[" in source_name(source)


def _overlaps(written: Collection[int], *tensors: torch.Tensor) -> list[tuple[int, ...]]:
    """Each pair whose extents in memory meet and of which one is written, with both offsets."""
    storages = [tensor.untyped_storage()._cdata for tensor in tensors]
    if len(set(storages)) == len(storages):
        return []
    changing = {storages[number] for number in written}
    sharing = defaultdict(list)
    for number, (tensor, storage) in enumerate(zip(tensors, storages, strict=True)):
        if storage in changing and tensor.numel():
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            start = int(tensor.storage_offset()) * tensor.itemsize
            sharing[storage].append((start, start + (last + 1) * tensor.itemsize, number))
    pairs: list[tuple[int, ...]] = []
    for extents in map(sorted, sharing.values()):
        for place, (start, end, number) in enumerate(extents):
            for other_start, _, other in extents[place + 1 :]:
                if other_start >= end:
                    break
                if number in written or other in written:
                    pairs.append((number, other, start, other_start))
    return sorted(pairs)

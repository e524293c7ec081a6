"""Slice a linear layer's input in place of its result, as for `logits[:, :-1]` or `logits[:, -1]`.

The other rows then cost nothing, and a loss gets logits that it can compute in chunks.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from polyfuse.core.capture import nodes
from polyfuse.core.capture.eager.dry_run import AtenCall, DryRun, layouts_in
from polyfuse.core.capture.nodes import aten, storage_of
from polyfuse.core.capture.rewrites.calls import MATMULS, is_cast
from polyfuse.core.passes.chunk_rows import are_logits
from polyfuse.core.torch_internals.fakes import hint

_MATMULS = torch.nn.functional.linear, *MATMULS
_WHOLE = slice(None)


def slice_before_matmuls(module: GraphModule, run: DryRun) -> None:
    for cut in module.graph.find_nodes(op="call_function", target=operator.getitem):
        if (place := _place(cut, run)) is None or (chain := _chain(cut, run)) is None:
            continue
        trains = run.values[cut].requires_grad
        if (not trains or _makes_logits(chain[0], run)) and not _layout_shows(module, cut, run):
            _move(cut, chain, *place, trains)
            module.recompile()


def _place(cut: Node, run: DryRun) -> tuple[int, slice | int] | None:
    """The dimension and its index, if the call takes one run of rows and every column."""
    source, index = cut.args
    if (whole := run.tensor(source)) is None:
        return None
    parts: list[Any] = [*index] if isinstance(index, tuple) else [index]
    if any(x is not ... and type(x) not in (int, slice) for x in parts) or parts.count(...) > 1:
        return None
    if ... in parts:
        at = parts.index(...)
        parts[at : at + 1] = [_WHOLE] * (whole.dim() - len(parts) + 1)
    match [(dimension, x) for dimension, x in enumerate(parts) if x != _WHOLE]:
        case [(dimension, int() | slice(step=None) as part)] if dimension < whole.dim() - 1:
            return (dimension, part) if cut.all_input_nodes == [source] else None
    return None


def _chain(cut: Node, run: DryRun) -> list[Node] | None:
    """A matmul by one matrix, and the pointwise calls that lead from it to `cut` alone."""
    chain = [cut.all_input_nodes[0]]
    while len((node := chain[0]).users) == 1 and run.tensor(node) is not None:
        tensors = [x for x in node.all_input_nodes if isinstance(run.values.get(x), Tensor)]
        if any(run.tensor(x) is None for x in tensors):
            return None
        tall = [x for x in tensors if run.values[x].dim() > 1]
        if node.target in _MATMULS:
            is_linear = tall == [*node.args[:2]] and run.values[tall[1]].dim() == 2
            return chain if is_linear and "out" not in node.kwargs else None
        if len(tall) != 1 or not _is_pointwise(node, tall[0], run):
            return None
        chain.insert(0, tall[0])
    return None


def _is_pointwise(node: Node, source: Node, run: DryRun) -> bool:
    if is_cast(node, run):
        return True
    if not (calls := run.calls_of(node)):
        return False
    is_alike = str(run.values[node].shape) == str(run.values[source].shape)
    return is_alike and all(
        torch.Tag.pointwise in call.operator.tags
        and not (call.written or nodes.is_random(call.operator))
        for call in calls
    )


def _makes_logits(matmul: Node, run: DryRun) -> bool:
    x, y = run.values[matmul.all_input_nodes[0]], run.values[matmul]
    size, columns, depth = (hint(n) or 1 for n in (y.numel(), y.size(-1), x.size(-1)))
    return are_logits(size // columns, columns, depth, y.itemsize)


def _layout_shows(module: GraphModule, cut: Node, run: DryRun) -> bool:
    """Whether a program could tell that the slice is now dense, and that a reshape views it."""
    memory, size = storage_of(run.values[cut]), hint(run.values[cut].numel())
    if any(storage_of(run.values.get(x)) == memory for x in nodes.returned(module)):
        return True
    later = [call for call in run.calls if call.node.graph is not cut.graph or call.node > cut]
    for call in later:
        if call.operator is aten.as_strided.default:
            if any(x.storage == memory for x in layouts_in(call.arguments)):
                return True
    values = map(run.tensor, run.values)
    alike = {storage_of(x) for x in values if x is not None and hint(x.numel()) == size}
    return any(x.storage in alike for call in later for x in _inputs_written(call, run))


def _inputs_written(call: AtenCall, run: DryRun) -> Iterator[Any]:
    """Those that the user's call was given, and not the ones that it made for itself."""
    given = {storage_of(run.values.get(x)) for x in call.node.all_input_nodes}
    return (x for x in call.written if x.storage in given)


def _move(cut: Node, chain: list[Node], dimension: int, part: slice | int, trains: bool) -> None:
    """In training the other rows still get their gradient of zeros, which keeps eager's NaNs."""
    graph, x = cut.graph, chain[0].all_input_nodes[0]
    with graph.inserting_before(chain[0]):
        kept = graph.call_function(_kept, (x, dimension, part))
        others = graph.call_function(_others, (x, dimension, part)) if trains else None
    for source, node in zip([x, *chain], chain, strict=False):
        if others is not None:
            with graph.inserting_before(node):
                (copy := graph.node_copy(node)).replace_input_with(source, others)
            others = copy
    chain[0].update_arg(0, kept)
    with graph.inserting_before(cut):
        result = graph.call_function(_beside, (chain[-1], others)) if trains else chain[-1]
        if isinstance(part, int):
            result = graph.call_method("squeeze", (result, dimension))
    cut.replace_all_uses_with(result)
    graph.erase_node(cut)


def _as_slice(part: slice | int) -> slice:
    return slice(part, part + 1 or None) if isinstance(part, int) else part


def _kept(x: Tensor, dimension: int, part: slice | int) -> Tensor:
    return x[(_WHOLE,) * dimension + (_as_slice(part),)].contiguous()


def _others(x: Tensor, dimension: int, part: slice | int) -> Tensor:
    start, stop = _as_slice(part).start, _as_slice(part).stop
    sides = slice(start or 0), slice(0) if stop is None else slice(stop, None)
    return torch.cat([x[(_WHOLE,) * dimension + (side,)] for side in sides], dimension)


class _Beside(torch.autograd.Function):
    """Gives its first argument. The second has a gradient of zeros."""

    @staticmethod
    def forward(context: Any, kept: Tensor, others: Tensor) -> Tensor:
        context.shape = others.shape
        return kept.view_as(kept)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        # `new_zeros` would be a use of the gradient, and keep it whole.
        return gradient, torch.zeros(context.shape, dtype=gradient.dtype, device=gradient.device)


def _beside(kept: Tensor, others: Tensor) -> Any:
    return _Beside.apply(kept, others)

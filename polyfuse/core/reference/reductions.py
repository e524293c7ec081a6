"""Reductions and scans along the last dimension, for any combiner."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from polyfuse.core.ir.combiners import Combiner
from polyfuse.core.ir.scalar import Const, Value
from polyfuse.core.reference.arithmetic import SIGNED_CARRIER, constant, evaluate

State = Sequence[Tensor]

_REDUCTIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    "add": lambda x: x.sum(-1, keepdim=True, dtype=x.dtype),
    "min": lambda x: x.amin(-1, keepdim=True),
    "max": lambda x: x.amax(-1, keepdim=True),
}


def join(combiner: Combiner, left: State, right: State, wide: bool) -> State:
    values: dict[Value, Tensor] = dict(
        zip(combiner.left + combiner.right, [*left, *right], strict=True)
    )

    def value(x: Value) -> Tensor:
        if isinstance(x, Const):
            return constant(x.value, x.dtype, wide, left[0].device)
        return values[x]

    for op in combiner.body:
        values[op] = evaluate(op, [value(arg) for arg in op.args], wide)
    joined = torch.broadcast_tensors(*[value(result) for result in combiner.results], *left, *right)
    return list(joined[: len(left)])


def reduce(combiner: Combiner, state: State, wide: bool) -> State:
    """The join of all the elements, as a balanced tree. The dimension is kept."""
    if combiner.op in _REDUCTIONS and combiner.dtypes[0] not in SIGNED_CARRIER:
        return [_REDUCTIONS[combiner.op](state[0])]
    while (length := state[0].shape[-1]) > 1:
        half = length // 2
        left, right = [x[..., :half] for x in state], [x[..., half : 2 * half] for x in state]
        joined = join(combiner, left, right, wide)
        state = _beside(joined, [x[..., -1:] for x in state]) if length % 2 else joined
    return state


def scan(combiner: Combiner, state: State, wide: bool) -> State:
    """The join of each prefix, by doubling how far back each element reaches."""
    if combiner.op == "add" and combiner.dtypes[0].is_float:
        state = [state[0] + 0.0]  # A sum starts from +0.0.
    reach = 1
    while reach < state[0].shape[-1]:
        left, right = [x[..., :-reach] for x in state], [x[..., reach:] for x in state]
        state = _beside([x[..., :reach] for x in state], join(combiner, left, right, wide))
        reach *= 2
    return state


def _beside(first: State, second: State) -> State:
    return [torch.cat(pair, -1) for pair in zip(first, second, strict=True)]

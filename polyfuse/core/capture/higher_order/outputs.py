"""How a function's outputs are made of its arguments and of its compiled graph's results.

Views that share memory with something else in sight are made outside the graph. Autograd must know
them as views, or a later write to one would not reach the gradients of the others.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from polyfuse.core.capture.higher_order.refusal import FirstOrderOnly
from polyfuse.core.capture.nodes import storage_of
from polyfuse.core.torch_internals.tensors import base_of


@dataclass(frozen=True)
class Output:
    """The tensor at `source` among the arguments and then the results, or a view of it.

    `view` is a shape, strides, and how many elements past that tensor's start it starts.
    """

    source: int
    view: tuple[Sequence[int], Sequence[int], int] | None = None

    def of(self, values: Sequence[Any]) -> Any:
        x = values[self.source]
        if self.view is None:
            return x
        shape, strides, past = self.view
        return x.as_strided(shape, strides, x.storage_offset() + past)


def planned(
    outputs: Sequence[Any], arguments: Mapping[int, Tensor], first: int
) -> tuple[list[Any], list[Tensor]]:
    """An `Output` in each tensor's place, and the results that those need, counted from `first`."""
    tensors = [x for x in outputs if isinstance(x, Tensor)]
    sharers = Counter(map(storage_of, (*arguments.values(), *tensors)))
    sources, results = {id(x): n for n, x in arguments.items()}, list[Tensor]()

    def source(x: Tensor) -> int:
        if id(x) not in sources:
            sources[id(x)] = first + len(results)
            results.append(x)
        return sources[id(x)]

    def output(x: Tensor) -> Output:
        base = base_of(x)
        if base is None or not x.requires_grad or sharers[storage_of(x)] == 1:
            return Output(source(x))
        if x.dtype is not base.dtype or x.is_conj() or x.is_neg():
            raise FirstOrderOnly("a result that views an input or another result as other numbers")
        past = int(x.storage_offset() - base.storage_offset())
        return Output(source(base), (tuple(x.shape), x.stride(), past))

    return [output(x) if isinstance(x, Tensor) else x for x in outputs], results

"""Tracing a model once for its example, and again for each size of 1 that the trace rules out."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from polyfuse.core.capture import whole
from polyfuse.core.errors import PolyfuseError, PolyfuseWarning
from polyfuse.core.export import effects, structure
from polyfuse.core.export.holdings import Holdings, TracedHoldings
from polyfuse.core.export.signature import Shapes, admits
from polyfuse.core.export.strides import StrideWatch
from polyfuse.core.options import Options
from polyfuse.core.torch_internals.aot_autograd import note_lines_of
from polyfuse.core.torch_internals.tensors import tree_map_only

Varying = Sequence[Sequence[int]]  # for each tensor, the dimensions that may vary
_MOST_VARIANTS = 8


@dataclass(frozen=True, eq=False)
class Traced:
    """A graph, and what it omits: the form of the result, and any dependence on strides."""

    graph: whole.WholeGraph
    result: structure.Node
    stride_dependence: str | None

    def admits(self, shapes: Shapes) -> bool:
        return admits(self.graph.shapes(), self.graph.conditions(), shapes)

    def shapes_with(self, sizes: Collection[Any], value: int) -> Any:
        """The example's shapes, with this value for those of the graph's sizes."""
        return self.graph.shapes_at(self.graph.sizes() | dict.fromkeys(sizes, value))


class _Flat(torch.nn.Module):
    """The model as a function of a flat list of tensors. `notes` gets what the graph omits."""

    def __init__(
        self,
        model: Callable[..., Any],
        given: tuple[Any, Any],
        examples: Mapping[str, torch.Tensor],
        notes: list[Any],
    ) -> None:
        super().__init__()
        self.model, holdings = model, Holdings(model)
        registered = set(map(id, self.buffers()))
        for number, tensor in enumerate(holdings.cached_tensors()):
            if id(tensor) not in registered:
                self.register_buffer(f"cache_{number}", tensor)
        held = TracedHoldings(self)

        def call(*tensors: torch.Tensor) -> tuple[Any, ...]:
            args, kwargs = arguments = structure.refill(given, iter(tensors))
            leaves: dict[str, Any] = {}
            with StrideWatch() as strides, effects.watched(holdings, held, arguments):
                result = self.model(*args, **kwargs)
            for (name, example), tensor in zip(examples.items(), tensors, strict=True):
                if tensor.dim() != example.dim():  # Tracing would fail without a word on why.
                    raise PolyfuseError(whole.RESHAPED.format(name))
            notes[:] = structure.describe("the result", result, leaves), strides.dependence()
            return tuple(tree_map_only(torch.Tensor, held.traced, [*leaves.values()]))

        def name_of(traced_name: str, value: Any) -> str:
            is_named = traced_name.startswith("model.") and "lifted_tensor" not in traced_name
            own = None if is_named else holdings.name_of(value)
            return own or traced_name.removeprefix("model.")

        self.call, self.name_of = call, name_of

    def run(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        return self.call(*tensors)

    forward = run  # Tracing takes any frame named "forward" for a line of the user's.


class Tracer:
    """`given` are the example's positional and keyword arguments, and `tensors` those in them."""

    def __init__(
        self,
        model: Callable[..., Any],
        given: tuple[Any, Any],
        tensors: Mapping[str, torch.Tensor],
        device: torch.device | None,
        options: Options,
    ) -> None:
        self._model, self._given, self._tensors = model, given, tensors
        self._device, self._options = device, options
        self.orders = [_order(tensor) for tensor in tensors.values()]
        note_lines_of(model)

    def trace(self, shapes: Shapes, varying: Varying) -> Traced:
        # Fresh dense tensors: tracing would bake in gaps, offsets and aliasing.
        examples = {
            name: torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)
            for (name, x), shape, order in zip(
                self._tensors.items(), shapes, self.orders, strict=True
            )
        }
        notes: list[Any] = []
        flat = _Flat(self._model, self._given, examples, notes)
        graph = whole.trace(flat, examples, varying, flat.name_of, self._device, self._options)
        return Traced(graph, *notes)

    def variants(self, general: Traced) -> list[Traced]:
        """`general` and the traces for sizes of 1, with the most specific first."""
        found, tried = [general], []
        for traced in found:  # It grows meanwhile.
            for sizes in _least_sizes(traced):
                shapes = traced.shapes_with(sizes, 1)
                is_new = shapes not in tried and not any(x.admits(shapes) for x in found)
                if is_new and len(found) < _MOST_VARIANTS:
                    tried.append(shapes)
                    found += self._at_one(traced, sizes)
        # A model with state mostly takes one token at a time, which deserves kernels of its own.
        graph = general.graph
        has_state = any(not isinstance(graph.inputs[at], int) for at in graph.written)
        every = graph.sizes()
        if has_state and every and not tried and general.admits(general.shapes_with(every, 1)):
            found += self._at_one(general, every)
        return found[::-1]

    def _at_one(self, traced: Traced, sizes: Collection[Any]) -> list[Traced]:
        """The trace with these sizes fixed at 1, unless the model does not take that."""
        left = traced.graph.shapes_at(dict.fromkeys(sizes, 1))
        varying = [[d for d, extent in enumerate(shape) if extent is None] for shape in left]
        shapes = traced.shapes_with(sizes, 1)
        try:
            return [self.trace(shapes, varying)]
        except effects.LostEffect:
            raise
        except PolyfuseError as error:
            message = f"the exported program will refuse the shapes {shapes}: {error}"
            warnings.warn(message, PolyfuseWarning, stacklevel=1)
        except Exception:  # The model's own refusal, which eager would raise too.
            pass
        return []


def _least_sizes(traced: Traced) -> Iterator[Collection[Any]]:
    """The sizes that may be as small as 2. Those that cannot be so alone go with their equals."""
    examples = traced.graph.sizes()
    for size, value in examples.items():
        groups = [size], [other for other in examples if examples[other] == value]
        able = (sizes for sizes in groups if traced.admits(traced.shapes_with(sizes, 2)))
        yield from itertools.islice(able, 1)


def _order(tensor: torch.Tensor) -> list[int]:
    """The dimensions from slowest to fastest, as the program will expect them in memory."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("an exported program takes only dense tensors")
    dimensions = list(range(tensor.dim()))
    order = sorted(dimensions, key=lambda dimension: -tensor.stride()[dimension])
    is_dense = not tensor.is_contiguous() and tensor.permute(order).is_contiguous()
    return order if is_dense else dimensions

"""From a model and example inputs to an exported file."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from polyfuse.core.build import builds
from polyfuse.core.capture import whole
from polyfuse.core.driver import serialise
from polyfuse.core.driver.compiler import compile_program
from polyfuse.core.errors import PolyfuseError
from polyfuse.core.export import archive, loading, neutral, structure
from polyfuse.core.export.manifest import use_of
from polyfuse.core.export.tracing import Tracer
from polyfuse.core.ir.printer import to_text
from polyfuse.core.ir.program import Call, Program
from polyfuse.core.options import Options, suggestion
from polyfuse.core.plugins import registry
from polyfuse.core.plugins.registry import Selected
from polyfuse.core.runtime import serialised
from polyfuse.core.runtime.executable import Use

Dynamic = bool | Mapping[str, int | Collection[int]]


def save(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    path: str | os.PathLike[str],
    dynamic: Dynamic,
    device: torch.device | None,
    options: Options,
) -> None:
    positional = _positional_names(model, args, kwargs)
    named = dict(zip(positional, args, strict=False), **kwargs)
    leaves: dict[str, torch.Tensor] = {}
    arguments = {name: structure.describe(name, value, leaves) for name, value in named.items()}
    varying = _dynamic_dimensions(dynamic, leaves)
    tracer = Tracer(model, (args, kwargs), leaves, device, options)
    general = tracer.trace([tensor.shape for tensor in leaves.values()], varying)
    device = general.graph.device
    selected = registry.select(options.target, device)
    lowered = {general: _Lowered.of(general.graph, selected)}  # Lowering adds conditions too.
    if dynamic is not True:
        _require_varying(dict(zip(leaves, varying, strict=True)), general.graph)
    traces = tracer.variants(general)
    lowered = {x: lowered.get(x) or _Lowered.of(x.graph, selected) for x in traces}

    weights, artifacts = _Weights(device), list[bytes]()
    slots = [weights.slots(x.graph, lowered[x].constants) for x in traces]
    state = {s["name"] for some in slots for s in some if isinstance(s, dict) and s["written"]}
    variants = [
        {
            "signature": {
                "positional": positional,
                "arguments": arguments,
                "tensors": _tensor_facts(leaves, tracer.orders, traced.graph),
                "conditions": traced.graph.conditions(),
                "stride_dependence": traced.stride_dependence,
            },
            "inputs": inputs,
            "result": traced.result,
            "ir": to_text(neutral.neutral(lowered[traced].stored, device)),
            "built": lowered[traced].built(options, use_of(inputs, state), artifacts),
        }
        for traced, inputs in zip(traces, slots, strict=True)
    ]
    manifest = {
        "variants": variants,
        "zeros": weights.take_zeros(state),
        "device": device.type,
        "target": selected.name,
        "options": {"mode": options.mode, "freezing": options.freezing},
    }
    archive.write(archive.Archive(manifest, artifacts, weights.tensors), path)


@dataclass(frozen=True)
class _Lowered:
    """`stored` suits any target. `own` is for the selected one, if it takes the same constants."""

    selected: Selected
    stored: Program
    constants: Sequence[Any]
    own: Program | None

    @staticmethod
    def of(graph: whole.WholeGraph, selected: Selected) -> _Lowered:
        stored, constants = graph.lowered(None)
        _refuse_nameless(stored)
        own, own_constants = graph.lowered(selected.target)
        fits = list(map(id, own_constants)) == list(map(id, constants))
        return _Lowered(selected, stored, constants, own if fits else None)

    def built(self, options: Options, use: Use, artifacts: list[bytes]) -> dict[str, Any] | None:
        """The compiled program, if it can be stored. Its new artifacts join the others."""
        if self.own is None:
            return None
        selected, options = self.selected, replace(options, checked=False)  # `load` may ask for it.
        compiled = compile_program(self.own, selected, options, use)
        if not serialise.is_savable(compiled):
            return None
        saved = serialise.serialised(compiled)
        own = builds.artifacts(selected, serialised.sources_of(saved), options)
        artifacts[:] = dict.fromkeys([*artifacts, *own])
        return {
            "for": loading.built_for(selected),
            "device": str(selected.target.device),
            "tuned": options.tunes,
            "image": saved,
            "artifacts": [artifacts.index(artifact) for artifact in own],
        }


def _require_varying(varying: Mapping[str, list[int]], graph: whole.WholeGraph) -> None:
    for (name, dimensions), shape in zip(varying.items(), graph.shapes(), strict=True):
        if fixed := [d for d in dimensions if shape[d] is not None]:
            raise ValueError(
                f"dimension {fixed[0]} of {name} cannot be dynamic: the model fixes it at "
                f"{shape[fixed[0]]}, or ties it to a dimension that `dynamic` leaves out "
                "(TORCH_LOGS=dynamic shows where)"
            )


def _tensor_facts(
    examples: Mapping[str, torch.Tensor], orders: list[list[int]], graph: whole.WholeGraph
) -> list[dict[str, Any]]:
    """What each tensor argument is checked against at a call."""
    shapes, written = graph.shapes(), [graph.inputs[at] for at in graph.written]
    return [
        {
            "name": name,
            "dtype": _dtype_name(example),
            "shape": shapes[number],
            "order": orders[number],
            "device": _elsewhere(example, graph.device),
            "written": number in written,
        }
        for number, (name, example) in enumerate(examples.items())
    ]


def _positional_names(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[str]:
    try:
        signature = inspect.signature(
            model.forward if isinstance(model, torch.nn.Module) else model
        )
    except ValueError:  # One of torch's own functions.
        return [f"args[{number}]" for number in range(len(args))]
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"the inputs do not fit the model: {error}") from None
    names: list[str] = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{name}[{number}]" for number in range(len(args) - len(names))]
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(name)
    return names


def _dynamic_dimensions(dynamic: Dynamic, tensors: Mapping[str, torch.Tensor]) -> list[list[int]]:
    """For each tensor, the dimensions that may vary."""
    if isinstance(dynamic, bool):
        shapes = [tensor.shape if dynamic else () for tensor in tensors.values()]
        return [[d for d, extent in enumerate(shape) if extent > 1] for shape in shapes]
    found: dict[str, list[int]] = {name: [] for name in tensors}
    for name, dimensions in dynamic.items():
        if name not in tensors:
            raise ValueError(
                f"there is no tensor argument {name!r}{suggestion(str(name), tensors)}"
            )
        shape = tensors[name].shape
        for dimension in dimensions if isinstance(dimensions, Collection) else [dimensions]:
            if type(dimension) is not int or not -len(shape) <= dimension < len(shape):
                raise ValueError(f"{name} of shape {list(shape)} has no dimension {dimension!r}")
            if shape[dimension] < 2:
                raise ValueError(
                    f"dimension {dimension} of {name} is to be dynamic, so its example must have "
                    "a size of at least 2, which cannot be taken for broadcasting"
                )
            found[name].append(dimension % len(shape))
    return list(found.values())


def _refuse_nameless(program: Program) -> None:
    for call in (step for step in program.steps if isinstance(step, Call)):
        if call.is_opaque:
            raise PolyfuseError(
                f"cannot export {call.origin}: it can only be run through Python; write it in "
                "PyTorch's operators, or as a custom operator that returns its results"
            )
        for operand in call.operands:
            if isinstance(operand, Program):
                _refuse_nameless(operand)


class _Weights:
    """The tensors that the file stores, by name. Tied ones are kept once."""

    def __init__(self, device: torch.device) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._device = device
        self._names: dict[tuple[Any, ...], str] = {}

    def slots(self, graph: whole.WholeGraph, constants: Sequence[Any]) -> list[Any]:
        """Where each of a program's inputs comes from."""
        inputs = [*graph.inputs, *((f"constant.{n}", x) for n, x in enumerate(constants))]
        return [
            item if isinstance(item, int) else self._slot(*item) | {"written": at in graph.written}
            for at, item in enumerate(inputs)
        ]

    def _slot(self, name: str, tensor: Any) -> dict[str, Any]:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise PolyfuseError(
                f"cannot export {name}, a {type(tensor).__name__} that does not say which plain "
                "tensors it holds; replace it by those, or give its class __tensor_flatten__"
            )
        if tensor.layout != torch.strided:
            raise PolyfuseError(f"cannot export {name}, which is not dense; use its to_dense()")
        memory = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        identity = *memory, tensor.is_conj(), tensor.is_neg()
        if identity not in self._names:
            while name in self.tensors:  # Each trace numbers its own constants.
                name += "'"
            self._names[identity], self.tensors[name] = name, tensor
        place = _elsewhere(tensor, self._device)
        return {"name": self._names[identity], "strides": tensor.stride(), "device": place}

    def take_zeros(self, names: Collection[str]) -> dict[str, Any]:
        """Leave out those of these that are all zeros, as an empty cache is, and describe them."""
        zeros = {}
        for name, tensor in [*self.tensors.items()]:
            if name in names and not tensor.detach().contiguous().view(-1).view(torch.uint8).any():
                zeros[name] = {"dtype": _dtype_name(tensor), "shape": self.tensors.pop(name).shape}
        return zeros


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _elsewhere(tensor: torch.Tensor, device: torch.device) -> str | None:
    return None if tensor.device == device else str(tensor.device)

"""From a model and example inputs to an exported file."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from polyfuse.core.build import builds
from polyfuse.core.capture import whole
from polyfuse.core.driver import serialise
from polyfuse.core.driver.compiler import CompiledProgram, compile_program
from polyfuse.core.errors import PolyfuseError
from polyfuse.core.export import archive, effects, loading, neutral, structure
from polyfuse.core.export.strides import StrideWatch
from polyfuse.core.ir.printer import to_text
from polyfuse.core.ir.program import Call, Program
from polyfuse.core.options import Options, suggestion
from polyfuse.core.plugins import registry
from polyfuse.core.runtime import serialised
from polyfuse.core.runtime.executable import Use
from polyfuse.core.torch_internals.aot_autograd import note_lines_of

Dynamic = bool | Mapping[str, int | Collection[int]]


class _Flat(torch.nn.Module):
    """The model as a function of a flat list of tensors. It also records what the graph omits."""

    def __init__(self, model: Callable[..., Any], given: tuple[Any, Any]) -> None:
        super().__init__()
        self.model = model
        forms: list[structure.Node] = []
        dependences: list[str | None] = []

        def call(*tensors: torch.Tensor) -> tuple[Any, ...]:
            args, kwargs = structure.refill(given, iter(tensors))
            leaves: dict[str, Any] = {}
            with effects.watched(self.model, args, kwargs), StrideWatch() as strides:
                result = self.model(*args, **kwargs)
            dependences.append(strides.dependence())
            forms.append(structure.describe("the result", result, leaves))
            return tuple(leaves.values())

        # In closures, because tracing restores a module's attributes when it ends.
        self.call, self.result = call, lambda: forms[-1]
        self.stride_dependence = lambda: dependences[-1]

    def run(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        return self.call(*tensors)

    forward = run  # Tracing takes any frame named "forward" for a line of the user's.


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
    orders = [_order(tensor) for tensor in leaves.values()]
    examples = [_example(x, order) for x, order in zip(leaves.values(), orders, strict=True)]
    flat = _Flat(model, (args, kwargs))
    varying = _dynamic_dimensions(dynamic, leaves)
    note_lines_of(model)
    graph = whole.trace(flat, examples, varying, device, options)
    device, selected = graph.device, registry.select(options.target, graph.device)

    stored, constants = graph.lowered(None)
    _refuse_nameless(stored)
    program, own_constants = graph.lowered(selected.target)
    if dynamic is not True:
        _require_varying(dict(zip(leaves, varying, strict=True)), graph)
    weights = frozenset(at for at, item in enumerate(graph.inputs) if not isinstance(item, int))
    unchecked = replace(options, checked=False)  # That is for `load` to ask for.
    compiled = compile_program(program, selected, unchecked, Use(stable=weights))
    fits = list(map(id, own_constants)) == list(map(id, constants)) and serialise.is_savable(
        compiled
    )
    built, artifacts = _built(compiled) if fits else (None, [])

    constant_inputs = [(f"constant.{number}", tensor) for number, tensor in enumerate(constants)]
    slots, values = _slots([*graph.inputs, *constant_inputs], device)
    manifest = {
        "signature": {
            "positional": positional,
            "arguments": arguments,
            "tensors": _tensor_facts(dict(zip(leaves, examples, strict=True)), orders, graph),
            "conditions": graph.conditions(),
            "stride_dependence": flat.stride_dependence(),
        },
        "inputs": slots,
        "result": flat.result(),
        "ir": to_text(neutral.neutral(stored, device)),
        "device": device.type,
        "target": selected.name,
        "options": {"mode": options.mode, "freezing": options.freezing},
        "built": built,
    }
    archive.write(archive.Archive(manifest, artifacts, values), path)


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
    shapes = graph.shapes()
    return [
        {
            "name": name,
            "dtype": str(example.dtype).removeprefix("torch."),
            "shape": shapes[number],
            "order": orders[number],
            "device": _elsewhere(example, graph.device),
            "written": number in graph.written,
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


def _order(tensor: torch.Tensor) -> list[int]:
    """The dimensions from slowest to fastest, as the program will expect them in memory."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("an exported program takes only dense tensors")
    dimensions = list(range(tensor.dim()))
    order = sorted(dimensions, key=lambda dimension: -tensor.stride()[dimension])
    is_dense = not tensor.is_contiguous() and tensor.permute(order).is_contiguous()
    return order if is_dense else dimensions


def _example(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """A fresh dense tensor like this one: tracing would bake in gaps, offsets and aliasing."""
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)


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
            raise PolyfuseError(f"cannot export {call.origin}: it can only be run through Python")
        for operand in call.operands:
            if isinstance(operand, Program):
                _refuse_nameless(operand)


def _built(compiled: CompiledProgram) -> tuple[dict[str, Any], list[bytes]]:
    selected, saved = compiled.selected, serialise.serialised(compiled)
    artifacts = builds.artifacts(selected, serialised.sources_of(saved), compiled.options)
    distinct = list(dict.fromkeys(artifacts))
    return {
        "for": loading.built_for(selected),
        "device": str(selected.target.device),
        "tuned": compiled.options.tunes,
        "image": saved,
        "artifacts": [distinct.index(artifact) for artifact in artifacts],
    }, distinct


def _slots(
    inputs: Sequence[int | tuple[str, Any]], device: torch.device
) -> tuple[list[Any], dict[str, torch.Tensor]]:
    """Where each of the program's inputs comes from, and the weights. Tied ones are kept once."""
    slots: list[Any] = []
    weights: dict[str, torch.Tensor] = {}
    names: dict[tuple[Any, ...], str] = {}
    for item in inputs:
        if isinstance(item, int):
            slots.append(item)
            continue
        name, tensor = item
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise PolyfuseError(f"cannot export {name}: it is not a plain, dense tensor")
        identity = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        name = names.setdefault(identity, name.removeprefix("model."))
        weights[name] = tensor
        slots.append(
            {"name": name, "strides": tensor.stride(), "device": _elsewhere(tensor, device)}
        )
    return slots, weights


def _elsewhere(tensor: torch.Tensor, device: torch.device) -> str | None:
    return None if tensor.device == device else str(tensor.device)

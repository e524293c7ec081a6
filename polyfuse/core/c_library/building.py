"""From an exported file to a C library. The target's `LibraryWriter` makes the code."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from polyfuse.core.build import builds, progress
from polyfuse.core.build.workshop import Workshop
from polyfuse.core.c_library.conditions import conditions_of
from polyfuse.core.c_library.interface import (
    HostProgram,
    Library,
    LibraryWriter,
    Port,
    State,
    Variant,
)
from polyfuse.core.c_library.weights import write_weights
from polyfuse.core.driver.compiler import CompiledProgram, compile_program
from polyfuse.core.errors import FallbackError, PolyfuseError, TargetError
from polyfuse.core.export import manifest, structure
from polyfuse.core.export.relowering import for_target, new_graph
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Index, row_major
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.program import Call, Program
from polyfuse.core.ir.scalar import index_value
from polyfuse.core.lowering.graph import same_strides
from polyfuse.core.lowering.tensor import Tensor
from polyfuse.core.options import Options, suggestion
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.remove_dead import remove_dead
from polyfuse.core.plugins import registry
from polyfuse.core.plugins.registry import HOST, Selected
from polyfuse.core.target.interface import Source, Target


def build(
    path: Path, folder: Path, name: str, only: Collection[str], options: Options
) -> list[Path]:
    """Write the library's files into the folder, and list them. A failure changes none.

    `only` limits the kinds of hardware that it is built for.
    """
    selected = registry.select(options.target, HOST)
    if (writer := selected.target.library_writer()) is None:
        raise TargetError(f"the {selected.name!r} target cannot write a C library; 'cpu' can")
    stored = manifest.read(path)
    facts = stored.manifest["variants"]
    freezing = stored.manifest["options"]["freezing"]
    options = replace(options, mode="default", strict=True, checked=False, freezing=freezing)
    parsed = [parse(variant["ir"]) for variant in facts]
    targets = _targets(writer, parsed, only)
    chosen = {x: Selected(selected.name, x, selected.status) for x in targets.values()}
    lowered = {
        kind: [_standalone(program, chosen[own], writer, options) for program in parsed]
        for kind, own in targets.items()
    }
    examples = next(iter(lowered.values()))
    inputs, outputs = _inputs(facts), _outputs(facts, examples)
    shapes = [port.shape for port in inputs]
    conditions = [conditions_of(variant["signature"], shapes) for variant in facts]
    state = manifest.state_of(stored.manifest)

    def compiled(kind: str, number: int) -> HostProgram:
        use = manifest.use_of(facts[number]["inputs"], state)
        with progress.doing(f"compiling for {kind}"):
            program, own = lowered[kind][number], chosen[targets[kind]]
            return _host_program(compile_program(program, own, options, use))

    def build_sources(own: Target, sources: Sequence[Source]) -> Sequence[bytes]:
        return builds.artifacts(Selected(selected.name, own, selected.status), sources, options)

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as partial:
        used = {x for programs in lowered.values() for x in _used_weights(facts, programs)}
        tensors = {x: w for x, w in manifest.weights_of(stored, HOST).items() if x in used}
        weights = Path(partial, f"{name}.weights")
        places = write_weights(tensors, state, stored.manifest["zeros"], weights)
        variants = [
            Variant(
                conditions[number],
                [x if isinstance(x, int) else places.get(x["name"]) for x in variant["inputs"]],
                {kind: compiled(kind, number) for kind in targets},
            )
            for number, variant in enumerate(facts)
        ]
        dependences = (variant["signature"].get("stride_dependence") for variant in facts)
        dependence = next(filter(None, dependences), None)
        kept = [place for place in places.values() if isinstance(place, State)]
        library = Library(name, inputs, outputs, dependence, weights, kept, targets, variants)
        with progress.doing("linking"), Workshop(options.build_timeout) as workshop:
            files = writer.write(library, build_sources, workshop)
        for file, content in files.items():
            Path(partial, file).write_bytes(content)
        # Writing over a library would kill the processes that have it loaded.
        for file in (*files, weights.name):
            os.replace(Path(partial, file), folder / file)
    return [folder / file for file in (*files, weights.name)]


def _targets(
    writer: LibraryWriter, programs: Sequence[Program], only: Collection[str]
) -> dict[str, Target]:
    dtypes = {x.dtype for p in programs for step in _steps(p) for x in step.buffers}
    offered, kinds = writer.targets(dtypes), dict[Target, str]()
    for kind in only:
        if kind not in offered:
            raise PolyfuseError(f"there is no kind of hardware {kind!r}{suggestion(kind, offered)}")
    for kind, target in offered.items():
        if kind in only or not only:
            kinds.setdefault(target, kind)
    return {kind: target for target, kind in kinds.items()}


def _steps(program: Program) -> Iterator[Any]:
    """Its own and those of its subprograms."""
    for step in program.steps:
        yield step
        for operand in step.operands if isinstance(step, Call) else ():
            yield from _steps(operand) if isinstance(operand, Program) else ()


def _standalone(
    stored: Program, selected: Selected, writer: LibraryWriter, options: Options
) -> Program:
    """The program for this target, with row-major tensors for outputs, unless it needs PyTorch."""
    program = remove_dead(for_target(stored, selected, HOST, options), Context(selected.target))
    calls = (x for x in _steps(program) if isinstance(x, Call) and x.definition is None)
    if refused := [call for call in calls if not writer.takes(call)]:
        lines = (f"\n  {call.origin or call.op}" for call in refused)
        raise FallbackError(
            "a C library has no PyTorch, which these steps would need; write them in other "
            f"operators, or move them out of the model:{''.join(dict.fromkeys(lines))}"
        )
    graph = new_graph(program, selected.target, HOST, options)

    def as_tensor(output: Any) -> Buffer:
        if isinstance(output, Index):
            return graph.pointwise((), lambda _: index_value(output)).buffer
        if not isinstance(output, Buffer):
            raise PolyfuseError(
                "a C library gives only integers and tensors of real numbers, but the model also "
                "returns a float, a bool or a complex tensor; return that as such a tensor"
            )
        if same_strides(output.shape, output.strides, strides := row_major(output.shape)):
            return output
        return graph.copy(Tensor.of(output), strides)

    outputs = tuple(map(as_tensor, program.outputs))
    return replace(program, steps=(*program.steps, *graph.steps), outputs=outputs)


def _common(shapes: Sequence[Sequence[int | None]]) -> tuple[int | None, ...] | None:
    if len(set(map(len, shapes))) > 1:
        return None
    return tuple([x[0] if len(set(x)) == 1 else None for x in zip(*shapes, strict=True)])


def _inputs(facts: Sequence[Any]) -> list[Port]:
    ports = []
    for tensors in zip(*(variant["signature"]["tensors"] for variant in facts), strict=True):
        name, order, kind = (tensors[-1][key] for key in ("name", "order", "dtype"))
        if (dtype := DType.of(getattr(torch, kind))) is None:
            raise PolyfuseError(f"a C library cannot take {name}, which is {kind}")
        shape, is_written = (
            _common([x["shape"] for x in tensors]),
            any(x["written"] for x in tensors),
        )
        ports.append(Port(name, dtype, shape, tuple(order), is_written))
    return ports


def _outputs(facts: Sequence[Any], programs: Sequence[Program]) -> list[Port]:
    if len({tuple(output.dtype for output in program.outputs) for program in programs}) > 1:
        raise PolyfuseError(
            "a C library always gives the same kinds of tensor, but the model gives others when "
            "a size is 1; export it with that size fixed"
        )
    names = structure.paths("result", facts[-1]["result"])
    return [
        Port(name, outputs[0].dtype, _common([[n.static for n in x.shape] for x in outputs]))
        for name, *outputs in zip(names, *(program.outputs for program in programs), strict=True)
    ]


def _used_weights(facts: Sequence[Mapping[str, Any]], programs: Sequence[Program]) -> Iterator[str]:
    for variant, program in zip(facts, programs, strict=True):
        used = program.returned | {x.root for step in program.steps for x in step.buffers}
        for slot, item in zip(variant["inputs"], program.inputs, strict=True):
            if isinstance(slot, dict) and item in used:
                yield slot["name"]


def _host_program(compiled: CompiledProgram) -> HostProgram:
    sources = [source for step in compiled.kernels for source in step.sources]
    inner = {program: _host_program(x) for program, x in compiled.subprograms.items()}
    return HostProgram(compiled.executable, sources, compiled.linker.sites, inner)

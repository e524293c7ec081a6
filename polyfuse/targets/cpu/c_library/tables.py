"""A library's generated source: each variant's host code, and the tables of model.h."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polyfuse.sdk import Buffer, SourceWriter
from polyfuse.sdk.c_library import Extent, Formula, Library, Port, State, Term, Variant, Weight
from polyfuse.targets.cpu.c_library.host_code import Array, Function
from polyfuse.targets.cpu.c_library.spelling import OPERATORS, braced, dl_type, number, string

# As in weights.h.
_CHUNK_BYTES, _MIXER = 256 << 10, 0x9E3779B97F4A7C15
_IN_CONDITIONS = OPERATORS | {"operator.ne": "differs({}, {})"}


def model_source(library: Library) -> str:
    out, functions = SourceWriter(indent="  "), SourceWriter(indent="  ")
    kept, symbols = itertools.count(), dict[str, None]()
    for kind in library.targets:
        for at, variant in enumerate(library.variants):
            with functions.block(f"static bool run_{kind}_{at}(Call& call) {{", "}\n"):
                function, program = Function(functions, kept), variant.programs[kind]
                inputs = zip(variant.inputs, program.executable.inputs, strict=True)
                function.write(program, [_array(library, *pair) for pair in inputs])
            symbols |= function.symbols
    out.line('#include "arithmetic.h"\n#include "call.h"\n\nnamespace pf {\n')
    for symbol in symbols:
        out.line(f'extern "C" const Entry {symbol};')
    out.line(f"\n{functions.text()}")
    for at, variant in enumerate(library.variants):
        _write_conditions(out, at, variant)
    _write_model(out, library, next(kept))
    out.line("\n}  // namespace pf")
    return out.text()


def _array(library: Library, place: int | Weight | State | None, item: Any) -> Array | None:
    if place is None or not isinstance(item, Buffer):
        return None
    if not isinstance(place, int):
        memory = f"call.{'state' if isinstance(place, State) else 'weights'} + {place.offset}"
        return Array(
            memory, [*map(str, item.shape)], [*map(str, item.strides)], item.dtype.itemsize
        )
    order = library.inputs[place].order
    shape = [f"call.inputs[{place}].shape[{d}]" for d in range(len(order))]
    faster = [order[order.index(d) + 1 :] for d in range(len(order))]
    strides = [" * ".join(shape[d] for d in some) or "1" for some in faster]
    return Array(f"call.data[{place}]", shape, strides, item.dtype.itemsize)


def _write_conditions(out: SourceWriter, at: int, variant: Variant) -> None:
    opening = f"static void test_{at}(const DLTensor* inputs, Misfit& misfit) {{"
    with out.block(opening, "}\n"):
        for condition in variant.conditions:
            out.line(f"misfit.need({_term(condition.test)}, {string(condition.text)});")


def _term(term: Term) -> str:
    if isinstance(term, Formula):
        return _IN_CONDITIONS[term.op].format(*map(_term, term.args))
    if isinstance(term, Extent):
        return f"f64(inputs[{term.port}].shape[{term.dimension}])"
    return number(term)


def _write_model(out: SourceWriter, library: Library, kept: int) -> None:
    names = (f"TABLE{n}" for n in itertools.count())

    def table(kind: str, rows: Sequence[object]) -> str:
        """The name of a new array. C++ has no empty ones."""
        if not rows:
            return "nullptr"
        name = next(names)
        out.line(f"static {kind} const {name}[] = {braced(rows)};")
        return name

    def ports(some: Sequence[Port]) -> Iterator[str]:
        for port in some:
            rank = -1 if port.shape is None else len(port.shape)
            shape = table("int64_t", [-1 if n is None else n for n in port.shape or ()])
            yield braced(
                [string(port.name), dl_type(port.dtype), rank, shape, int(port.is_written)]
            )

    tests = table("Test", [f"test_{at}" for at in range(len(library.variants))])
    builds = []
    for kind in library.targets:
        programs = table("Program", [f"run_{kind}_{at}" for at in range(len(library.variants))])
        builds.append(braced([string(kind), programs]))
    state = [braced([x.offset, x.length, x.first.offset if x.first else -1]) for x in library.state]
    inputs, outputs = (
        [len(some), table("polyfuse_port", [*ports(some)])]
        for some in (library.inputs, library.outputs)
    )
    state_bytes = max((x.offset + x.length for x in library.state), default=0)
    fields = [
        braced([*inputs, *outputs, state_bytes]),
        table("const int*", [table("int", port.order) for port in library.inputs]),
        string(library.stride_dependence) if library.stride_dependence else "nullptr",
        braced([library.weights.stat().st_size, f"{_checksum(library.weights)}ull"]),
        braced([table("StatePart", state), len(state)]),
        braced([tests, len(library.variants)]),
        braced([table("Build", builds), len(builds)]),
        kept,
    ]
    out.line(f"\nconst Model MODEL{braced(fields)};")


def _checksum(path: Path) -> int:
    total, factors = 0, np.uint64(_MIXER) + np.arange(_CHUNK_BYTES // 4, 0, -1, dtype=np.uint64)
    with open(path, "rb") as file:
        for at, chunk in enumerate(iter(lambda: file.read(_CHUNK_BYTES), b"")):
            words = np.frombuffer(chunk + bytes(-len(chunk) % 4), "<u4").astype(np.uint64)
            total += int(words @ factors[-len(words) :]) * (2 * at + 1)
    return total % 2**64

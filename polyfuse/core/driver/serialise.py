"""Serialise a compiled program as JSON data, and restore it. Restoring imports no pass."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from dataclasses import astuple, replace
from typing import TYPE_CHECKING, Any

from polyfuse.core.build import forks
from polyfuse.core.ir.printer import to_text
from polyfuse.core.ir.program import Call, CallKind, Program, map_leaves
from polyfuse.core.options import Options
from polyfuse.core.plugins.registry import Selected
from polyfuse.core.runtime.executable import KernelCall, Use
from polyfuse.core.runtime.serialised import LAUNCH, RestoredProgram, Serialised
from polyfuse.core.target.interface import Launcher, Runner

if TYPE_CHECKING:
    from polyfuse.core.driver.compiler import CompiledProgram


def is_savable(compiled: CompiledProgram) -> bool:
    """Whether every kernel was built as planned, and every operator has a name."""
    calls = [step for step in compiled.executable.steps if isinstance(step, Call)]
    return (
        not any(step.built.was_retried for step in compiled.kernels)
        and not any(call.is_opaque for call in calls)
        and all(map(is_savable, compiled.subprograms.values()))
    )


def serialised(compiled: CompiledProgram) -> Serialised:
    executable = compiled.executable
    launched = [source for step in compiled.kernels for source in step.sources]
    sources = {(source.name, source.text): source for source in launched}
    numbers = {key: number for number, key in enumerate(sources)}
    written = {root for step in compiled.program.steps for root in step.writes}
    subprograms: list[Serialised] = []

    def stand_in(operand: Any) -> Any:
        if not isinstance(operand, Program):
            return operand
        subprograms.append(serialised(compiled.subprograms[operand]))
        return Program((), (), ())

    def as_call(step: KernelCall | Call) -> Call:
        if isinstance(step, Call):
            return replace(step, args=map_leaves(step.args, stand_in), definition=None)
        source = launched[step.kernel]
        args = (
            numbers[source.name, source.text],
            step.buffers,
            tuple(size.index for size in step.sizes),
            tuple((argument.name, argument.dtype.torch) for argument in step.arguments),
            step.takes_addresses,
        )
        mutates = tuple(buffer for buffer in step.buffers if buffer.root in written)
        return Call(LAUNCH, CallKind.LIBRARY, args, mutates=mutates)

    listing = Program(
        (*executable.inputs, executable.fault_record),
        tuple(map(as_call, executable.steps)),
        (executable.outputs, executable.assumptions),
    )
    assumes = executable.alignment > 1 or executable.assumptions
    return {
        "executable": to_text(listing, origins=compiled.options.replays),
        "alignment": executable.alignment,
        "sources": [
            [s.name, s.text, base64.b64encode(s.binary).decode(), dict(s.facts)]
            for s in sources.values()
        ],
        "sites": [astuple(site) for site in compiled.linker.sites],
        "subprograms": subprograms,
        "optimised": to_text(compiled.program) if assumes else None,
    }


def restore(
    saved: Serialised, launchers: Iterator[Launcher], selected: Selected, options: Options, use: Use
) -> RestoredProgram:
    return RestoredProgram(saved, launchers, selected, options, use, _compile_as_it_is)


@forks.held_off()
def _compile_as_it_is(program: Program, selected: Selected, options: Options, use: Use) -> Runner:
    from polyfuse.core.driver.compiler import (
        CompiledProgram,  # It is seldom needed, and slow to import.
    )

    return CompiledProgram(program, program, selected, options, use).run

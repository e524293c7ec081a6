"""Collecting a compilation's events into a report."""

from __future__ import annotations

import functools
import linecache
import os
from collections.abc import Sequence
from typing import Any

from polyfuse.core.bundles.cases import Case
from polyfuse.core.diagnose.explain import timing
from polyfuse.core.diagnose.explain.report import (
    GENERAL,
    Allocation,
    CallReport,
    Graph,
    KernelReport,
    Memory,
    Remark,
    Report,
    Step,
)
from polyfuse.core.driver.compiler import CompiledProgram
from polyfuse.core.driver.kernels import KernelStep
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.kernel import Kernel, Store
from polyfuse.core.ir.lifetimes import bytes_of, peak_of
from polyfuse.core.ir.printer import to_text
from polyfuse.core.ir.program import Call, Program, Refusal
from polyfuse.core.ir.scalar import Origin
from polyfuse.core.target.interface import Availability, Launcher


class Collector:
    """With `timed`, each kernel is timed at its first launch, on copies of what it writes."""

    def __init__(self, timed: bool) -> None:
        self._timed = timed
        self._programs: list[tuple[CompiledProgram, str]] = []
        self._timings: dict[tuple[CompiledProgram, str], dict[str, Any]] = {}
        self._code: dict[str, str] = {}
        self._breaks: list[Remark] = []
        self._recompiles: list[Remark] = []

    def graph(self, compiled: CompiledProgram, kind: str) -> None:
        for program, own in _with_subprograms(compiled, kind):
            self._programs.append((program, GENERAL if compiled.has_variant else own))
        if self._timed and compiled.selected.status.availability is Availability.NATIVE:
            compiled.run = compiled.intercepted(functools.partial(self._launch, compiled))

    def source_line(self, path: str, number: int) -> None:
        place, text = f"{os.path.basename(path)}:{number}", linecache.getline(path, number).strip()
        # Origins keep only a file's name, which two files may share.
        self._code[place] = text if self._code.get(place, text) == text else ""

    def graph_break(self, reason: str, place: str) -> None:
        # Dynamo meets one break again in each function between it and the outermost.
        if Remark(reason, place) not in self._breaks:
            self._breaks.append(Remark(reason, place))

    def recompile(self, reason: str, place: str) -> None:
        self._recompiles.append(Remark(reason, place))

    def report(self) -> Report:
        programs = [compiled for compiled, _ in self._programs]
        graphs = [
            Graph(kind, x.selected.name, self._steps(x, n), to_text(x.program), _memory(x))
            for n, (x, kind) in enumerate(self._programs)
        ]
        refusals = [_remark(r) for compiled in programs for r in compiled.program.refusals]
        notes = [note for compiled in programs for note in compiled.notes]
        for selected in dict.fromkeys(compiled.selected for compiled in programs):
            if selected.status.availability is Availability.EMULATED:
                notes.append(f"{selected.name} is emulated: {selected.status.detail}")
        if not programs:
            notes.append("nothing was compiled: Dynamo met no tensor operation that it could trace")
        lines = {o.line for graph in graphs for step in graph.steps for o in step.origins}
        code = {line: text for line, text in self._code.items() if line in lines}
        bandwidth = timing.copy_bandwidth(programs[0].selected.target) if self._timings else None
        return Report(graphs, self._breaks, self._recompiles, refusals, notes, code, bandwidth)

    def _launch(
        self, compiled: CompiledProgram, step: KernelStep, launch: Launcher, given: Sequence[Any]
    ) -> None:
        target = compiled.selected.target
        # By name, because misaligned inputs run another variant of the kernel.
        if (key := (compiled, step.kernel.name)) not in self._timings:
            case = Case.of(step.kernel, given, target.device)
            self._timings[key] = {
                "seconds": timing.seconds(case, launch, target),
                "bytes": timing.traffic(case),
                "flops": timing.operations(case),
            }
        launch(*given)

    def _steps(self, compiled: CompiledProgram, graph: int) -> list[Step]:
        steps: list[Step] = []
        writers: dict[Buffer, list[int]] = {}
        kernels = iter(compiled.kernels)
        for number, step in enumerate(compiled.program.steps):
            inputs = sorted({writer for root in step.reads for writer in writers.get(root, ())})
            place = {"graph": graph, "inputs": tuple(inputs)}
            if isinstance(step, Call):
                steps.append(_call(step, place))
            else:
                steps.append(self._kernel(compiled, step, next(kernels), place))
            for root in step.writes:
                earlier = [] if root in step.reads else writers.get(root, [])
                writers[root] = [*earlier, number]
        return steps

    def _kernel(
        self, compiled: CompiledProgram, kernel: Kernel, step: KernelStep, place: dict[str, Any]
    ) -> Step:
        common = {"name": kernel.name, "origins": kernel.origins, **place}
        if step.built.failure is not None:
            return CallReport(kind="fallback", reason=step.built.failure, **common)
        return KernelReport(
            ir=to_text(kernel),
            source="\n".join(source.text for source in step.sources),
            refusals=_refusals(kernel, compiled.program),
            **self._timings.get((compiled, step.kernel.name), {}),
            **common,
        )


def _with_subprograms(compiled: CompiledProgram, kind: str) -> list[tuple[CompiledProgram, str]]:
    parts = compiled.subprograms.values()
    return [(compiled, kind), *(x for part in parts for x in _with_subprograms(part, "subprogram"))]


def _memory(compiled: CompiledProgram) -> Memory:
    program = compiled.program
    makers: dict[Buffer, Origin | None] = {}
    for step in reversed(program.steps):
        if isinstance(step, Kernel):
            makers |= {x.buffer.root: x.origin for x in step.accesses if isinstance(x, Store)}
        else:
            makers |= dict.fromkeys(step.writes, step.origin)
    saved = program.buffers_at(compiled.use.activations)
    peak = peak_of(program.steps, program.returned, saved)
    alive = [
        Allocation(
            x.name,
            f"{x.dtype}{[n.hint for n in x.shape]}",
            bytes_of(x),
            None if x in saved else makers.get(x),
        )
        for x in sorted(peak.alive, key=bytes_of, reverse=True)
    ]
    return Memory(peak.bytes, peak.position, alive)


def _call(call: Call, place: dict[str, Any]) -> CallReport:
    origins = (call.origin,) if call.origin else ()
    kind = call.kind.value
    return CallReport(name=call.name, origins=origins, kind=kind, reason=call.reason, **place)


def _refusals(kernel: Kernel, program: Program) -> tuple[Remark, ...]:
    """Each of the kernel's neighbours that it was not fused with, and why."""
    own = set(kernel.origins)
    remarks = (
        Remark(refusal.reason, str(other[-1]))
        for refusal in program.refusals
        for one, other in ((refusal.first, refusal.second), (refusal.second, refusal.first))
        if one and other and own.issuperset(one) and not own.issuperset(other)
    )
    return tuple(dict.fromkeys(remarks))


def _remark(refusal: Refusal) -> Remark:
    first, second = (str(x[0]) if x else "a kernel" for x in (refusal.first[-1:], refusal.second))
    return Remark(refusal.reason, f"{first} and {second}")

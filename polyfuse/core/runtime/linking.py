"""Joining an executable to the live objects that it runs with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from polyfuse.core.errors import FallbackError
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.faults import FaultSite
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.program import Call, CallKind, Program
from polyfuse.core.options import Options
from polyfuse.core.runtime.arena import plan_arena
from polyfuse.core.runtime.executable import Executable, KernelCall, Use
from polyfuse.core.runtime.faults import FaultRecord, RecordForEachThread
from polyfuse.core.runtime.host_code import Bindings, host_function, input_sizes
from polyfuse.core.runtime.realign import copyable_inputs, realigning
from polyfuse.core.target.interface import Launcher, Runner, Target
from polyfuse.core.torch_internals.tensors import has_sole_use


def refuse_fallbacks(program: Program, options: Options) -> None:
    fallbacks = [s for s in program.steps if isinstance(s, Call) and s.kind is CallKind.FALLBACK]
    if options.strict and fallbacks:
        lines = dict.fromkeys(
            f"\n  {call.name}: {call.reason}" + (f"\n    in {call.origin}" if call.origin else "")
            for call in fallbacks
        )
        raise FallbackError(f"`strict` is set, and these would run in eager:{''.join(lines)}")


def replacements(steps: Sequence[object], target: Target) -> dict[Call, Launcher]:
    """The target's own functions for the library calls among these steps."""
    calls = (s for s in steps if isinstance(s, Call) and s.kind is CallKind.LIBRARY)
    offers = {call: target.library(call.op, call.buffers) for call in calls}
    return {call: offer for call, offer in offers.items() if offer is not None}


def _owning(run: Runner, positions: Sequence[int]) -> Runner:
    """First copy those of these inputs that are held elsewhere, as by `retain_graph` or a hook."""

    def owning(inputs: list[Any]) -> Sequence[Any]:
        for at in positions:
            if not has_sole_use(inputs, at):
                inputs[at] = inputs[at].clone()
        return run(inputs)

    return owning


class Linker:
    """What all the functions that are made of one program share, its fault record above all."""

    def __init__(
        self, target: Target, options: Options, sites: Sequence[FaultSite], use: Use
    ) -> None:
        self.sites = sites
        self._target, self._checked, self._use = target, options.checked, use
        self._asynchronous = target.capabilities().asynchronous
        self._fault_record: Callable[[], FaultRecord] | None = None
        if sites and self._asynchronous:
            shared = FaultRecord(sites, target)
            self._fault_record = lambda: shared
        elif sites:
            own = RecordForEachThread(sites, target)
            self._fault_record = lambda: own.record

    def executable(
        self,
        program: Program,
        steps: Sequence[KernelCall | Call],
        alignment: int,
        assumptions: tuple[Index, ...],
        fault_record: Buffer | None,
    ) -> Executable:
        """`steps` in the place of the program's own, with their memory planned."""
        written = {root for step in program.steps for root in step.writes}
        overwritten = tuple(at for at in self._use.activations if program.inputs[at] in written)
        copyable = copyable_inputs(program, steps, self._use.stable) if alignment > 1 else ()
        known = input_sizes(program.inputs).keys()
        arena = plan_arena(steps, program.returned, known, self._use.trains)
        facts = alignment, assumptions, fault_record, self._use.is_backward, overwritten, copyable
        return Executable(program.inputs, tuple(steps), program.outputs, arena, *facts)

    def function(
        self,
        executable: Executable,
        launchers: Sequence[Launcher],
        replacements: Mapping[Call, Launcher],
        subprogram: Callable[[Program], Runner],
        general: Runner,
    ) -> Runner:
        if executable.copyable:
            general = realigning(lambda: run, general, executable.copyable, executable.alignment)
        bindings = Bindings(
            self._target,
            launchers,
            replacements,
            self._use.constants,
            subprogram,
            general,
            self._fault_record,
            polls_faults=not self._asynchronous,
        )
        run = host_function(executable, bindings)
        return _owning(run, executable.overwritten) if executable.overwritten else run

    def reporting_faults(self, run: Runner) -> Runner:
        """On an asynchronous device, raise what is known by the end of a call."""
        if self._fault_record is None or not self._asynchronous:
            return run
        record = self._fault_record()
        report = record.settle if self._checked else record.poll

        def reporting(inputs: list[Any]) -> Sequence[Any]:
            record.poll()
            outputs = run(inputs)
            report()
            return outputs

        return reporting

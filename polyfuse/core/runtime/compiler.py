"""From a lowered program to a function: passes, schedules, builds, and the memory plan."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from polyfuse.core.errors import BuildError, FallbackError, PolyfuseWarning
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.program import Call, CallKind, Program, leaves
from polyfuse.core.options import Options
from polyfuse.core.passes.flatten import FlatKernel, fingerprint, flatten
from polyfuse.core.passes.pipeline import optimise
from polyfuse.core.passes.record_faults import record_faults
from polyfuse.core.reference import target as reference
from polyfuse.core.runtime import builds, bundle, checked, tuner
from polyfuse.core.runtime.executable import Executable, KernelCall
from polyfuse.core.runtime.faults import FaultRecord, RecordForEachThread
from polyfuse.core.runtime.host_code import Bindings, host_function, input_sizes
from polyfuse.core.runtime.memory import plan_arena
from polyfuse.core.runtime.registry import Selected
from polyfuse.core.target.interface import Launch, Launcher, ReplayFacts, Runner, Schedule, Source


@dataclass(frozen=True)
class Use:
    """How a program will be called. `constants` are its last inputs; see also `ReplayFacts`."""

    constants: tuple[Any, ...] = ()
    stable: frozenset[int] = frozenset()
    saved_outputs: frozenset[int] = frozenset()
    is_backward: bool = False
    eager: Callable[..., Sequence[Any]] | None = None  # the graph that was lowered, to compare with


@dataclass(eq=False)
class BuiltKernel:
    """A flat kernel and its launches. Equal kernels of one program share one of these.

    If the build failed, `failure` says why, and the reference interpreter runs the kernel.
    """

    kernel: Kernel
    schedule: Schedule
    sources: list[Source]
    launchers: list[Launcher] = field(default_factory=list)
    failure: str | None = None


@dataclass(frozen=True)
class KernelStep:
    """One kernel step of the optimised program, and what was built for it."""

    flat: FlatKernel
    built: BuiltKernel

    @property
    def kernel(self) -> Kernel:
        return self.flat.kernel

    @property
    def sources(self) -> list[Source]:
        return self.built.sources


# Given a kernel step, a function that launches it, and that function's arguments (as tensors).
Interceptor = Callable[[KernelStep, Launcher, Sequence[Any]], None]


def compile_program(
    program: Program, selected: Selected, options: Options, use: Use | None = None
) -> CompiledProgram:
    _refuse_fallbacks(program, options)
    optimised = optimise(program, selected.target.capabilities(), options)
    return CompiledProgram(program, optimised, selected, options, use or Use())


class CompiledProgram:
    """`run` takes one list of inputs, which it empties so that they can be freed early."""

    def __init__(
        self, lowered: Program, program: Program, selected: Selected, options: Options, use: Use
    ) -> None:
        self.lowered, self.program = lowered, program
        self.selected, self.options, self.use = selected, options, use
        self.notes: list[str] = []
        self._target, self._capabilities = selected.target, selected.target.capabilities()
        self._unchecked, self._record, sites = record_faults(program)
        self._fault_record: Callable[[], FaultRecord] | None = None
        if self._record is not None and self._capabilities.asynchronous:
            shared = FaultRecord(sites, self._target)
            self._fault_record = lambda: shared
        elif self._record is not None:
            own = RecordForEachThread(sites, self._target)
            self._fault_record = lambda: own.record
        self.subprograms = {
            operand: compile_program(operand, selected, replace(options, mode="default"))
            for step in program.steps
            if isinstance(step, Call)
            for operand in step.operands
            if isinstance(operand, Program)
        }
        self.kernels = self._build(specialise=True)
        self.run = self._reporting_faults(self._replayed(self._function(self.kernels, True)))
        if options.checked:
            self.run = checked.runner(self.intercepted, selected, options)

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return self.run(inputs)

    def intercepted(self, interceptor: Interceptor) -> Runner:
        """A function like `run` that hands each kernel step to `interceptor` to launch."""
        return self._reporting_faults(self._function(self.kernels, True, interceptor))

    @functools.cached_property
    def _general(self) -> Runner:
        """The variant for misaligned inputs and huge sizes, built when first needed."""
        return self._function(self._build(specialise=False), False)

    def _build(self, specialise: bool) -> list[KernelStep]:
        known = input_sizes(self.program.inputs).keys()
        unique: dict[Hashable, BuiltKernel] = {}
        steps = []
        for kernel in (step for step in self._unchecked.steps if isinstance(step, Kernel)):
            flat = flatten(kernel, self._capabilities, specialise)
            if not all(index.symbols <= known for index in flat.assumptions):
                flat = FlatKernel(replace(flat.kernel, narrow=False), flat.roots, ())
            key = fingerprint(flat.kernel)
            if key not in unique:
                unique[key] = BuiltKernel(flat.kernel, [], [])
            steps.append(KernelStep(flat, unique[key]))
        built = [kernel for kernel in unique.values() if kernel.kernel.nests]
        schedules = tuner.choose([kernel.kernel for kernel in built], self.selected, self.options)
        failures = self._load(dict(zip(built, schedules, strict=True)))
        # A vendor's compiler that fails on one form of a kernel often takes a plainer one.
        plainest = {kernel: self._target.schedules(kernel.kernel)[-1] for kernel in failures}
        for kernel, error in self._load(plainest).items():
            self._interpret(kernel, error)
        for kernel in (kernel for kernel in failures if kernel.failure is None):
            self.notes.append(f"{kernel.kernel.name} was built in its plainest form")
        return steps

    def _load(self, schedules: dict[BuiltKernel, Schedule]) -> dict[BuiltKernel, BuildError]:
        """Build each kernel by its schedule, and give the errors of those that fail."""
        for kernel, schedule in schedules.items():
            kernel.schedule = schedule
            kernel.sources = [self._target.emit(launch) for launch in schedule]
        sources = [source for kernel in schedules for source in kernel.sources]
        results = iter(builds.build_all(self.selected, sources, self.options) if sources else ())
        failures = {}
        for kernel in schedules:
            own = [next(results) for _ in kernel.sources]
            kernel.launchers = [result for result in own if not isinstance(result, BuildError)]
            if errors := [result for result in own if isinstance(result, BuildError)]:
                failures[kernel] = errors[0]
        return failures

    def _interpret(self, kernel: BuiltKernel, error: BuildError) -> None:
        advice = bundle.of_failed_build(
            kernel.kernel, kernel.schedule, kernel.sources, error, self.selected, self.options
        )
        if self.options.strict:
            raise BuildError(f"{error}\n{advice}") from None
        kernel.failure, kernel.schedule = str(error), [Launch(kernel.kernel)]
        kernel.launchers = [reference.launcher(kernel.kernel)]
        self.notes.append(f"{kernel.kernel.name} failed to build, and is interpreted")
        message = f"{self.notes[-1]}, which is slow:\n{error}\n{advice}"
        warnings.warn(message, PolyfuseWarning, stacklevel=2)

    def _function(
        self, kernels: list[KernelStep], specialised: bool, interceptor: Interceptor | None = None
    ) -> Runner:
        launchers: list[Launcher] = []
        steps: list[KernelCall | Call] = []
        remaining = iter(kernels)
        for step in self._unchecked.steps:
            if isinstance(step, Call):
                steps.append(step)
                continue
            kernel = next(remaining)
            calls = self._calls(kernel)
            if interceptor is not None:
                calls = iter([self._handed_over(kernel, list(calls), interceptor)])
            for launcher, call in calls:
                steps.append(replace(call, kernel=len(launchers)))
                launchers.append(launcher)
        program = self.program
        executable = Executable(
            program.inputs,
            tuple(steps),
            program.outputs,
            plan_arena(steps, program.returned, input_sizes(program.inputs).keys()),
            self._capabilities.alignment if specialised else 1,
            _strongest([index for kernel in kernels for index in kernel.flat.assumptions]),
            self._record,
        )
        bindings = Bindings(
            self._target,
            launchers,
            self.use.constants,
            lambda subprogram: self.subprograms[subprogram].run,
            lambda inputs: self._general(inputs),
            self._fault_record,
            polls_faults=not self._capabilities.asynchronous,
        )
        return host_function(executable, bindings)

    def _calls(self, step: KernelStep) -> Iterator[tuple[Launcher, KernelCall]]:
        """The step's launches, on this step's own buffers and with scratch of their own."""
        built = step.built
        views = {
            theirs: step.flat.roots[ours].view(ours.name, ours.shape, [1], dtype=ours.dtype)
            for theirs, ours in zip(built.kernel.buffers, step.kernel.buffers, strict=True)
        }
        addresses = self._capabilities.takes_addresses and built.failure is None
        for launch, launcher in zip(built.schedule, built.launchers, strict=True):
            kernel = launch.kernel
            for scratch in (buffer for buffer in kernel.buffers if buffer not in views):
                views[scratch] = replace(scratch, role=Role.TEMPORARY)
            buffers = tuple([views[buffer] for buffer in kernel.buffers])
            yield launcher, KernelCall(0, buffers, kernel.sizes, kernel.arguments, addresses)

    def _handed_over(
        self, step: KernelStep, calls: list[tuple[Launcher, KernelCall]], interceptor: Interceptor
    ) -> tuple[Launcher, KernelCall]:
        kernel = step.kernel
        launch = schedule_launcher(
            step.built.kernel,
            step.built.schedule,
            step.built.launchers,
            self._target,
            any(call.takes_addresses for _, call in calls),
        )
        views = [
            step.flat.roots[b].view(b.name, b.shape, [1], dtype=b.dtype) for b in kernel.buffers
        ]
        call = KernelCall(0, tuple(views), kernel.sizes, kernel.arguments, False)
        return (lambda *arguments: interceptor(step, launch, arguments)), call

    def _replayed(self, run: Runner) -> Runner:
        if not self.options.replays:
            return run

        def give_up(reason: str) -> None:
            if (note := f"not replayed: {reason}") not in self.notes:
                self.notes.append(note)

        program = self.program
        for step in program.steps:
            if isinstance(step, Call) and (reason := _blocks_replay(step)):
                give_up(reason)
                return run
        given = program.inputs[: len(program.inputs) - len(self.use.constants)]
        written = {root for step in program.steps for root in step.writes}

        def positions(roots: Any) -> frozenset[int]:
            return frozenset(i for i, x in enumerate(given) if isinstance(x, Buffer) and x in roots)

        facts = ReplayFacts(
            self.use.stable,
            positions({x for x in given if isinstance(x, Buffer) and x.sizes}),
            positions(written),
            positions(program.returned),
            self.use.saved_outputs,
            self.use.is_backward,
            give_up,
        )
        return self._target.replayer(run, facts) or run

    def _reporting_faults(self, run: Runner) -> Runner:
        """On an asynchronous device, raise what is known by the end of a call."""
        if self._fault_record is None or not self._capabilities.asynchronous:
            return run
        record = self._fault_record()
        report = record.settle if self.options.checked else record.poll

        def reporting(inputs: list[Any]) -> Sequence[Any]:
            record.poll()
            outputs = run(inputs)
            report()
            return outputs

        return reporting


def schedule_launcher(
    kernel: Kernel, schedule: Schedule, launchers: Sequence[Launcher], target: Any, addresses: bool
) -> Launcher:
    """A launcher for a whole schedule, which takes tensors and allocates its own scratch."""

    def launch(*given: Any) -> None:
        keys = [*kernel.buffers, *(size.name for size in kernel.sizes)]
        keys += [(argument.name, argument.dtype) for argument in kernel.arguments]
        values: dict[Any, Any] = dict(zip(keys, given, strict=True))
        for part, launcher in zip((item.kernel for item in schedule), launchers, strict=True):
            for scratch in (buffer for buffer in part.buffers if buffer not in values):
                length = scratch.span.evaluate(values)
                values[scratch] = target.allocator()((length,), (1,), scratch.dtype.torch)
            launcher(
                *(values[b].data_ptr() if addresses else values[b] for b in part.buffers),
                *(values[size.name] for size in part.sizes),
                *(values[argument.name, argument.dtype] for argument in part.arguments),
            )

    return launch


def _strongest(assumptions: list[Index]) -> tuple[Index, ...]:
    """The assumptions that no other one implies."""
    kept: list[Index] = []
    for index in sorted(set(assumptions), key=lambda index: (index.hint, str(index))):
        if not any((index - other).interval[0] >= 0 for other in kept):
            kept.append(index)
    return tuple(kept)


def _blocks_replay(call: Call) -> str | None:
    """Why a recording of the program's launches would not be the program."""
    where = call.origin or call.op
    if call.kind is CallKind.CONTROL:
        return f"control flow is decided on the host ({where})"
    if call.sizes:
        return f"a size depends on the data ({where})"
    buffers = [x for x in leaves((call.operands, call.results)) if isinstance(x, Buffer)]
    if any(buffer.device is not None for buffer in buffers):
        return f"a tensor is on the host ({where})"
    if call.kind is CallKind.HOST and buffers and any(x is not None for x in call.results):
        return f"a number is read from a tensor ({where})"
    return None


def _refuse_fallbacks(program: Program, options: Options) -> None:
    fallbacks = [s for s in program.steps if isinstance(s, Call) and s.kind is CallKind.FALLBACK]
    if options.strict and fallbacks:
        lines = dict.fromkeys(f"\n  {c.op}: {c.reason}\n    in {c.origin}" for c in fallbacks)
        raise FallbackError(f"`strict` is set, and these would run in eager:{''.join(lines)}")

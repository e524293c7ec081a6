"""Building a program's kernels, and binding what was built to the program's buffers."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from polyfuse.core.autotune import tuner
from polyfuse.core.build import builds, forks
from polyfuse.core.build.emitting import emit
from polyfuse.core.bundles.bundle import Bundle, environment_facts, settings_of
from polyfuse.core.bundles.cases import Case
from polyfuse.core.errors import BuildError, PolyfuseWarning
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.index import Index, Size
from polyfuse.core.ir.kernel import Kernel, described
from polyfuse.core.ir.program import Call, Program
from polyfuse.core.options import Options
from polyfuse.core.passes.flatten import FlatKernel, fingerprint, flatten
from polyfuse.core.passes.narrow_integers import NARROW_LIMIT
from polyfuse.core.plugins.registry import Selected
from polyfuse.core.reference import target as reference
from polyfuse.core.runtime.executable import KernelCall
from polyfuse.core.runtime.host_code import input_sizes
from polyfuse.core.runtime.linking import replacements
from polyfuse.core.target.interface import Launch, Launcher, Schedule, Source, Target
from polyfuse.core.target.plain_loops import schedules_of


@dataclass(eq=False)
class BuiltKernel:
    """A flat kernel and its launches. Equal kernels of one program share one of these.

    A failed build is retried in a plainer form. If that fails too, `failure` says why, and the
    reference interpreter runs the kernel.
    """

    flat: FlatKernel
    takes_addresses: bool
    schedule: Schedule = ()
    sources: list[Source] = field(default_factory=list)
    launchers: list[Launcher] = field(default_factory=list)
    failure: str | None = None

    @property
    def kernel(self) -> Kernel:
        """The kernel as the target is given it."""
        return self.flat.kernel

    @property
    def was_retried(self) -> bool:
        return any(source.facts.get("plain") for source in self.sources)


@dataclass(frozen=True)
class KernelStep:
    """One kernel step of the optimised program, and what was built for it.

    `fresh` are the temporaries that no earlier step has written to.
    """

    flat: FlatKernel
    built: BuiltKernel
    fresh: frozenset[Buffer] = frozenset()

    def __str__(self) -> str:
        return described(self.kernel)

    @property
    def kernel(self) -> Kernel:
        """The kernel with its real types, even where the target is given 8-bit floats as bytes."""
        return self.flat.typed

    @property
    def sources(self) -> list[Source]:
        return self.built.sources

    @property
    def assumptions(self) -> list[Index]:
        """The flat kernel's. Scratch may outgrow all of its buffers, yet must stay narrow too."""
        return [*self.flat.assumptions, *_scratch_fits(self.built.kernel, self.built.schedule)]

    def bundle(
        self, case: Case, message: str, selected: Selected, options: Options, data: bool = True
    ) -> Bundle:
        """A bundle of one launch of this step."""
        try:
            inputs = case.stored(data)
        except RuntimeError:  # A GPU gives nothing back after an illegal access.
            inputs = case.stored(data=False)
        facts, settings = environment_facts(selected, options), settings_of(self.built.schedule)
        return Bundle(self.kernel, inputs, message, facts, (), settings, self.sources)

    def views(self, kernel: Kernel) -> tuple[Buffer, ...]:
        """The parameters of either form of the kernel, as views of the program's buffers."""
        roots = self.flat.roots
        return tuple([roots[b].view(b.name, b.shape, [1], dtype=b.dtype) for b in kernel.buffers])

    def launches(self) -> Iterator[tuple[Launcher, KernelCall]]:
        """The step's launches, on this step's own buffers and with scratch of their own."""
        built = self.built
        views = dict(zip(built.kernel.buffers, self.views(self.flat.kernel), strict=True))
        for launch, launcher in zip(built.schedule, built.launchers, strict=True):
            kernel = launch.kernel
            for scratch in (buffer for buffer in kernel.buffers if buffer not in views):
                views[scratch] = replace(scratch, role=Role.TEMPORARY)
            buffers = tuple([views[buffer] for buffer in kernel.buffers])
            call = KernelCall(0, buffers, kernel.sizes, kernel.arguments, built.takes_addresses)
            yield launcher, call


@dataclass(frozen=True)
class Build:
    """A program's kernel steps in order, and the target's replacements for its library calls."""

    kernels: list[KernelStep]
    replacements: Mapping[Call, Launcher]
    notes: list[str]


@forks.held_off()
def build_program(
    program: Program, selected: Selected, options: Options, specialise: bool
) -> Build:
    """Build a program that has no checks left. For `specialise`, see `flatten`."""
    target = selected.target
    steps = list(_flattened(program, target, specialise))
    kernels = [k for k in dict.fromkeys(step.built for step in steps) if k.kernel.nests]

    def load(schedules: Mapping[BuiltKernel, Schedule], **facts: bool) -> None:
        for kernel, schedule in schedules.items():
            kernel.schedule = schedule
            try:
                emitted = emit(target, schedule)
            except BuildError as error:  # The plugin's own fault, which a fallback would hide.
                raise BuildError(_with_bundle(error, kernel, selected, options)) from error
            kernel.sources = [replace(x, facts={**x.facts, **facts}) for x in emitted]
        sources = [source for kernel in schedules for source in kernel.sources]
        results = iter(builds.build_all(selected, sources, options))
        for kernel in schedules:
            own = [next(results) for _ in kernel.sources]
            kernel.launchers = [result for result in own if not isinstance(result, BuildError)]
            kernel.failure = next((str(r) for r in own if isinstance(r, BuildError)), None)

    load(_choose(kernels, input_sizes(program.inputs) if specialise else (), selected, options))
    # A vendor's compiler that fails on one form of a kernel often takes a plainer one.
    failed = {kernel: kernel.failure for kernel in kernels if kernel.failure is not None}
    load({kernel: schedules_of(target, kernel.kernel)[-1] for kernel in failed}, plain=True)
    notes = [_after_retry(kernel, cause, selected, options) for kernel, cause in failed.items()]
    return Build(steps, replacements(program.steps, target), notes)


def _choose(
    kernels: list[BuiltKernel], checked: Iterable[Size], selected: Selected, options: Options
) -> dict[BuiltKernel, Schedule]:
    """A kernel gets 64-bit indices if no check of these sizes can keep its scratch within 32."""
    known = set(checked)
    chosen: dict[BuiltKernel, Schedule] = {}
    while kernels:
        schedules = tuner.choose([kernel.flat for kernel in kernels], selected, options)
        chosen |= dict(zip(kernels, schedules, strict=True))
        needs = {kernel: _scratch_fits(kernel.kernel, chosen[kernel]) for kernel in kernels}
        kernels = [k for k in kernels if any(x.hint < 0 or x.symbols - known for x in needs[k])]
        for kernel in kernels:
            kernel.flat = kernel.flat.changed(narrow=False)
    return chosen


def _scratch_fits(kernel: Kernel, schedule: Schedule) -> list[Index]:
    """What must be at least 0 for a narrow kernel's scratch to be narrow too."""
    scratch = (x for launch in schedule for x in launch.kernel.buffers if x not in kernel.buffers)
    room = (NARROW_LIMIT - buffer.span for buffer in scratch if kernel.narrow)
    return [index for index in room if index.interval[0] < 0]


def _flattened(program: Program, target: Target, specialise: bool) -> Iterator[KernelStep]:
    capabilities, known = target.capabilities(), input_sizes(program.inputs).keys()
    unique: dict[Hashable, BuiltKernel] = {}
    written: set[Buffer] = set()
    for step in program.steps:
        fresh = frozenset(x for x in step.writes if x.role is Role.TEMPORARY and x not in written)
        written |= fresh
        if isinstance(step, Call):
            continue
        flat = flatten(step, capabilities, specialise)
        if not all(index.symbols <= known for index in flat.assumptions):
            general = flatten(step, capabilities, specialise=False)
            flat = general.changed(alignment=flat.kernel.alignment)
        built = BuiltKernel(flat, capabilities.takes_addresses)
        yield KernelStep(flat, unique.setdefault(fingerprint(flat.typed), built), fresh)


def _after_retry(kernel: BuiltKernel, cause: str, selected: Selected, options: Options) -> str:
    """Have the reference run a kernel that failed again, and give a note on what happened."""
    name = kernel.kernel.name
    if kernel.failure is None:
        note = f"{name} was built in its plainest form"
        warnings.warn(f"{note}, which is slower:\n{cause}", PolyfuseWarning, stacklevel=2)
        return note
    message = _with_bundle(kernel.failure, kernel, selected, options)
    if options.strict:
        raise BuildError(message)
    kernel.schedule, kernel.takes_addresses = [Launch(kernel.kernel)], False
    kernel.launchers = [reference.launcher(kernel.kernel)]
    note = f"{name} failed to build, and is interpreted"
    warnings.warn(f"{note}, which is slow:\n{message}", PolyfuseWarning, stacklevel=2)
    return note


def _with_bundle(problem: object, built: BuiltKernel, selected: Selected, options: Options) -> str:
    """Save a bundle of the failed build, with no data, and add a line about it."""
    facts, settings = environment_facts(selected, options), settings_of(built.schedule)
    kept = Bundle(built.flat.typed, (), str(problem), facts, (), settings, built.sources)
    return f"{problem}\n{kept.keep(options)}"


def schedule_launcher(
    kernel: Kernel,
    schedule: Schedule,
    launchers: Sequence[Launcher],
    target: Target,
    addresses: bool,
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


def typed_launcher(typed: Kernel, expanded: Kernel, launch: Launcher) -> Launcher:
    """A launcher for `typed`, from the launcher of its form with 8-bit floats as bytes."""
    if expanded is typed:
        return launch

    def launch_typed(*given: Any) -> None:
        tensors = {buffer.name: x for buffer, x in zip(typed.buffers, given, strict=False)}
        keys = [*typed.sizes, *((x.name, x.dtype) for x in typed.arguments)]
        numbers = dict(zip(keys, given[len(typed.buffers) :], strict=True))
        launch(
            *(tensors[buffer.name].view(buffer.dtype.torch) for buffer in expanded.buffers),
            *(numbers[size] for size in expanded.sizes),
            *(numbers[x.name, x.dtype] for x in expanded.arguments),
        )

    return launch_typed

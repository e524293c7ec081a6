"""Running a bundle again, with no model."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from polyfuse.core.build import builds
from polyfuse.core.build.emitting import emit
from polyfuse.core.bundles.bundle import BadBundle, Bundle, environment_facts, settings_of
from polyfuse.core.bundles.cases import Case, Tensors
from polyfuse.core.bundles.crash_recorder import CrashRecorder
from polyfuse.core.bundles.guard_bands import Guarded
from polyfuse.core.diagnose.explain import timing
from polyfuse.core.diagnose.replay.shrinking import shrink
from polyfuse.core.diagnose.verify import comparison, probes
from polyfuse.core.diagnose.verify.trial import Trial
from polyfuse.core.driver.compiler import compile_program
from polyfuse.core.driver.kernels import schedule_launcher, typed_launcher
from polyfuse.core.errors import BuildError, InvalidIR, TargetError
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.printer import to_text
from polyfuse.core.ir.program import Program
from polyfuse.core.options import Options
from polyfuse.core.passes.expand_float8 import expand_float8
from polyfuse.core.passes.flatten import flatten
from polyfuse.core.plugins import registry
from polyfuse.core.plugins.registry import Selected
from polyfuse.core.reference.accesses import WildAccess
from polyfuse.core.runtime import faults
from polyfuse.core.runtime.executable import Use
from polyfuse.core.runtime.operators import retyped
from polyfuse.core.target.interface import Capabilities, Launcher, Schedule, Source
from polyfuse.core.target.plain_loops import schedules_of


@dataclass(frozen=True)
class Outcome:
    """`failure` is None if all was right. `kind` tells one way of failing from another."""

    failure: str | None
    kind: str = "result"
    measures: str = ""


def choose_target(bundle: Bundle, name: str | None) -> Selected:
    """The bundle's target or the one named, on its own device if that is here."""
    name = name or bundle.facts["target"]
    target_class = registry.plugin(name).target_class
    wanted = bundle.facts["device"]
    if name != bundle.facts["target"] and target_class is not None:
        wanted = target_class.device_type
    try:
        device = registry.place(wanted, name)[0]
    except TargetError:
        device = registry.HOST
    return registry.select(name, device)


def run_program(
    bundle: Bundle, selected: Selected, recorder: CrashRecorder | None = None
) -> Outcome:
    program, target = bundle.code, selected.target
    assert isinstance(program, Program)
    if any(pair and pair[0].is_meta for pair in bundle.expected):
        raise BadBundle("a program's bundle cannot be replayed without its data")
    if bundle.expected and len(bundle.inputs) != len(program.inputs):
        raise BadBundle(f"the program takes {len(program.inputs)} inputs, not {len(bundle.inputs)}")
    inputs = [_on_device(x, target.device) for x in bundle.inputs]
    frozen = frozenset(bundle.facts["frozen"]).intersection(range(len(program.inputs)))
    checked = bool(bundle.facts["options"].get("checked"))
    options = Options.resolve({"checked": checked, "freezing": bool(frozen)})
    try:
        run: Any = compile_program(program, selected, options, Use(stable=frozen)).run
        if not bundle.expected:  # It failed to compile, so it was never called.
            return Outcome(None)
        run = recorder.noting(run, target, "the program") if recorder else run
        with comparison.fixed_seed(target.device):
            found = comparison.results(program, run, inputs)
            faults.synchronize()
    except (WildAccess, IndexError, RuntimeError) as error:
        if not (isinstance(error, (InvalidIR, WildAccess)) or faults.is_failed_check(error)):
            raise
        return Outcome(str(error).removesuffix(faults.ADVICE))
    pairs = [
        (n, x.cpu(), y) for n, (x, y) in enumerate(zip(found, bundle.expected, strict=False)) if y
    ]
    messages = (comparison.mismatch(number, got, *pair) for number, got, pair in pairs)
    if message := next(filter(None, messages), None):
        return Outcome(message)
    errors = [comparison.error_of(got, pair[0]).max().item() for _, got, pair in pairs]
    seconds = timing.best_seconds(lambda: run(list(inputs)), target)
    return Outcome(None, measures=_measures(max(errors, default=0.0), seconds))


class KernelReplay:
    """Replays a kernel: emitted afresh, so that a repaired target passes, or built from `files`.

    Given a `recorder`, the process may die in a launch, and the note there is the kernel's text.
    `crashed` are such notes of earlier processes: those kernels are not launched again.
    """

    def __init__(
        self,
        bundle: Bundle,
        selected: Selected,
        files: Sequence[bytes] = (),
        recorder: CrashRecorder | None = None,
        crashed: Collection[str] = (),
    ) -> None:
        assert isinstance(bundle.code, Kernel)
        self._bundle, self._selected, self._files = bundle, selected, files
        self._recorder, self._crashed = recorder, crashed
        self._target, self._options = selected.target, Options.resolve()
        self._is_own_target = selected.name == bundle.facts["target"]
        self._as_stored = _case(bundle.code, bundle.inputs, self._target.device)
        self.case = self._for_target(self._as_stored)

    def _for_target(self, case: Case) -> Case:
        return case if self._is_own_target else _fitted(case, self._target.capabilities())

    def run(self, case: Case, timed: bool = False) -> Outcome:
        if to_text(case.kernel) in self._crashed:
            return Outcome("it ends the process, or hangs", "death")
        try:
            launch = self._launcher(case.kernel)
        except BuildError as error:
            return Outcome(str(error), "build")
        try:
            trial = Trial(case, self._target)
        except WildAccess as error:
            return Outcome(str(error), "IR")
        mismatch = trial.judge(self._noting(case, launch), may_die=self._recorder is not None)
        if mismatch is not None and mismatch.kind != "result":
            return Outcome(mismatch.message, mismatch.kind)
        measures = _measures(trial.largest_error(), self._seconds(case, launch)) if timed else ""
        if mismatch is not None:
            place = f"\n  in {mismatch.origin}" if mismatch.origin else ""
            return Outcome(mismatch.message + place, measures=measures)
        if case.met_bad_index(trial.outputs):
            return Outcome("the kernel is right, but an index in its data is out of range", "index")
        return Outcome(None, measures=measures)

    def shown(self, name: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """A buffer or a named value, as the device computes it and as the reference does."""
        case = self._as_stored  # Fitting it to another target renames its values.
        for buffer in case.kernel.buffers:
            if buffer.name == name:
                if buffer not in case.outputs:
                    return [(case.initial(buffer), case.initial(buffer))]
                return [(self._launched(case)[buffer], case.interpreted()[buffer])]
        found = [
            (probes.values(*pair, self._launched), probes.values(*pair, Case.interpreted))
            for pair in probes.named(case, name)
        ]
        if not found:
            raise BadBundle(f"no value or buffer in the kernel's IR is named {name!r}")
        return found

    def shrunk(self, outcome: Outcome) -> Bundle:
        def fails(case: Case) -> bool:
            found = self.run(case)
            return found.failure is not None and found.kind == outcome.kind

        case = shrink(self.case, fails)
        expanded = expand_float8(case.kernel, self._target.capabilities())
        schedule, sources = self._schedule(expanded), []
        with contextlib.suppress(BuildError):
            sources = self._sources(schedule)
        return Bundle(
            case.kernel,
            case.stored(),
            str(self.run(case).failure),
            environment_facts(self._selected, self._options),
            settings=settings_of(schedule),
            sources=sources,
        )

    def _noting(self, case: Case, launch: Launcher) -> Launcher:
        if self._recorder is None:
            return launch
        return self._recorder.noting(launch, self._target, to_text(case.kernel))

    def _seconds(self, case: Case, launch: Launcher) -> float:
        """Time the kernel between guard bands, since a wrong one may reach outside its buffers."""
        seconds: list[float] = []

        def timed(*given: Any) -> None:
            seconds.append(timing.best_seconds(lambda: launch(*given), self._target))

        Guarded(case, self._target).launch(self._noting(case, timed))
        return seconds[0]

    def _launched(self, case: Case) -> Tensors:
        fitted = self._for_target(case)
        launch = self._noting(fitted, self._launcher(fitted.kernel))
        named = {b.name: x for b, x in Guarded(fitted, self._target).launch(launch).items()}
        return {buffer: named[buffer.name] for buffer in case.outputs}

    def _schedule(self, kernel: Kernel) -> Schedule:
        offered = schedules_of(self._target, kernel)
        return next((s for s in offered if settings_of(s) == self._bundle.settings), offered[0])

    def _sources(self, schedule: Schedule) -> list[Source]:
        sources = emit(self._target, schedule)
        if not self._files:
            return sources
        if len(self._files) != len(sources):
            raise BadBundle(f"give one source for each of the kernel's {len(sources)} launches")
        # Equal kernels share the source of the first, so a fresh one may have another name.
        kept = self._bundle.sources if self._is_own_target else ()
        named = kept if len(kept) == len(sources) else sources
        return [
            replace(old, binary=file) if new.binary else replace(old, text=_decoded(file))
            for old, new, file in zip(named, sources, self._files, strict=True)
        ]

    def _launcher(self, typed: Kernel) -> Launcher:
        capabilities = self._target.capabilities()
        kernel = expand_float8(typed, capabilities)
        schedule, launchers = self._schedule(kernel), []
        for result in builds.build_all(self._selected, self._sources(schedule), self._options):
            if isinstance(result, BuildError):
                raise result
            launchers.append(result)
        addresses = capabilities.takes_addresses
        launch = schedule_launcher(kernel, schedule, launchers, self._target, addresses)
        return typed_launcher(typed, kernel, launch)


def _measures(error: float, seconds: float) -> str:
    return f"largest error: {error:.3g}; time: {seconds * 1e6:.1f} us"


def _decoded(file: bytes) -> str:
    return file.decode("utf-8-sig").replace("\r\n", "\n")


def _case(kernel: Kernel, inputs: Sequence[Any], device: torch.device) -> Case:
    count = len(kernel.buffers)
    if not inputs:
        numbers = [*(size.hint for size in kernel.sizes), *(1 for _ in kernel.arguments)]
        inputs = [*[None] * count, *numbers]
    wanted = count + len(kernel.sizes) + len(kernel.arguments)
    if len(inputs) != wanted:
        raise BadBundle(f"the kernel takes {wanted} inputs, and the bundle has {len(inputs)}")
    sizes = dict(zip([size.name for size in kernel.sizes], inputs[count:], strict=False))
    if not all(isinstance(x, (int, float)) for x in inputs[count:]):
        raise BadBundle(f"the bundle's inputs after the first {count} must be numbers")
    needed = sum(b.span.evaluate(sizes) * b.dtype.itemsize for b in kernel.buffers)
    if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise BadBundle(f"the kernel's buffers take {needed >> 30} GiB, more than this machine has")
    tensors = []
    for buffer, tensor in zip(kernel.buffers, inputs, strict=False):
        length, dtype = buffer.span.evaluate(sizes), buffer.dtype.torch
        if tensor is None:
            tensor = torch.empty(length, dtype=dtype, device="meta")
        if (getattr(tensor, "dtype", None), getattr(tensor, "shape", None)) != (dtype, (length,)):
            raise BadBundle(f"the bundle's input for {buffer} has another type or length")
        tensors.append(_on_device(tensor, device).contiguous())
    return Case.of(kernel, [*tensors, *inputs[count:]], device)


def _fitted(case: Case, capabilities: Capabilities) -> Case:
    """The case for another target: the operations that this target lacks are expanded."""
    lacking = {buffer.dtype for buffer in case.kernel.buffers} - capabilities.dtypes
    if lacking:
        raise BadBundle(f"this target has no {', '.join(sorted(map(str, lacking)))}")
    flat = flatten(case.kernel, capabilities, specialise=False)
    if len(flat.kernel.nests) > capabilities.max_nests:
        raise BadBundle(f"this target takes no kernel of {len(flat.kernel.nests)} nests")
    roots = {buffer: flat.roots[buffer] for buffer in flat.typed.buffers}
    tensors = {new: case.tensors[old] for new, old in roots.items() if old in case.tensors}
    return replace(case, kernel=flat.typed, tensors=tensors)


def _on_device(item: Any, device: torch.device) -> Any:
    """The input, with its layout kept. Data that was left out is made up."""
    if not isinstance(item, torch.Tensor) or item.device == device:
        return item
    if item.is_meta:
        length = item.storage_offset() + item.numel()
        made_up = torch.randn(length, generator=torch.Generator().manual_seed(0))
        if not item.is_floating_point():
            made_up = (made_up > 0) & (item.dtype is torch.bool)
        return made_up.to(device, item.dtype)[item.storage_offset() :].view(item.shape)
    whole = retyped(item, item.dtype).to(device)
    return whole.as_strided(item.shape, item.stride(), item.storage_offset())

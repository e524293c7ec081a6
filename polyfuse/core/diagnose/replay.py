"""Running a bundle again, with no model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from polyfuse.core.diagnose import probes, stages, timing
from polyfuse.core.diagnose.shrinking import shrink
from polyfuse.core.diagnose.trial import Trial
from polyfuse.core.errors import BuildError, TargetError
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.program import Program
from polyfuse.core.options import Options
from polyfuse.core.passes.flatten import flatten
from polyfuse.core.reference.memory import WildAccess
from polyfuse.core.runtime import builds, registry
from polyfuse.core.runtime.bundle import BadBundle, Bundle, circumstances, settings_of
from polyfuse.core.runtime.cases import Case, Tensors
from polyfuse.core.runtime.compiler import compile_program
from polyfuse.core.runtime.kernels import schedule_launcher
from polyfuse.core.runtime.registry import Selected
from polyfuse.core.target.interface import Capabilities, Launcher, Schedule, Source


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
        device = registry.place(torch.device(wanted), name)[0]
    except TargetError:
        device = registry.HOST
    return registry.select(name, torch.empty(0, device=device).device)


def run_program(bundle: Bundle, selected: Selected) -> Outcome:
    program = bundle.code
    assert isinstance(program, Program)
    if any(pair and pair[0].is_meta for pair in bundle.expected):
        raise BadBundle("a program's bundle cannot be replayed without its data")
    if len(bundle.inputs) != len(program.inputs):
        raise BadBundle(f"the program takes {len(program.inputs)} inputs, not {len(bundle.inputs)}")
    inputs = [_on_device(x, selected.target.device) for x in bundle.inputs]
    options = Options.resolve({"checked": bool(bundle.facts["options"].get("checked"))})
    try:
        found = stages.results(program, compile_program(program, selected, options).run, inputs)
    except (WildAccess, IndexError) as error:
        return Outcome(str(error))
    for number, (got, pair) in enumerate(zip(found, bundle.expected, strict=False)):
        if pair and (message := stages.departure(number, got.cpu(), *pair)):
            return Outcome(message)
    return Outcome(None)


class KernelReplay:
    """The kernel is emitted afresh, so that a mended target passes, unless `texts` stand in."""

    def __init__(self, bundle: Bundle, selected: Selected, texts: Sequence[str] = ()) -> None:
        assert isinstance(bundle.code, Kernel)
        self._bundle, self._selected, self._texts = bundle, selected, texts
        self._target, self._options = selected.target, Options.resolve()
        self.case = _case(bundle.code, bundle.inputs, self._target.device)
        if selected.name != bundle.facts["target"]:
            self.case = _fitted(self.case, self._target.capabilities())

    def run(self, case: Case, timed: bool = False) -> Outcome:
        try:
            launch = self._launcher(case.kernel)
        except BuildError as error:
            return Outcome(str(error), "build")
        try:
            trial = Trial(case, self._target)
        except WildAccess as error:
            return Outcome(str(error), "IR")
        try:
            departure = trial.judge(launch)
        except (TargetError, WildAccess) as error:
            return Outcome(f"its launch failed: {error}", "launch")
        measures = f"largest error of a float: {trial.largest_error():.3g}"
        if departure is not None:
            # It is not timed: outside the fences, a stray write could do harm.
            place = f"\n  in {departure.origin}" if departure.origin else ""
            return Outcome(departure.message + place, measures=measures)
        if case.met_bad_index(trial.outputs):
            return Outcome("the kernel is right, but an index in its data is out of range", "index")
        if timed:
            measures += f"; time: {timing.seconds(case, launch, self._target) * 1e6:.1f} us"
        return Outcome(None, measures=measures)

    def shown(self, name: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """A buffer or a named value, as the device computes it and as the reference does."""
        case = self.case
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
        schedule = self._schedule(case.kernel)
        return Bundle(
            case.kernel,
            case.stored(),
            str(self.run(case).failure),
            circumstances(self._selected, self._options),
            settings=settings_of(schedule),
            sources=self._sources(schedule),
        )

    def _launched(self, case: Case) -> Tensors:
        return case.launched(self._launcher(case.kernel), self._target)[0]

    def _schedule(self, kernel: Kernel) -> Schedule:
        offered = self._target.schedules(kernel)
        return next((s for s in offered if settings_of(s) == self._bundle.settings), offered[0])

    def _sources(self, schedule: Schedule) -> list[Source]:
        sources = [self._target.emit(launch) for launch in schedule]
        if not self._texts:
            return sources
        if any(source.binary for source in sources):
            raise BadBundle(f"{self._selected.name} builds from a binary, not from a source's text")
        if len(self._texts) != len(sources):
            raise BadBundle(f"give one source for each of the kernel's {len(sources)} launches")
        return [replace(s, text=text) for s, text in zip(sources, self._texts, strict=True)]

    def _launcher(self, kernel: Kernel) -> Launcher:
        capabilities = self._target.capabilities()
        schedule, launchers = self._schedule(kernel), []
        for result in builds.build_all(self._selected, self._sources(schedule), self._options):
            if isinstance(result, BuildError):
                raise result
            launchers.append(result)
        addresses = capabilities.takes_addresses
        return schedule_launcher(kernel, schedule, launchers, self._target, addresses)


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
    """The case of another target, with the operations that this one lacks expanded."""
    lacking = {buffer.dtype for buffer in case.kernel.buffers} - capabilities.dtypes
    if lacking:
        raise BadBundle(f"this target has no {', '.join(sorted(map(str, lacking)))}")
    flat = flatten(case.kernel, capabilities, specialise=False)
    if len(flat.kernel.nests) > capabilities.max_nests:
        raise BadBundle(f"this target takes no kernel of {len(flat.kernel.nests)} nests")
    tensors = {new: case.tensors[old] for new, old in flat.roots.items() if old in case.tensors}
    return replace(case, kernel=flat.kernel, tensors=tensors)


def _on_device(item: Any, device: torch.device) -> Any:
    """The input, with its layout kept. Data that was left out is made up."""
    if not isinstance(item, torch.Tensor) or item.device == device:
        return item
    if item.is_meta:
        made_up = torch.randn(item.shape, generator=torch.Generator().manual_seed(0))
        if not item.is_floating_point():
            made_up = (made_up > 0) & (item.dtype is torch.bool)
        return made_up.to(device, item.dtype)
    whole = torch.empty(0, dtype=item.dtype).set_(item.untyped_storage()).to(device)
    return whole.as_strided(item.shape, item.stride(), item.storage_offset())

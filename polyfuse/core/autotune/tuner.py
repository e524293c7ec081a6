"""`max-autotune`: measure a target's schedules for each kernel, and remember the fastest.

Candidates run on made-up data in buffers of the tuner's own, so tuning has no visible effect.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polyfuse.core.build import builds
from polyfuse.core.build.cache import Cache, key_of
from polyfuse.core.build.emitting import emit
from polyfuse.core.build.workshop import CompilerDied
from polyfuse.core.bundles import crash_recorder
from polyfuse.core.bundles.bundle import Bundle, environment_facts, settings_of
from polyfuse.core.bundles.cases import computable
from polyfuse.core.errors import BuildError, PolyfuseWarning, TargetError
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.kernel import Kernel, Store, described
from polyfuse.core.ir.scalar import Indirect, Op
from polyfuse.core.options import Options
from polyfuse.core.passes.analysis.float8 import reused_float8s
from polyfuse.core.passes.flatten import FlatKernel
from polyfuse.core.plugins.registry import Selected
from polyfuse.core.target.interface import Launcher, Schedule, Source, Target
from polyfuse.core.target.plain_loops import schedules_of

_ROUNDS = 7
_WORTHWHILE = 0.98
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_TOLERANCE |= {torch.float8_e4m3fn: 0.125, torch.float8_e5m2: 0.25}  # one step
_COMPARED_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class _Race:
    position: int
    flat: FlatKernel
    schedules: Sequence[Schedule]
    sources: list[list[Source]]
    key: str


def choose(kernels: Sequence[FlatKernel], selected: Selected, options: Options) -> list[Schedule]:
    """A schedule for each flat kernel: the target's default, unless the options ask for tuning."""
    offered = [schedules_of(selected.target, flat.kernel) for flat in kernels]
    chosen = [schedules[0] for schedules in offered]
    if not options.tunes:
        return chosen
    cache, undecided = Cache(options.cache_dir), []
    for position, (flat, schedules) in enumerate(zip(kernels, offered, strict=True)):
        if len(schedules) > 1:
            race = _race(position, flat, schedules, selected)
            match cache.get(race.key):
                case {"winner": int(known)}:
                    chosen[position] = schedules[known]
                case _:
                    undecided.append(race)
    # Every build ends before the first measurement, so that none disturbs it.
    sources = [source for race in undecided for group in race.sources for source in group]
    results = iter(builds.build_all(selected, sources, options))
    for race in undecided:
        built = [[next(results) for _ in group] for group in race.sources]
        try:
            winner = _decide(race, built, selected, options)
        except torch.OutOfMemoryError:
            continue
        if winner is None:
            continue
        # A compiler that was killed or ran out of time may yet build a faster one.
        if not any(isinstance(result, CompilerDied) for group in built for result in group):
            cache.put(race.key, {"winner": winner})
        chosen[race.position] = race.schedules[winner]
    return chosen


def machine(selected: Selected) -> tuple[str, ...]:
    """A description of the machine, for the cache key of a measurement."""
    target = selected.target
    return selected.name, selected.status.detail, target.device.type, target.toolchain()


def fastest(target: Target, runs: Sequence[Callable[[], object]]) -> int:
    """The index of the fastest candidate. The first wins unless beaten by more than the noise."""
    rounds = [[target.seconds(run) for run in runs] for _ in range(_ROUNDS)]
    times = [min(own) for own in zip(*rounds, strict=True)]  # Other load only adds time.
    times[0] *= _WORTHWHILE
    return times.index(min(times))


def _race(
    position: int, flat: FlatKernel, schedules: Sequence[Schedule], selected: Selected
) -> _Race:
    target = selected.target
    sources = [emit(target, schedule) for schedule in schedules]
    texts = [[key_of(s.text, s.binary, s.facts) for s in group] for group in sources]
    key = key_of("tuning", machine(selected), texts, [size.hint for size in flat.kernel.sizes])
    return _Race(position, flat, schedules, sources, key)


def _decide(
    race: _Race,
    built: list[list[Launcher | BuildError]],
    selected: Selected,
    options: Options,
) -> int | None:
    """The number of the fastest schedule, or None if none could be run."""
    target, facts = selected.target, environment_facts(selected, options)
    kernel, bench = race.flat.typed, _Bench(race.flat, target)
    runs: dict[int, Callable[[], None]] = {}

    def announced(number: int) -> None:
        """If a candidate ends the process, it is named and leaves a bundle."""
        own, settings = crash_recorder.current(), settings_of(race.schedules[number])
        text = f"schedule {number} of {described(kernel)}, while it was being tuned"
        message, sources = f"the process died in {text}", race.sources[number]
        with own.holding(Bundle(kernel, (), message, facts, (), settings, sources)):
            own.noting(runs[number], target, text)()

    for number, (schedule, results) in enumerate(zip(race.schedules, built, strict=True)):
        launchers = [result for result in results if not isinstance(result, BuildError)]
        if len(launchers) == len(results):
            runs[number] = bench.bind(schedule, launchers)
    trusted = _majority(kernel, {n: partial(announced, n) for n in runs}, bench)
    if len(trusted) < 2:
        return trusted[0] if trusted else None
    return trusted[fastest(target, [runs[number] for number in trusted])]


def _majority(kernel: Kernel, runs: dict[int, Callable[[], None]], bench: _Bench) -> list[int]:
    """The largest group of candidates that agree; of equal groups, the earliest."""
    groups: list[tuple[list[Tensor], list[int]]] = []
    for number, run in runs.items():
        try:
            outcome = bench.outcome(run)
        except TargetError:
            continue
        alike = (members for model, members in groups if agree(kernel, outcome, model))
        agreeing = next(alike, None)
        if agreeing is None:
            groups.append(([tensor.clone() for tensor in outcome], [number]))
        else:
            agreeing.append(number)
    none: list[int] = []
    largest = max((members for _, members in groups), key=len, default=none)
    if rejected := [n for _, members in groups if members is not largest for n in members]:
        message = f"tuning {kernel.name}: rejected schedules {rejected}, whose results disagree"
        warnings.warn(f"{message} with those of {largest}", PolyfuseWarning, stacklevel=1)
    return largest


def agree(kernel: Kernel, first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    # What is rounded to a half after a sum may land on either side, and be stored in an f32.
    rounded = {
        s.dtype.torch for s in kernel.statements() if isinstance(s, Op) and not s.dtype.is_float8
    }
    rounded |= {dtype.torch for dtype in reused_float8s(kernel)}
    coarsest = max((_TOLERANCE.get(dtype, 0) for dtype in rounded), default=0)
    for whole, other in zip(first, second, strict=True):
        for a, b in zip(
            whole.split(_COMPARED_AT_ONCE), other.split(_COMPARED_AT_ONCE), strict=True
        ):
            if a.dtype not in _TOLERANCE:
                if not torch.equal(a.view(torch.uint8), b.view(torch.uint8)):
                    return False
                continue
            tolerance = max(_TOLERANCE[a.dtype], coarsest)
            a, b = computable(a), computable(b)
            # Sums in another order differ in proportion to their terms, not to their result.
            typical = float(b.nan_to_num(0, 0, 0).abs().mean(dtype=torch.float64)) if len(b) else 0
            if not torch.allclose(a, b, tolerance, tolerance * typical, equal_nan=True):
                return False
    return True


def draw_eighths(tensor: Tensor, low: int, high: int, generator: torch.Generator) -> None:
    """Fill with floats from `low / 8` to `high / 8`."""
    tensor.copy_(computable(tensor).random_(low, high + 1, generator=generator).div_(8))


class _Bench:
    """Made-up arguments for one kernel, at its typical sizes."""

    def __init__(self, flat: FlatKernel, target: Target) -> None:
        kernel, self._types = flat.kernel, {x.name: x.dtype for x in flat.typed.buffers}
        self._target, self._addresses = target, target.capabilities().takes_addresses
        self._sizes = {size.name: size.hint for size in kernel.sizes}
        self._generator = torch.Generator(target.device).manual_seed(0)
        extents = [s.extent.hint for s in kernel.statements() if isinstance(s, Indirect)]
        self._limit = max(min(extents, default=8), 1)
        self._tensors = {buffer: self._filled(buffer) for buffer in kernel.buffers}
        stores = [access for access in kernel.accesses if isinstance(access, Store)]
        written = {store.buffer for store in stores} & self._tensors.keys()
        self._before = {buffer: self._tensors[buffer].clone() for buffer in written}
        # Schedules may differ in which of several colliding stores wins.
        open_ended = {store.buffer for store in stores if store.mode in ("any", "last")}
        self._compared = [b for b in kernel.buffers if b in written and b not in open_ended]

    def _empty(self, buffer: Buffer) -> Tensor:
        length = buffer.span.evaluate(self._sizes)
        return self._target.allocator()((length,), (1,), buffer.dtype.torch)

    def _filled(self, buffer: Buffer) -> Tensor:
        """Floats are positive, and integers are good indices, so that the usual path is timed.

        The floats are eighths, so that their sums are the same in any order.
        """
        tensor = self._empty(buffer)
        if (dtype := self._types[buffer.name]).is_float:
            draw_eighths(tensor.view(dtype.torch), 2, 10, self._generator)
            return tensor
        limit = min(self._limit, int(buffer.dtype.highest)) + buffer.dtype.is_bool
        drawn = torch.randint(limit, tensor.shape, generator=self._generator, device=tensor.device)
        return tensor.copy_(drawn)

    def bind(self, schedule: Schedule, launchers: Sequence[Launcher]) -> Callable[[], None]:
        tensors = dict(self._tensors)
        calls: list[tuple[Launcher, list[Any]]] = []
        for launch, launcher in zip(schedule, launchers, strict=True):
            kernel = launch.kernel
            tensors |= {b: self._empty(b) for b in kernel.buffers if b not in tensors}
            buffers = [
                tensors[b].data_ptr() if self._addresses else tensors[b] for b in kernel.buffers
            ]
            numbers = [0.5 if argument.dtype.is_float else 1 for argument in kernel.arguments]
            calls.append((launcher, [*buffers, *(size.hint for size in kernel.sizes), *numbers]))

        def run(scratch: object = tensors) -> None:  # The default keeps the scratch alive.
            for launcher, arguments in calls:
                launcher(*arguments)

        return run

    def outcome(self, run: Callable[[], None]) -> list[Tensor]:
        for buffer, before in self._before.items():
            self._tensors[buffer].copy_(before)
        run()
        self._target.synchronize()
        return [self._tensors[x].view(self._types[x.name].torch) for x in self._compared]

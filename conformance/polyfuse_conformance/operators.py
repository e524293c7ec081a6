"""The second level: every entry of PyTorch's own operator database."""

from __future__ import annotations

import itertools
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from polyfuse.core.driver.compiler import CompiledProgram
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.program import Call, CallKind
from polyfuse_conformance import pointwise, refusals
from polyfuse_conformance.bench import Bench, Case, Untestable, Wrong, one_line
from polyfuse_conformance.eager import Trial, defined
from polyfuse_conformance.postponed import Attempt
from polyfuse_conformance.records import Outcome, Status
from polyfuse_conformance.torch_private import (
    CompilationError,
    operator_database,
    unseeded_operators,
)

SAMPLES = 3
_SAMPLES_BUILT_TOGETHER = 64
_CALL = "def program(first, args, kwargs): return operator(first, *args, **kwargs)"
_DTYPES: tuple[torch.dtype, ...]
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.bool)
_DTYPES += (torch.complex64,)
_BEST_FIRST = (Status.VIEW_ONLY, Status.GENERATED, Status.LIBRARY_CALL, Status.FALLBACK)
_QUICK = {"add/float16", "argmax/int64", "cumsum/float32", "floor_divide/int8", "gather/float32"}
_QUICK |= {
    "mm/float32",
    "softmax/gradient",
    "where/bool",
    "transpose/float32",
    "div.no_rounding_mode/complex64",
}


def cases() -> Iterator[Case]:
    entries = {
        ".".join(filter(None, (x.name, x.variant_test_name))): x for x in operator_database()
    }
    yield from pointwise.cases(entries)
    for stem, entry in entries.items():
        yield from refusals.cases(stem, entry)
        supported = entry.supported_dtypes("cpu")
        kinds = {str(d).removeprefix("torch."): (d, False) for d in _DTYPES if d in supported}
        if entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu"):
            kinds["gradient"] = torch.float32, True
        for kind, (dtype, grad) in kinds.items():
            name = f"{stem}/{kind}"
            test = _OperatorTest(name, entry, dtype, grad)
            yield Case(f"operators/{name}", test.run, name in _QUICK, attempts=test.attempts)


@dataclass(frozen=True)
class _Sample:
    """A sample that eager can run."""

    description: str
    trial: Trial
    inputs: tuple[Any, ...]

    def attempt(self) -> None:
        with unseeded_operators():
            self.trial.attempt(*self.inputs)

    def outcome(self) -> Outcome:
        try:
            self.trial.check(*self.inputs)
        except Wrong as wrong:
            if self.trial.programs:
                raise Wrong(f"{wrong}\n\n{self.description}") from None
            return Outcome(Status.FALLBACK, "no graph was captured")
        except Exception as error:
            untraced = isinstance(error, (CompilationError, RuntimeError))
            if untraced and not self.trial.traces(*self.inputs):
                return Outcome(Status.FALLBACK, f"torch cannot capture it: {one_line(error)}")
            error.add_note(self.description)
            raise
        return _classified(self.trial)


class _OperatorTest:
    """One entry in one type. Its first samples may be traced ahead, with other cases'."""

    def __init__(self, name: str, entry: Any, dtype: torch.dtype, grad: bool) -> None:
        self._name, self._entry, self._dtype, self._grad = name, entry, dtype, grad
        self._begun: tuple[Bench, list[_Sample], Iterator[_Sample]] | None = None
        self._excuse = "the entry has no samples"

    def attempts(self, bench: Bench) -> list[Attempt]:
        rest = self._samples(bench)
        first = list(itertools.islice(rest, SAMPLES))
        self._begun = bench, first, rest
        return [sample.attempt for sample in first]

    def run(self, bench: Bench) -> Outcome:
        begun, self._begun = self._begun, None
        _, ready, rest = begun if begun and begun[0] is bench else (None, [], self._samples(bench))
        outcomes: list[Outcome] = []
        left_out = []
        while ready := ready or self._prebuilt(bench, rest, len(outcomes)):
            try:
                with unseeded_operators():
                    outcomes.append(ready.pop(0).outcome())
            except Untestable as reason:
                self._excuse = str(reason)
                left_out.append(f"a sample is left out: {reason}")
            bench.report_progress()
        if not outcomes:
            raise Untestable(self._excuse)
        worst = max(outcomes, key=lambda x: (_BEST_FIRST.index(x.status), x.detail))
        return Outcome(worst.status, "\n".join([worst.detail, *left_out]).strip())

    def _prebuilt(self, bench: Bench, rest: Iterator[_Sample], done: int) -> list[_Sample]:
        count = _SAMPLES_BUILT_TOGETHER if bench.settings.all_samples else SAMPLES - done
        samples = list(itertools.islice(rest, count))
        bench.postponed.prebuild(sample.attempt for sample in samples)
        return samples

    def _samples(self, bench: Bench) -> Iterator[_Sample]:
        entry, dtype, seed = self._entry, self._dtype, zlib.crc32(self._name.encode())
        bench.require([DType.of(dtype.to_real())])
        if dtype not in entry.supported_dtypes(bench.device.type):
            raise Untestable(f"torch has no such operator on {bench.device.type}")
        torch.manual_seed(seed)
        given = entry.sample_inputs(str(bench.device), dtype, requires_grad=self._grad)
        samples = list(enumerate(given))
        random.Random(seed).shuffle(samples)
        for number, sample in samples:
            function = defined(_CALL, operator=entry.get_op())
            inputs = sample.input, tuple(sample.args), dict(sample.kwargs)
            trial = Trial(bench, function, self._grad, postponed=True, options={"strict": False})
            before = _generator_state(bench.device)
            try:
                with unseeded_operators():
                    seen = trial.observe(function, inputs)
            except Exception as error:
                self._excuse = f"eager raises {one_line(error)}"
                continue
            tensors = [x for x in (*seen["input"], *seen["output"]) if isinstance(x, torch.Tensor)]
            if tensors and all(x.device != bench.device for x in tensors):
                self._excuse = f"no sample has a tensor on {bench.device}"
                continue
            trial.values = before == _generator_state(bench.device) and "empty" not in entry.name
            yield _Sample(f"sample {number}: {sample.summary()}", trial, inputs)


def _generator_state(device: torch.device) -> bytes:
    """A sample for the CPU may ask for its result on an accelerator, and draw there."""
    other = torch.accelerator.current_accelerator(True) if device.type == "cpu" else device
    on_device = [] if other is None else [torch.get_device_module(other).get_rng_state()]
    return b"".join(state.numpy().tobytes() for state in (torch.get_rng_state(), *on_device))


def _with_subprograms(compiled: CompiledProgram) -> Iterator[CompiledProgram]:
    yield compiled
    for inner in compiled.subprograms.values():
        yield from _with_subprograms(inner)


def _classified(trial: Trial) -> Outcome:
    programs = [inner for outer in trial.programs for inner in _with_subprograms(outer)]
    steps = [step for compiled in programs for step in compiled.program.steps]
    calls = [step for step in steps if isinstance(step, Call)]
    if fallbacks := {f"{c.op}: {c.reason}" for c in calls if c.kind is CallKind.FALLBACK}:
        return Outcome(Status.FALLBACK, "; ".join(sorted(fallbacks)))
    note = "" if trial.values else "random or uninitialised, so its values are not compared"
    if library := {call.op for call in calls if call.kind is CallKind.LIBRARY}:
        return Outcome(Status.LIBRARY_CALL, "; ".join(filter(None, [*sorted(library), note])))
    generated = any(isinstance(step, Kernel) for step in steps)
    return Outcome(Status.GENERATED if generated else Status.VIEW_ONLY, note)

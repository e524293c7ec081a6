"""The second level: every entry of PyTorch's own operator database."""

from __future__ import annotations

import random
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.program import Call, CallKind
from polyfuse.core.runtime.compiler import CompiledProgram
from polyfuse_conformance.bench import Bench, Case, Untestable, Wrong, one_line
from polyfuse_conformance.eager import Trial
from polyfuse_conformance.records import Outcome, Status
from polyfuse_conformance.torch_private import (
    CompilationError,
    operator_database,
    unseeded_operators,
)

SAMPLES = 3
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.bool)
_BEST_FIRST = (Status.VIEW_ONLY, Status.GENERATED, Status.LIBRARY_CALL, Status.FALLBACK)
_QUICK = {"add/float16", "argmax/int64", "cumsum/float32", "floor_divide/int8", "gather/float32"}
_QUICK |= {"mm/float32", "softmax/gradient", "where/bool", "transpose/float32"}


def cases() -> Iterator[Case]:
    for entry in operator_database():
        stem = ".".join(filter(None, (entry.name, entry.variant_test_name)))
        supported = entry.supported_dtypes("cpu")
        kinds = {str(d).removeprefix("torch."): (d, False) for d in _DTYPES if d in supported}
        if entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu"):
            kinds["gradient"] = torch.float32, True
        for kind, (dtype, grad) in kinds.items():
            name = f"{stem}/{kind}"
            yield Case(f"operators/{name}", partial(_run, name, entry, dtype, grad), name in _QUICK)


def _run(name: str, entry: Any, dtype: torch.dtype, grad: bool, bench: Bench) -> Outcome:
    bench.require([DType.of(dtype)])
    if dtype not in entry.supported_dtypes(bench.device.type):
        raise Untestable(f"torch has no such operator on {bench.device.type}")
    seed = zlib.crc32(name.encode())
    torch.manual_seed(seed)
    samples = list(enumerate(entry.sample_inputs(str(bench.device), dtype, requires_grad=grad)))
    random.Random(seed).shuffle(samples)
    outcomes: list[Outcome] = []
    excuse = "the entry has no samples"
    for number, sample in samples:
        if len(outcomes) == SAMPLES and not bench.settings.all_samples:
            break
        try:
            with unseeded_operators():
                outcomes.append(_run_sample(entry, sample, grad, bench))
        except Untestable as reason:
            excuse = str(reason)
        except Wrong as wrong:
            raise Wrong(f"{wrong}\n\nsample {number}: {sample.summary()}") from None
    if not outcomes:
        raise Untestable(excuse)
    return max(outcomes, key=lambda outcome: (_BEST_FIRST.index(outcome.status), outcome.detail))


def _run_sample(entry: Any, sample: Any, grad: bool, bench: Bench) -> Outcome:
    operator = entry.get_op()

    def function(first: Any, args: Any, kwargs: Any) -> Any:
        return operator(first, *args, **kwargs)

    inputs = sample.input, tuple(sample.args), dict(sample.kwargs)
    trial = Trial(bench, function, grad, options={"strict": False})
    before = _generator_state(bench.device)
    try:
        trial.observe(function, inputs)
    except Exception as error:
        raise Untestable(f"eager raises {one_line(error)}") from None
    trial.values = before == _generator_state(bench.device) and "empty" not in entry.name
    try:
        trial.check(*inputs)
    except Wrong:
        if trial.programs:
            raise
        return Outcome(Status.FALLBACK, "no graph was captured")
    except (CompilationError, RuntimeError) as error:
        if trial.traces(*inputs):
            raise
        return Outcome(Status.FALLBACK, f"torch cannot capture it: {one_line(error)}")
    return _classified(trial)


def _generator_state(device: torch.device) -> bytes:
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state()]
    return b"".join(state.numpy().tobytes() for state in (torch.get_rng_state(), *on_device))


def _with_subprograms(compiled: CompiledProgram) -> Iterator[CompiledProgram]:
    yield compiled
    for inner in compiled.subprograms.values():
        yield from _with_subprograms(inner)


def _classified(trial: Trial) -> Outcome:
    programs = [inner for outer in trial.programs for inner in _with_subprograms(outer)]
    for failure in (kernel.built.failure for program in programs for kernel in program.kernels):
        if failure is not None:
            raise Wrong(f"a kernel failed to build: {failure}")
    steps = [step for compiled in programs for step in compiled.program.steps]
    calls = [step for step in steps if isinstance(step, Call)]
    if fallbacks := {f"{c.op}: {c.reason}" for c in calls if c.kind is CallKind.FALLBACK}:
        return Outcome(Status.FALLBACK, "; ".join(sorted(fallbacks)))
    note = "" if trial.values else "random or uninitialised, so its values are not compared"
    if library := {call.op for call in calls if call.kind is CallKind.LIBRARY}:
        return Outcome(Status.LIBRARY_CALL, "; ".join(filter(None, [*sorted(library), note])))
    generated = any(isinstance(step, Kernel) for step in steps)
    return Outcome(Status.GENERATED if generated else Status.VIEW_ONLY, note)

"""Calls that raise in eager must raise too: OpInfo's `error_inputs`, and its unsupported types."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from polyfuse.core.errors import FallbackError
from polyfuse.core.runtime.faults import synchronize
from polyfuse_conformance.bench import Bench, Case, Untestable, Wrong, one_line
from polyfuse_conformance.eager import Trial, defined
from polyfuse_conformance.torch_private import CompilationError, unseeded_operators

_CALL = "def program(first, args, kwargs): return operator(first, *args, **kwargs)"
_DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
_QUICK = {"masked_fill", "bernoulli"}


def cases(stem: str, entry: Any) -> Iterator[Case]:
    if entry.error_inputs_func or not set(_DTYPES) <= set(entry.supported_dtypes("cpu")):
        yield Case(f"operators/{stem}/errors", partial(_run, entry), stem in _QUICK)


def _samples(entry: Any, device: str) -> Iterator[Any]:
    if entry.error_inputs_func:
        yield from (error.sample_input for error in entry.error_inputs(device))
    for dtype in (dtype for dtype in _DTYPES if dtype not in entry.supported_dtypes(device)):
        try:
            yield from itertools.islice(entry.sample_inputs(device, dtype), 1)
        except Exception:  # The samples themselves cannot be made in this type.
            continue


def _run(entry: Any, bench: Bench) -> None:
    tried, problems = 0, []
    for number, sample in enumerate(_samples(entry, bench.device.type)):
        if entry.name.startswith("__r") and not isinstance(sample.input, torch.Tensor):
            continue  # Python refuses to bind the method.
        function = defined(_CALL, operator=entry.get_op())
        inputs = sample.input, tuple(sample.args), dict(sample.kwargs)
        trial = Trial(bench, function, options={"strict": False})
        with unseeded_operators():
            if (expected := _raised(trial, function, inputs)) is None:
                continue
            error = _raised(trial, trial.compiled, inputs)
        tried += 1
        # Where Dynamo refuses the call itself, no backend is asked.
        is_dynamos = isinstance(error, CompilationError) or "from user code" in str(error)
        is_dynamos &= not hasattr(error, "inner_exception")
        if isinstance(error, FallbackError) or not (
            is_dynamos or isinstance(error, type(expected))
        ):
            found = "is accepted" if error is None else f"raises {one_line(error)}"
            problems.append(f"sample {number} {found}, and eager raises {one_line(expected)}")
        bench.report_progress()
    if problems:
        raise Wrong("\n".join(problems))
    if not tried:
        raise Untestable("eager refuses none of the samples")


def _raised(trial: Trial, function: Any, inputs: Any) -> Exception | None:
    try:
        trial.observe(function, inputs)
        synchronize()
    except Exception as error:
        return error
    return None

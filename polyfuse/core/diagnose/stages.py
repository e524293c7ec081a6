"""Judging a whole program against eager PyTorch, and finding the stage that made it wrong.

Errors pile up over a graph, so this is far less strict than a kernel's trial.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from polyfuse.core.diagnose.trial import nudged
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.program import Call, Program
from polyfuse.core.passes import pipeline
from polyfuse.core.reference.memory import WildAccess
from polyfuse.core.runtime import registry
from polyfuse.core.runtime.compiler import CompiledProgram
from polyfuse.core.runtime.executable import Use

_NUDGES = 3
_NOISE_MARGIN = 8
_LEAST_TOLERANCE = 1e-3


def has_effects(program: Program) -> bool:
    """Whether it draws random numbers, or does anything else that must not be repeated."""
    calls = [step for step in program.steps if isinstance(step, Call)]
    inner = [x for call in calls for x in call.operands if isinstance(x, Program)]
    return any(map(_has_effect, calls)) or any(map(has_effects, inner))


def results(program: Program, run: Callable[[list[Any]], Any], inputs: Sequence[Any]) -> list[Any]:
    """The outputs of `run`, then the inputs that the lowered `program` writes to."""
    written = [inputs[position] for position in _written(program)]
    return [*run(list(inputs)), *written]


def error_of(got: Tensor, expected: Tensor) -> Tensor:
    """The size of each element's error; infinite where only one of the two is a NaN."""
    got, expected = got.detach().to(expected.device).double(), expected.detach().double()
    same = (got == expected) | (got.isnan() & expected.isnan())
    return torch.where(same, 0, (got - expected).abs().nan_to_num(torch.inf, torch.inf))


def departure(number: int, got: Tensor, expected: Tensor, allowed: float) -> str | None:
    """For floats `allowed` is the largest error; for the rest, how many may differ."""
    if got.shape != expected.shape or got.dtype != expected.dtype:
        layouts = [f"{x.dtype}{list(x.shape)}" for x in (got, expected)]
        return f"result {number} is {layouts[0]}, and should be {layouts[1]}"
    errors = error_of(got, expected)
    if _size(errors, expected) <= allowed:
        return None
    at = tuple(map(int, torch.unravel_index(errors.argmax(), errors.shape))) if errors.dim() else ()
    return (
        f"result {number} is {got[at].item():.9g} at {list(at)}, "
        f"and should be {expected[at].item():.9g}"
    )


class Comparison:
    """One call of a program. Make it before the call, which may change the inputs."""

    def __init__(self, compiled: CompiledProgram, inputs: Sequence[Any]) -> None:
        self._compiled, self._lowered = compiled, compiled.lowered
        self._changing = {*_written(compiled.lowered), *_written(compiled.program)}
        self.inputs = self._copies(inputs)
        self._expected = self._eager(self._copies(self.inputs))

    def judge(self, found: Sequence[Any]) -> str | None:
        """What is wrong with these results, if anything."""
        for number, expected in enumerate(self._expected):
            if self._is_compared(number):
                if departure(number, found[number], expected, self._least(expected)):
                    allowed = self._allowed(number)
                    if message := departure(number, found[number], expected, allowed):
                        return message
        return None

    def first_wrong_stage(self) -> tuple[str, str] | None:
        """The first stage whose program is wrong when interpreted, and what is wrong."""
        compiled = self._compiled
        interpreter = registry.select(registry.REFERENCE, compiled.selected.target.device)
        capabilities, earlier = compiled.selected.target.capabilities(), None
        options, use = replace(compiled.options, mode="default"), Use(compiled.use.constants)
        for name, program in pipeline.stages(self._lowered, capabilities, compiled.options):
            if earlier is not None and program.steps == earlier.steps:
                continue
            earlier = program
            run = CompiledProgram(self._lowered, program, interpreter, options, use).run
            try:
                message = self.judge(results(self._lowered, run, self._copies(self.inputs)))
            except (WildAccess, IndexError) as error:
                message = str(error)
            if message is not None:
                return name, message
        return None

    def expectations(self) -> list[tuple[Tensor, float] | None]:
        return [
            (expected, self._allowed(number)) if self._is_compared(number) else None
            for number, expected in enumerate(self._expected)
        ]

    def _is_compared(self, number: int) -> bool:
        expected = self._expected[number]
        if not isinstance(expected, Tensor) or expected.layout is not torch.strided:
            return False
        # Library calls save integers for their backward pass that they may never have set.
        is_saved = number in self._compiled.use.saved_outputs
        usable = expected.is_floating_point() or not (is_saved or expected.is_complex())
        return usable and expected.numel() > 0 and not expected.is_meta

    def _least(self, expected: Tensor) -> float:
        if not expected.is_floating_point():
            return 0.0
        sizes = expected.detach().double().abs()
        largest = torch.where(sizes < torch.finfo(expected.dtype).max / 4, sizes, 0).max().item()
        return max(_LEAST_TOLERANCE, 4 * self._coarsest) * largest

    def _allowed(self, number: int) -> float:
        expected = self._expected[number]
        noise = [
            _size(error_of(run[number], expected).nan_to_num(posinf=0), expected)
            for run in self._nudged
            if run[number].shape == expected.shape
        ]
        return self._least(expected) + _NOISE_MARGIN * max(noise, default=0.0)

    @cached_property
    def _coarsest(self) -> float:
        dtypes = {buffer.dtype for step in self._lowered.steps for buffer in step.buffers}
        return max((torch.finfo(d.torch).eps for d in dtypes if d.is_float), default=0.0)

    @cached_property
    def _nudged(self) -> list[list[Any]]:
        """Eager's results for inputs that differ by rounding: how much rounding can matter."""
        generator, runs = torch.Generator().manual_seed(0), []
        for _ in range(_NUDGES):
            inputs = self._copies(self.inputs, everything=True)
            for x in inputs:
                if _is_plain(x) and x.is_floating_point():
                    memory = _whole(x.untyped_storage(), x.dtype)
                    memory.copy_(nudged(memory, generator, self._coarsest))
            runs.append(self._eager(inputs))
        return runs

    def _eager(self, inputs: Sequence[Any]) -> list[Any]:
        graph = self._compiled.use.eager
        assert graph is not None
        with torch.no_grad():
            return results(self._lowered, lambda given: graph(*given), inputs)

    def _copies(self, inputs: Sequence[Any], everything: bool = False) -> list[Any]:
        """The inputs, with new memory for those that the program changes, and their aliases."""
        chosen = [x for n, x in enumerate(inputs) if everything or n in self._changing]
        storages = (x.untyped_storage() for x in chosen if _is_plain(x))
        copies = {storage.data_ptr(): storage.clone() for storage in storages}

        def copied(x: Any) -> Any:
            if not _is_plain(x) or (memory := copies.get(x.untyped_storage().data_ptr())) is None:
                return x
            return _whole(memory, x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())

        return [copied(x) for x in inputs]


def _has_effect(call: Call) -> bool:
    if "attention" in call.op:  # It counts as random even when its dropout, a float, is 0.
        return call.ordered and any(isinstance(x, float) and x > 0 for x in call.args)
    return call.ordered and "assert" not in call.op


def _written(program: Program) -> list[int]:
    roots = {root for step in program.steps for root in step.writes}
    return [n for n, x in enumerate(program.inputs) if isinstance(x, Buffer) and x.root in roots]


def _size(errors: Tensor, expected: Tensor) -> float:
    return float(errors.max() if expected.is_floating_point() else errors.count_nonzero())


def _is_plain(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided and x.numel() > 0


def _whole(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)

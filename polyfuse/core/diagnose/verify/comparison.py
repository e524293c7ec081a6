"""Judging a whole program against eager PyTorch, and finding the phase that made it wrong.

Errors pile up over a graph, so this is far less strict than a kernel's trial.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from polyfuse.core.bundles.cases import computable
from polyfuse.core.diagnose.verify.trial import perturbed
from polyfuse.core.diagnose.verify.widening import Widening
from polyfuse.core.driver.compiler import CompiledProgram, pass_context
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.kernel import Store
from polyfuse.core.ir.program import Call, Program, Step
from polyfuse.core.ir.scalar import Origin
from polyfuse.core.lowering import tensor as lowering
from polyfuse.core.lowering.random import with_seed
from polyfuse.core.passes import pipeline
from polyfuse.core.plugins import registry
from polyfuse.core.reference.accesses import WildAccess
from polyfuse.core.runtime import faults, operators
from polyfuse.core.runtime.executable import Use
from polyfuse.core.target.interface import Runner

_CHUNK = 1 << 20
_SAMPLES = 3
_NOISE_MARGIN = 8
_LEAST_TOLERANCE = 1e-3
_STATUS_CHECK = "aten._linalg_check_errors"


@dataclass(frozen=True)
class Wrong:
    """A wrong result. `origin` is that of the first value that differs, where that is known."""

    phase: str
    message: str
    origin: Origin | None = None


def unrepeatable_call(program: Program) -> Call | None:
    """A call that may do more than compute or draw random numbers: a collective, or the user's."""
    return next((call for call in _ordered(program) if not call.op.startswith("aten.")), None)


@contextlib.contextmanager
def fixed_seed(device: torch.device) -> Iterator[None]:
    """Use the same random numbers each time, and restore the generator's state afterwards."""
    generator = torch.default_generator
    if device.type != "cpu":
        generator = torch.get_device_module(device).default_generators[device.index or 0]
    state = generator.get_state()
    generator.manual_seed(0)
    try:
        yield
    finally:
        generator.set_state(state)


def results(program: Program, run: Runner, inputs: Sequence[Any]) -> list[Any]:
    """The outputs of `run`, then the inputs that the lowered `program` writes to."""
    written = [inputs[position] for position in _written(program)]
    return [*run(list(inputs)), *written]


def error_of(got: Tensor, expected: Tensor) -> Tensor:
    """The size of each element's error; infinite where only one of the two is a NaN."""
    got, expected = got.detach().to(expected.device).double(), expected.detach().double()
    same = (got == expected) | (got.isnan() & expected.isnan())
    return torch.where(same, 0, (got - expected).abs().nan_to_num(torch.inf, torch.inf))


def mismatch(number: int, got: Tensor, expected: Tensor, allowed: float) -> str | None:
    """Describe a difference, if any.

    `allowed` is the largest error for floats, and otherwise how many elements may differ.
    """
    if got.shape != expected.shape or got.dtype != expected.dtype:
        layouts = [f"{x.dtype}{list(x.shape)}" for x in (got, expected)]
        return f"result {number} is {layouts[0]}, and should be {layouts[1]}"
    if expected.is_floating_point() and _largest_difference(got, expected) <= allowed:
        return None
    errors = error_of(got, expected)
    if _size(errors, expected) <= allowed:
        return None
    at = tuple(map(int, torch.unravel_index(errors.argmax(), errors.shape))) if errors.dim() else ()
    return (
        f"result {number} is {got[at].item():.9g} at {list(at)}, "
        f"and should be {expected[at].item():.9g}"
    )


class Comparison:
    """One call of a program. Make it before the call, which may change the inputs.

    Eager draws other random numbers, so a random program is compared with its own lowered form.
    """

    def __init__(self, compiled: CompiledProgram, inputs: Sequence[Any]) -> None:
        self._compiled, self._lowered = compiled, compiled.lowered
        self._changing = {*_written(compiled.lowered), *_written(compiled.program)}
        self.is_random = any(map(_is_random, _ordered(compiled.lowered))) or _draws_again(compiled)
        self.inputs = self._copies(inputs)
        self._perturbed: list[list[Any]] = []

    def obstacle(self) -> str | None:
        """The reason that no comparison is possible, or None. Ask this first."""
        try:
            _ = self._expected
        except Exception as error:
            return f"it does not run in eager ({str(error).partition(chr(10))[0]})"
        return None

    def fails_a_check(self) -> bool:
        """Whether the program itself fails a check, however it is compiled."""
        if self._compiled.selected.target.device.type == "cpu":
            return self.obstacle() is not None
        try:
            self.seeded(self._interpreter(self._lowered))  # Eager would end the GPU's context.
        except (IndexError, RuntimeError) as error:
            if not faults.is_failed_check(error):
                raise
            return True
        return self.obstacle() is not None

    def seeded(self, run: Runner, inputs: Sequence[Any] | None = None) -> list[Any]:
        """The results of a seeded call on copies of the inputs, which has no side effects."""
        device = self._compiled.selected.target.device
        with torch.no_grad(), fixed_seed(device) if self.is_random else contextlib.nullcontext():
            return results(self._lowered, run, inputs or self._copies(self.inputs))

    def judge(self, found: Sequence[Any]) -> str | None:
        """What is wrong with these results, if anything."""
        for number, expected in enumerate(self._expected):
            if self._is_compared(number):
                for samples in range(_SAMPLES + 1):  # Each costs a run, and is seldom needed.
                    allowed = self._allowed(number, samples)
                    if (message := mismatch(number, found[number], expected, allowed)) is None:
                        break
                else:
                    if mismatch(number, found[number], self._exact[number], allowed):
                        return message
        return None

    def judge_cached(self) -> str | None:
        """What is wrong with the program that a plain run would take from the cache."""
        if (cached := self._compiled.use.cached) is None:
            return None
        try:
            message = self.judge(self.seeded(cached))
        except (IndexError, RuntimeError, ValueError) as error:
            message = f"it raises {error!r}"
        advice = "A fresh compile is right: run `polyfuse cache clear`."
        return message and f"in the cached program, {message}\n  {advice}"

    def first_wrong(self) -> Wrong | None:
        """The first phase whose program is wrong when interpreted."""
        compiled = self._compiled
        context, earlier = pass_context(compiled.selected, compiled.options, compiled.use), None
        for name, program in pipeline.each_pass(self._lowered, context):
            if earlier is not None and program.steps == earlier.steps:
                continue
            earlier = program
            try:
                message = self.judge(self.seeded(self._interpreter(program)))
            except (WildAccess, IndexError, RuntimeError) as error:
                if not (isinstance(error, WildAccess) or faults.is_failed_check(error)):
                    raise
                return Wrong(name, str(error).removesuffix(faults.ADVICE))
            if message is not None:
                return Wrong(name, message, self._first_mismatch(program))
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
        largest = _largest_size(expected)
        return max(_LEAST_TOLERANCE, 4 * self._coarsest, self._float8_step) * largest

    def _allowed(self, number: int, samples: int = _SAMPLES) -> float:
        expected = self._expected[number]
        while len(self._perturbed) < samples:
            self._perturbed.append(self._perturb())
        noise = [
            _size(error_of(run[number], expected).nan_to_num(posinf=0), expected)
            for run in self._perturbed[:samples]
            if run[number].shape == expected.shape
        ]
        # An 8-bit float's noise is whole steps already, and eight steps would excuse any value.
        margin = 1 if expected.is_floating_point() and expected.itemsize == 1 else _NOISE_MARGIN
        return self._least(expected) + margin * max(noise, default=0.0)

    @cached_property
    def _coarsest(self) -> float:
        dtypes = {buffer.dtype for step in self._lowered.steps for buffer in step.buffers}
        return _epsilon(dtype for dtype in dtypes if not dtype.is_float8)

    @cached_property
    def _float8_step(self) -> float:
        """The error allowed for 8-bit floats that the program makes, which may round either way."""
        dtypes = {root.dtype for step in self._lowered.steps for root in step.writes}
        return _epsilon(dtype for dtype in dtypes if dtype.is_float8)

    def _perturb(self) -> list[Any]:
        """The results for inputs that differ by rounding: how much rounding can matter."""
        generator = torch.Generator().manual_seed(len(self._perturbed))
        inputs = self._copies(self.inputs, everything=True)
        for x in inputs:
            if _is_plain(x) and x.is_floating_point():
                memory = operators.retyped(x, x.dtype)
                memory.copy_(perturbed(memory, generator, self._coarsest))
        return self.seeded(self._model, inputs)

    @cached_property
    def _expected(self) -> list[Any]:
        return self.seeded(self._model)

    @cached_property
    def _exact(self) -> list[Any]:
        graph = self._compiled.use.eager
        if isinstance(graph, torch.fx.GraphModule) and not self.is_random:
            with contextlib.suppress(RuntimeError):  # as on a device with no float64
                return self.seeded(lambda given: Widening(graph).boxed_run(given))
        return self._expected

    @cached_property
    def _model(self) -> Runner:
        graph = self._compiled.use.eager
        assert graph is not None
        return self._interpreter(self._lowered) if self.is_random else lambda given: graph(*given)

    def _interpreter(self, program: Program) -> Runner:
        compiled = self._compiled
        reference = registry.select(registry.REFERENCE, compiled.selected.target.device)
        options = replace(compiled.options, mode="default", checked=False)
        use = Use(compiled.use.constants)
        return CompiledProgram(self._lowered, program, reference, options, use).run

    def _first_mismatch(self, program: Program) -> Origin | None:
        """The origin of the first buffer that holds a node's value and differs from eager's."""
        graph = self._compiled.use.eager
        if self.is_random or not isinstance(graph, torch.fx.GraphModule):
            return None
        nodes = {
            (x.buffer.name, x.shape): node
            for node, x in reversed(list((self._compiled.use.values or {}).items()))
            if isinstance(x, lowering.Tensor) and x.index == x.coordinates
        }
        writers: dict[Buffer, set[Origin | None]] = {}
        for step in program.steps:
            for root in step.writes:
                writers.setdefault(root, set()).add(_origin_of(root, step))
        # Memory that several operators write is being reused, and ends as the last one's.
        kept = [
            root
            for root, origins in writers.items()
            if len(origins) == 1
            and root.role is not Role.INPUT
            and (root.name, root.shape) in nodes
        ]
        eager = torch.fx.Interpreter(graph, garbage_collect_values=False)
        with torch.no_grad():
            eager.run(*self._copies(self.inputs), enable_io_processing=False)
            run = self._interpreter(replace(program, outputs=tuple(kept)))
            for root, got in zip(kept, run(self._copies(self.inputs)), strict=True):
                expected = eager.env.get(nodes[root.name, root.shape])
                if isinstance(expected, Tensor) and expected.numel():
                    if mismatch(0, got, expected, self._least(expected)):
                        return writers[root].pop()
        return None

    def _copies(self, inputs: Sequence[Any], everything: bool = False) -> list[Any]:
        """The inputs, with new memory for those that the program changes, and their aliases."""
        chosen = [x for n, x in enumerate(inputs) if everything or n in self._changing]
        storages = (x.untyped_storage() for x in chosen if _is_plain(x))
        copies = {storage.data_ptr(): storage.clone() for storage in storages}

        def copied(x: Any) -> Any:
            if not _is_plain(x) or (memory := copies.get(x.untyped_storage().data_ptr())) is None:
                return x
            return x.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride())

        return [copied(x) for x in inputs]


def _epsilon(dtypes: Iterable[DType]) -> float:
    return max((torch.finfo(dtype.torch).eps for dtype in dtypes if dtype.is_float), default=0.0)


def _ordered(program: Program) -> Iterator[Call]:
    for call in (step for step in program.steps if isinstance(step, Call)):
        inner = [operand for operand in call.operands if isinstance(operand, Program)]
        for subprogram in inner:
            yield from _ordered(subprogram)
        checks = "assert" in call.op or (call.origin and call.origin.operator == _STATUS_CHECK)
        if call.ordered and not inner and not checks:
            yield call


def _draws_again(compiled: CompiledProgram) -> bool:
    """Whether it is a backward graph that repeats a draw from a saved seed."""
    graph = compiled.use.eager
    return isinstance(graph, torch.fx.GraphModule) and any(
        node.target is with_seed for node in graph.graph.nodes
    )


def _is_random(call: Call) -> bool:
    if "attention" in call.op:  # It counts as random even when its dropout, a float, is 0.
        return any(isinstance(x, float) and x > 0 for x in call.args)
    tags = getattr(operators.resolve(call.op), "tags", None)
    return tags is None or torch.Tag.nondeterministic_seeded in tags


def _origin_of(root: Buffer, step: Step) -> Origin | None:
    if isinstance(step, Call):
        return step.origin
    return next(s.origin for s in step.accesses if isinstance(s, Store) and s.buffer.root is root)


def _largest_difference(got: Tensor, expected: Tensor) -> float:
    """The largest difference, computed in cache-sized chunks. NaN if anything is not finite."""
    got, expected = computable(got), computable(expected)
    dtype = torch.promote_types(expected.dtype, torch.float32)
    pieces = [x.detach().reshape(-1).split(_CHUNK) for x in (got.to(expected.device), expected)]
    errors = [(a.to(dtype) - b).abs_().amax() for a, b in zip(*pieces, strict=True)]
    return torch.stack(errors).amax().item()


def _largest_size(tensor: Tensor) -> float:
    """The largest magnitude, not counting the huge numbers that masks are stored as."""
    tensor = computable(tensor.detach())
    huge = torch.finfo(tensor.dtype).max / 4
    low, high = tensor.amin().item(), tensor.amax().item()
    if -huge < low and high < huge:
        return max(-low, high)
    return torch.where(tensor.abs() < huge, tensor.abs(), 0).amax().item()


def _written(program: Program) -> list[int]:
    roots = {root for step in program.steps for root in step.writes}
    return [n for n, x in enumerate(program.inputs) if isinstance(x, Buffer) and x.root in roots]


def _size(errors: Tensor, expected: Tensor) -> float:
    return float(errors.max() if expected.is_floating_point() else errors.count_nonzero())


def _is_plain(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided and x.numel() > 0

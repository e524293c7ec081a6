"""How a compiled program is entered at run time."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from polyfuse.core.capture.attempts import attempt
from polyfuse.core.driver.compiler import CompiledProgram
from polyfuse.core.driver.kernels import KernelStep
from polyfuse.core.errors import FallbackError, PolyfuseWarning
from polyfuse.core.runtime.serialised import RestoredProgram, named_for_profiler
from polyfuse.core.runtime.variants import Condition, choosing
from polyfuse.core.target.interface import Launcher, Runner
from polyfuse.core.torch_internals.aot_autograd import GraphFacts, mark_boxed
from polyfuse.core.torch_internals.autograd_function import shortcut
from polyfuse.core.torch_internals.dispatcher import is_autocast_on, is_profiling
from polyfuse.core.torch_internals.tensors import is_lazy_zero

_PLAIN_INPUTS = (torch.Tensor, torch.nn.Parameter, int, torch.SymInt)


def boxed(compiled: CompiledProgram | RestoredProgram) -> Runner:
    """The program as a function for AOTAutograd. Under `torch.profiler`, it names each kernel."""
    run = compiled.run
    # A device's own trace already names its kernels.
    if not compiled.selected.target.capabilities().asynchronous:
        plain, named = run, functools.cache(lambda: _profiled(compiled))

        def run(inputs: list[Any]) -> Sequence[Any]:
            return named()(inputs) if is_profiling() else plain(inputs)

    if compiled.use.is_backward:
        run = _resolving_gradients(run, compiled.use.stable)
    mark_boxed(run)
    return run


def boxed_variants(
    programs: Sequence[CompiledProgram | RestoredProgram], conditions: Sequence[Condition]
) -> Runner:
    """The same for a program and any variant, which serves the calls that meet the conditions."""
    if len(programs) == 1:
        return boxed(programs[0])
    # A call raises a bad index that the last call met, whichever of the two that ran.
    general, special = (
        other.linker.reporting_faults(boxed(own))
        for own, other in zip(programs, reversed(programs), strict=True)
    )
    run = choosing(conditions, special, general)
    mark_boxed(run)
    return run


def _resolving_gradients(run: Runner, saved: frozenset[int]) -> Runner:
    """No guard sees a gradient, so it may be lazily negated, or be zeros with no memory."""
    positions = functools.cache(lambda count: [at for at in range(count) if at not in saved])

    def resolving(inputs: list[Any]) -> Sequence[Any]:
        for at in positions(len(inputs)):
            if isinstance(x := inputs[at], torch.Tensor) and (x.is_neg() or is_lazy_zero(x)):
                inputs[at] = x.clone()
        x = None  # The program frees each gradient after its last use.
        return run(inputs)

    return resolving


def deferred(compile_program: Callable[[], Runner]) -> Runner:
    """A function for AOTAutograd that compiles at its first call."""
    compiled = functools.cache(compile_program)

    def run(inputs: list[Any]) -> Sequence[Any]:
        return compiled()(inputs)

    mark_boxed(run)
    return run


def report_eager(cause: str, advice: str, strict: bool) -> None:
    """Say that a whole function is left to eager PyTorch, or refuse to leave it."""
    if strict:
        raise FallbackError(f"a compiled function would run in eager PyTorch {cause}; {advice}")
    message = f"a compiled function runs in eager PyTorch {cause}; {advice}"
    warnings.warn(message, PolyfuseWarning, stacklevel=3)


def refusing(graph: Callable[..., Any], operator: Any, strict: bool) -> Callable[..., Any]:
    """For a graph with a call that eager refuses: eager runs it, and raises its own exception."""

    def run(*arguments: Any) -> Any:
        results = graph(*arguments)
        cause = f"because {operator} was expected to refuse its arguments, and did not"
        report_eager(cause, "please report this", strict)
        return results

    return run


def report_tangents(strict: bool) -> None:
    """Report forward-mode AD: Dynamo misses dual tensors, and compiled code would drop tangents."""
    advice = "compile a function that calls torch.func.jvp instead"
    report_eager("under forward-mode differentiation", advice, strict)


def _profiled(compiled: CompiledProgram | RestoredProgram) -> Runner:
    if isinstance(compiled, RestoredProgram):
        return compiled.profiled()
    return compiled.intercepted(_launch_by_name)


def _launch_by_name(step: KernelStep, launch: Launcher, arguments: Sequence[Any]) -> None:
    named_for_profiler(step.kernel.name, launch)(*arguments)


def tracks_gradients(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


def direct(
    run: Runner, compiled: CompiledProgram, facts: GraphFacts, inputs: Sequence[Any]
) -> Callable[..., Any] | None:
    """Call an inference graph without AOTAutograd's wrappers, if they have nothing to do.

    They cost several microseconds, which is most of a small call.
    """
    given = len(compiled.program.inputs) - len(compiled.use.constants)
    idle = (
        given == len(inputs) == facts.inputs
        and len(compiled.program.outputs) == facts.outputs
        and all(type(value) in _PLAIN_INPUTS for value in inputs)
        and not (facts.needs_wrappers or tracks_gradients(inputs) or is_autocast_on())
    )
    return (lambda *arguments: run([*arguments])) if idle else None


def direct_in_training(wrapped: Callable[..., Any]) -> Callable[..., Any]:
    """The same for a training graph, whose first call shows what the wrappers do."""
    run: Callable[..., Any] | None = None

    def call(*arguments: Any) -> Any:
        nonlocal run
        if run is not None:
            return run(*arguments)
        outputs, run = wrapped(*arguments), wrapped
        if not is_autocast_on():
            with attempt("bypass AOTAutograd's wrappers"):
                run = shortcut(arguments, outputs) or wrapped
        return outputs

    return call

"""Fake tensors and symbolic sizes, which are all that a backend is given to compile for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import _guards
from torch._dynamo.source import LocalSource
from torch._subclasses import fake_impls, fake_tensor
from torch.fx.experimental import _config, symbolic_shapes

FakeTensor = fake_tensor.FakeTensor
FakeMode = fake_tensor.FakeTensorMode
# The mode that made some fake tensors. Only under it can they be computed with.
mode_of = _guards.detect_fake_mode
# Leaves the fake mode that a backend runs under, so that targets can make real tensors.
real_tensors = fake_tensor.unset_fake_temporarily

# Decides a symbolic bool by adding a guard, or is False where the data would decide.
guard_or_false = symbolic_shapes.guard_or_false
# Whether a symbolic bool is known to hold, with no guard added.
statically_known_true = symbolic_shapes.statically_known_true
# Raised when traced Python branches on a tensor's values.
DataDependentBranch = symbolic_shapes.GuardOnDataDependentSymNode
# Records an assumption about sizes, even one that the example breaks.
require = torch._check


@contextlib.contextmanager
def fresh_mode() -> Iterator[FakeMode]:
    """A fake mode for fixed sizes, which owes nothing to any trace that is under way."""
    mode = FakeMode(allow_non_fake_inputs=True, shape_env=symbolic_shapes.ShapeEnv())
    with _guards.tracing(_guards.TracingContext(mode)), real_tensors(), mode:
        yield mode


def expression(number: Any) -> Any:
    """A symbolic number's formula, in SymPy."""
    return number.node.expr


def hint(number: Any) -> Any:
    """A number's value for the example inputs, or None where the data decides it."""
    is_symbolic = isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return number.node.hint if is_symbolic else number


def is_ragged(number: Any) -> bool:
    """Whether it stands for a jagged tensor's many lengths, and so is no number at all."""
    return isinstance(number, torch.SymInt) and number.node.is_nested_int()


def lower_bound(number: torch.SymInt) -> Any:
    """The least value that the guards allow, in SymPy. It may be minus infinity."""
    return number.node.shape_env.bound_sympy(number.node.expr).lower


def bounds_text(number: Any) -> str:
    """The range that the guards so far allow a number, such as the one given to `mark_dynamic`."""
    if not isinstance(number, torch.SymInt):
        return ""
    return str(number.node.shape_env.bound_sympy(number.node.expr))


def any_sizes() -> Any:
    """Let dynamic sizes be 1. Torch otherwise assumes at least 2, ruling out a batch of one."""
    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def is_for_any_sizes() -> bool:
    return _config.backed_size_oblivious


def assumptions(sizes: Mapping[str, Any]) -> list[str]:
    """The guards on these symbolic sizes, as Python in which each is `L[name]`."""
    shapes = next(iter(sizes.values())).node.shape_env
    return list(shapes.produce_guards([*sizes.values()], [*map(LocalSource, sizes)]))


def record_assumptions(mode: FakeMode) -> None:
    """Resume the recording of guards, which `torch.export` stops when it has traced."""
    if mode.shape_env is not None:
        mode.shape_env.frozen = False


def discarding_new_sizes(mode: FakeMode) -> Any:
    """Ignore the data-dependent sizes made in this context, which a trace must otherwise bind."""
    shapes = mode.shape_env
    return contextlib.nullcontext() if shapes is None else shapes.ignore_fresh_unbacked_symbols()


@contextlib.contextmanager
def faked_as(operator: Any, rule: Callable[..., Any]) -> Iterator[None]:
    """Correct an operator's fake results for a while. `rule` is first given the usual function."""
    table = fake_impls.op_implementations_dict
    usual = table[operator]
    table[operator] = partial(rule, usual)
    try:
        yield
    finally:
        table[operator] = usual

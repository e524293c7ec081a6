"""Every pointwise and `foreach` entry, on operands of mixed layouts, and in bf16.

Tracing gets a few operators' strides wrong, and eager rounds inside a few. Only trying every
operator finds which.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polyfuse.core.ir.dtypes import DType
from polyfuse_conformance.bench import Bench, Case, Untestable, Wrong
from polyfuse_conformance.eager import Trial, defined
from polyfuse_conformance.torch_private import foreach_database, pointwise_arity

Form = Callable[[Tensor, Tensor, Tensor], Any]

_SHAPE = (8, 4, 16)  # Whole vectors, since eager rounds differently in its loops' scalar tails.
_ORDERS = ((2, 0, 1), (0, 1, 2), (1, 2, 0))
# Two f32 implementations of a transcendental function round to different bf16s about this often.
_SHARE_THAT_MAY_DIFFER = 0.01
_NOISE = 1e-6  # What a cancellation leaves in f32; far less than one step of a bf16.
_QUICK = {"div.floor_rounding", "_foreach_add"}
_CALL = "def program(a, b, c): return [form(a, b, c) for form in forms]"


def cases(entries: dict[str, Any]) -> Iterator[Case]:
    found = {stem: _forms(x, n) for stem, x in entries.items() if (n := pointwise_arity(x))}
    found |= {entry.name: _foreach_forms(entry) for entry in foreach_database()}
    for (stem, forms), (kind, check) in itertools.product(found.items(), _CHECKS.items()):
        yield Case(f"operators/{stem}/{kind}", partial(check, forms), stem in _QUICK)


def _forms(entry: Any, arity: int) -> list[Form]:
    operator = entry.get_op()
    named = (
        entry.sample_kwargs("cpu", torch.float32, None)[0]
        if hasattr(entry, "sample_kwargs")
        else {}
    )
    call = partial(operator, **named)
    if arity == 1:
        return [lambda a, b, c: call(a)]
    if arity == 3:
        return [lambda a, b, c: call(a, b, c), lambda a, b, c: call(a, b, 0.3)]
    forms: list[Form] = [
        lambda a, b, c: call(a, b),
        lambda a, b, c: call(b, c),
        lambda a, b, c: call(a[:1], c),
    ]
    if entry.supports_rhs_python_scalar:
        forms += [lambda a, b, c: call(a, 0.3), lambda a, b, c: call(a, 3)]
    if not entry.name.startswith("__"):
        forms += [lambda a, b, c: call(0.3, a), lambda a, b, c: call(a, b, alpha=0.3)]
    return forms


def _foreach_forms(entry: Any) -> list[Form]:
    call = entry.method_variant
    # Without this overload, eager reads the tensor as a number, which Dynamo cannot trace.
    takes_a_tensor = hasattr(getattr(torch.ops.aten, entry.name), "Tensor")
    return [
        lambda a, b, c: call([a, b]),
        lambda a, b, c: call([a, b], [b, c]),
        lambda a, b, c: call([a], 0.3),
        lambda a, b, c: call([a, b], [3, 0.3]),
        lambda a, b, c: call(0.3, [a]),
        lambda a, b, c: call([a], b[0, 0, 0] if takes_a_tensor else 2),
        lambda a, b, c: call([a], [b], alpha=0.3),
        lambda a, b, c: call([a], [b], [c]),
        lambda a, b, c: call([a], [b], 0.3),
        lambda a, b, c: call([a], [b], [c], 0.3),
    ]


def _trial(forms: list[Form], bench: Bench, inputs: list[Tensor]) -> Trial:
    """One function that calls the operator in every form that eager accepts."""
    bench.require([DType.of(inputs[0].dtype)])

    def is_taken(form: Form) -> bool:
        try:
            form(*inputs)
        except (RuntimeError, TypeError, ValueError, IndexError):
            return False
        return True

    if not (taken := [form for form in forms if is_taken(form)]):
        raise Untestable(f"eager takes no such operands in {inputs[0].dtype}")
    return Trial(bench, defined(_CALL, forms=taken), options={"strict": False})


def _operands(bench: Bench, dtype: torch.dtype) -> list[Tensor]:
    scales = torch.tensor([0.5, 1, 3, 20])[:, None]
    return [(torch.randn(_SHAPE) * scales).to(bench.device, dtype) for _ in _ORDERS]


def _check_layouts(forms: list[Form], bench: Bench) -> None:
    for dtype in (torch.float32, torch.int32):
        inputs = [
            torch.empty_permuted(_SHAPE, order, dtype=dtype, device=bench.device).copy_(x.abs() + 1)
            for order, x in zip(_ORDERS, _operands(bench, torch.float32), strict=True)
        ]
        try:
            trial = _trial(forms, bench, inputs)
        except Untestable:
            continue
        trial.values = False
        return trial.check(*inputs)
    raise Untestable("eager takes neither float32 nor int32")


def _check_rounding(forms: list[Form], bench: Bench) -> None:
    inputs = _operands(bench, torch.bfloat16)
    trial = _trial(forms, bench, inputs)
    got, want = (trial.observe(f, inputs)["output"] for f in (trial.compiled, trial.function))
    for number, (ours, eagers) in enumerate(zip(got, want, strict=True)):
        same = torch.isclose(ours.double(), eagers.double(), _NOISE, _NOISE, equal_nan=True)
        differing = (~same).float().mean().item()
        if differing > _SHARE_THAT_MAY_DIFFER:
            raise Wrong(f"{differing:.0%} of the values of output {number} are not eager's")


_CHECKS = {"layouts": _check_layouts, "rounding": _check_rounding}

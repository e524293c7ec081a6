"""The functions that call steps name, and what the executable does with their results."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from polyfuse.core.errors import InvalidIR, PolyfuseError
from polyfuse.core.ir.program import ONCE, OPAQUE
from polyfuse.core.target.interface import Runner
from polyfuse.core.torch_internals.tensors import version_of

_ARITHMETIC = "add sub mul truediv floordiv mod pow neg abs eq ne lt le gt ge and_ or_ xor not_"
_SYMBOLIC = "sym_float sym_int sym_max sym_min sym_not sym_ite sym_sum"


def _cond(test: Any, yes: Runner, no: Runner, operands: Sequence[Any], *constants: Any) -> Any:
    return yes([*operands, *constants[0]]) if test else no([*operands, *constants[1]])


def _while_loop(
    test: Runner, body: Runner, carried: Sequence[Any], fixed: Sequence[Any], *constants: Any
) -> Any:
    # With no iteration, the results must still be new tensors.
    state = [x.clone() if isinstance(x, torch.Tensor) else x for x in carried]
    while test([*state, *fixed, *constants[0]])[0]:
        state = list(body([*state, *fixed, *constants[1]]))
    return state


def _require(excess: int, kind: str, message: str) -> None:
    if excess < 0:
        raise (IndexError if kind == "IndexError" else RuntimeError)(message)


class _Once:
    """A subprogram's results, kept for each set of weights while it lives and is not written."""

    def __init__(self) -> None:
        self._kept = WeakIdKeyDictionary()

    def __call__(self, prepare: Runner, weights: Sequence[torch.Tensor]) -> Any:
        state = [(id(x), x.data_ptr(), x.is_inference() or version_of(x)) for x in weights]
        known, alive, results = self._kept.get(weights[0], (None, (), None))
        if state != known or any(reference() is None for reference in alive):
            results = prepare([*weights])
            self._kept[weights[0]] = state, [weakref.ref(x) for x in weights], results
        return results


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "require": _require,
    "while_loop": _while_loop,
    OPAQUE: operator.call,
    **{f"operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt")},
    **{f"torch.{name}": getattr(torch, name) for name in _SYMBOLIC.split()},
}

# torch's own bindings of these take their arguments a few microseconds faster than `torch.ops`.
_BINDINGS: dict[str, Callable[..., Any]] = {
    "aten.mm.out": torch.mm,
    "aten.addmm.out": torch.addmm,
    "aten.bmm.out": torch.bmm,
    "aten.baddbmm.out": torch.baddbmm,
    "aten.convolution.default": torch.convolution,
    "aten.item.default": torch.Tensor.item,
}


def is_nameable(op: str) -> bool:
    try:
        resolve(op)
    except InvalidIR:
        return False
    return True


def resolve(op: str) -> Callable[..., Any]:
    if op == ONCE:
        return _Once()
    if (function := _FUNCTIONS.get(op) or _BINDINGS.get(op)) is not None:
        return function
    try:
        namespace, name, overload = op.split(".")
        found: Callable[..., Any] = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    except (AttributeError, RuntimeError, ValueError):
        raise InvalidIR(
            f"there is no operator {op!r}; import the library that defines it"
        ) from None
    return found


def result_leaves(result: Any) -> list[Any]:
    if isinstance(result, torch.Tensor) or not isinstance(result, (list, tuple, dict)):
        return [result]
    found: list[Any] = []
    for part in result.values() if isinstance(result, dict) else result:
        found += [part] if part is None or type(part) is torch.Tensor else result_leaves(part)
    return found


def conform(
    tensor: torch.Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    alignment: int,
    op: str,
) -> torch.Tensor:
    """An operator's result with the layout that the kernels after it were compiled for."""
    if tensor.shape != tuple(shape) or tensor.dtype is not dtype:
        raise PolyfuseError(
            f"{op} returned {tensor.dtype}{list(tensor.shape)} where tracing "
            f"promised {dtype}{list(shape)}"
        )
    pairs = zip(shape, strides, tensor.stride(), strict=True)
    if all(n == 1 or want == got for n, want, got in pairs) and tensor.data_ptr() % alignment == 0:
        return tensor
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy


def retyped(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """All of the tensor's storage, as elements of `dtype`."""
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())

"""From torch's symbolic integers to the IR's index expressions. SymPy goes no further than this."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch

from polyfuse.core.ir.index import (
    Index,
    Size,
    as_index,
    ceil_divide,
    maximum,
    minimum,
    nonnegative,
    product,
)
from polyfuse.core.torch_internals import fakes
from polyfuse.core.torch_internals.fakes import statically_known_true

_TYPICAL_UNKNOWN_SIZE = 1024
_DIVISIONS: dict[str, Callable[[Index, Index], Index]] = {
    "FloorDiv": Index.__floordiv__,
    "CleanDiv": Index.__floordiv__,
    "CeilDiv": ceil_divide,
    "Mod": Index.__mod__,
    "PythonMod": Index.__mod__,
}


class SizeTable:
    """The sizes that a program has defined so far."""

    def __init__(self, fresh_name: Callable[[str], str]) -> None:
        self._fresh_name = fresh_name
        self._known: dict[sympy.Basic, Index] = {}
        self.defined: dict[sympy.Basic, Size] = {}

    def fix(self, formula: sympy.Basic, value: int) -> None:
        self._known[formula] = as_index(value)

    def find(self, number: int | torch.SymInt) -> Index | None:
        """`number` in terms of the sizes so far, if it can be put that way."""
        if isinstance(number, torch.SymInt):
            return self._convert(fakes.expression(number))
        return as_index(number)

    def extent(self, number: int | torch.SymInt) -> Index | None:
        """Like `find`, but plainly 1 where tracing may have taken it for 1, to broadcast."""
        if isinstance(number, torch.SymInt) and fakes.hint(number) == 1:
            # An export must also serve sizes that were never seen, so it adds no guard.
            is_one = statically_known_true if fakes.is_for_any_sizes() else bool
            if is_one(number == 1):
                return as_index(1)
        return self.find(number)

    def define(self, number: int | torch.SymInt) -> Size:
        """A new size that stands for `number`; the caller says where its value comes from."""
        name = self._fresh_name("s")
        if not isinstance(number, torch.SymInt):
            return Size(name, None, number)
        formula, low, hint = fakes.expression(number), fakes.lower_bound(number), fakes.hint(number)
        low = int(low) if isinstance(low, sympy.Integer) else None
        hint = hint if hint is not None else max(_TYPICAL_UNKNOWN_SIZE, low or 0)
        size = Size(name, low, int(hint))
        if self._convert(formula) is None:
            self._known[formula], self.defined[formula] = size.index, size
        return size

    def _convert(self, expression: Any) -> Index | None:
        if isinstance(expression, (int, sympy.Integer)):
            return as_index(int(expression))
        if expression not in self._known:
            parts = [self._convert(part) for part in expression.args]
            known = [part for part in parts if part is not None]
            if not known or len(known) < len(parts):
                return None
            if (index := _combine(type(expression).__name__, known)) is None:
                return None
            self._known[expression] = index
        return self._known[expression]


def _combine(function: str, parts: list[Index]) -> Index | None:
    if function in ("Add", "Identity"):
        return sum(parts[1:], parts[0])
    if function == "Mul":
        return product(parts)
    if function in ("Min", "Max"):
        return functools.reduce(minimum if function == "Min" else maximum, parts)
    if function in ("Pow", "PowByNatural") and parts[1].static in range(9):
        return product([parts[0]] * parts[1].constant)
    if function in _DIVISIONS and nonnegative(parts[1]):
        return _DIVISIONS[function](*parts)
    if function in _DIVISIONS and nonnegative(-parts[1]):
        mirrored = _DIVISIONS[function](-parts[0], -parts[1])
        return -mirrored if function.endswith("Mod") else mirrored
    return None

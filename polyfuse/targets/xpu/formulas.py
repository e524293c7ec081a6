"""Expressions of sizes as JSON data, from which a launcher finds its number of work-groups."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from polyfuse.sdk import Compound, Index, Size

Formula = Any  # an int, ["size", position], or [operator, operand, ...]

_OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "min": min,
    "max": max,
    "//": lambda pair: pair[0] // max(pair[1], 1),
    "%": lambda pair: pair[0] % max(pair[1], 1),
}


def encode(index: Index, sizes: Sequence[Size]) -> Formula:
    def factor(atom: object) -> Formula:
        if isinstance(atom, Compound):
            return [atom.op, encode(atom.left, sizes), encode(atom.right, sizes)]
        return ["size", sizes.index(atom)]

    terms = [["*", coefficient, *map(factor, monomial)] for monomial, coefficient in index.terms]
    return ["+", index.constant, *terms] if terms else index.constant


def evaluate(formula: Formula, sizes: Sequence[int]) -> int:
    if isinstance(formula, int):
        return formula
    operator, *operands = formula
    if operator == "size":
        return sizes[int(operands[0])]
    return _OPERATORS[operator]([evaluate(operand, sizes) for operand in operands])

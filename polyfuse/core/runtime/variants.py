"""Choosing between a program for any sizes, and a faster one for the sizes that it first met."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from polyfuse.core.ir.index import Size
from polyfuse.core.runtime.host_code import input_sizes
from polyfuse.core.target.interface import Runner


class Condition(NamedTuple):
    """`reader` is the Python that reads a size off the input at `position`, such as ".size(1)"."""

    position: int
    reader: str
    value: int


def conditions_of(inputs: Sequence[Any], fixed: Collection[Size]) -> list[Condition]:
    places = input_sizes(inputs)
    return [Condition(*places[size], size.hint) for size in fixed]


def choosing(conditions: Sequence[Condition], special: Runner, general: Runner) -> Runner:
    test = " and ".join(f"inputs[{at}]{reader} == {value}" for at, reader, value in conditions)
    text = f"lambda inputs: (special if {test} else general)(inputs)"
    run: Runner = eval(text, {"special": special, "general": general})
    return run

"""The keywords and operators of the IR's text, which the printer and the parser share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from polyfuse.core.ir import combiners
from polyfuse.core.ir.combiners import Combiner
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.kernel import Attention, Contraction, Loop
from polyfuse.core.ir.operations import FLOATS, NUMBERS, OPERATIONS

FORMAT_VERSION = 2

DTYPES = {dtype.text: dtype for dtype in DType}
INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
INFIX |= {"shl": "<<", "shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
PREFIX = {"neg": "-", "not": "~"}
WORDS: dict[str, Any] = {"true": True, "false": False, "inf": math.inf, "nan": math.nan}
STAGES = {"for": Loop, "contract": Contraction, "attention": Attention}
EXTREMES = ("argmax", "argmin", "last_argmax", "last_argmin")
COMBINER_NAMES = (
    *combiners.SIMPLE_COMBINERS,
    *EXTREMES,
    "softmax_mean",
    "moments",
    "online_softmax",
)


def named_combiner(name: str, dtypes: Sequence[DType]) -> Combiner | None:
    """The combiner that needs no definition in the text, if `name` has one for these types."""
    first = dtypes[0]
    if name in combiners.SIMPLE_COMBINERS and first in OPERATIONS[name].accepts:
        return combiners.simple(name, first)
    if name in EXTREMES and first in NUMBERS and dtypes[-1] in (DType.I32, DType.I64):
        if name.startswith("last_"):
            return combiners.extreme(name[-3:], first, dtypes[-1], True)
        return combiners.extreme(name[-3:], first, dtypes[-1])
    if name == "softmax_mean" and first in FLOATS:
        return combiners.softmax_mean(first)
    if name == "moments" and first in FLOATS:
        return combiners.moments(first)
    if name == "online_softmax" and first in FLOATS:
        return combiners.online_softmax(first)
    return None

"""Text, types and Python's arithmetic, spelt in the C++ of host code."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from polyfuse.sdk import Compound, DType, Index

# Host calls by name. The functions are in arithmetic.h, and take integers or reals.
OPERATORS = {
    **{
        f"operator.{name}": f"({{}} {sign} {{}})"
        for name, sign in zip(
            "add sub mul eq ne lt le gt ge and_ or_ xor".split(),
            "+ - * == != < <= > >= & | ^".split(),
            strict=True,
        )
    },
    "operator.truediv": "(f64({}) / f64({}))",
    "operator.floordiv": "floor_quotient({}, {})",
    "operator.mod": "floor_modulo({}, {})",
    "operator.pow": "power({}, {})",
    "operator.neg": "(-{})",
    "operator.abs": "magnitude({})",
    "operator.not_": "(!{})",
    "torch.sym_not": "(!{})",
    "torch.sym_float": "f64({})",
    "torch.sym_int": "whole({})",
    "torch.sym_min": "least({}, {})",
    "torch.sym_max": "greatest({}, {})",
    "torch.sym_ite": "({} ? {} : {})",
    "math.floor": "whole(floor({}))",
    "math.ceil": "whole(ceil({}))",
    "math.trunc": "whole({})",
    "math.sqrt": "sqrt({})",
}
DIVISIONS = "operator.truediv", "operator.floordiv", "operator.mod"
_COMPOUNDS = {"//": "floor_quotient", "%": "floor_modulo", "min": "least", "max": "greatest"}
_FLOAT_CODES = {DType.BF16: "Bfloat", DType.F8E4M3: "Float8_e4m3fn", DType.F8E5M2: "Float8_e5m2"}


def string(text: str) -> str:
    """A literal. The text may be the user's, so all but its plainest bytes are escaped."""
    data = text.encode(errors="replace")
    parts = (chr(x) if 32 <= x < 127 and x not in b'"\\?' else f"\\{x:03o}" for x in data)
    return f'"{"".join(parts)}"'


def number(value: float) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and abs(value) < 2**63:
        return f"i64({value})"
    return f"f64({float(value)!r})" if math.isfinite(value) else f'atof("{value}")'


def braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def index_text(index: Index, size: Callable[[str], str]) -> str:
    """`size` spells a size, given its name. The arithmetic is done in that spelling's type."""

    def factor(atom: object) -> str:
        if not isinstance(atom, Compound):
            return size(str(atom))
        left, right = (index_text(side, size) for side in (atom.left, atom.right))
        if atom.op in ("//", "%") and not atom.right.interval[0] > 0:
            right = f"greatest({right}, 1)"  # A divisor is 0 only where nothing needs the result.
        return f"{_COMPOUNDS[atom.op]}({left}, {right})"

    terms = [
        " * ".join([*([str(scale)] if scale != 1 else []), *map(factor, monomial)])
        for monomial, scale in index.terms
    ]
    return " + ".join([*terms, *([str(index.constant)] if index.constant or not terms else [])])


def dl_type(dtype: DType) -> str:
    kind = "Bool" if dtype.is_bool else "UInt" if dtype.is_unsigned else "Int"
    kind = _FLOAT_CODES.get(dtype, "Float") if dtype.is_float else kind
    return f"{{kDL{kind}, {8 * dtype.itemsize}, 1}}"

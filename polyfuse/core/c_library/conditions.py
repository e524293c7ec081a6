"""An export's conditions on shapes, which are stored as Python, as formulas for host code."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from polyfuse.core.errors import PolyfuseError
from polyfuse.core.export.signature import in_words

_OPERATORS = {
    getattr(ast, node): f"operator.{name}"
    for node, name in map(
        str.split,
        """Add add, Sub sub, Mult mul, Div truediv, FloorDiv floordiv, Mod mod, Pow pow, USub neg,
        Eq eq, NotEq ne, Lt lt, LtE le, Gt gt, GtE ge, And and_, Or or_, Not not_""".split(","),
    )
}
_FUNCTIONS = {
    **{name: f"torch.sym_{name}" for name in ("min", "max", "int", "float")},
    **{f"torch.sym_{name}": f"torch.sym_{name}" for name in ("min", "max", "int", "float", "not")},
    **{f"math.{name}": f"math.{name}" for name in ("ceil", "floor", "trunc", "sqrt")},
    "abs": "operator.abs",
}


@dataclass(frozen=True)
class Extent:
    port: int
    dimension: int


@dataclass(frozen=True)
class Formula:
    """`op` is named as a host call's is, such as "operator.mod"."""

    op: str
    args: tuple[Term, ...]


Term = Formula | Extent | int | float


@dataclass(frozen=True)
class Condition:
    """`text` is for a message."""

    test: Term
    text: str


def conditions_of(signature: Mapping[str, Any], common: Sequence[Any]) -> list[Condition]:
    """All that a variant needs of its shapes, besides the extents that are `common` to all."""
    fixed = [
        f"shapes[{port}][{dimension}] == {extent}"
        for port, (facts, shape) in enumerate(zip(signature["tensors"], common, strict=True))
        for dimension, extent in enumerate(facts["shape"])
        if extent != shape[dimension]
    ]
    names = [facts["name"] for facts in signature["tensors"]]
    return [
        Condition(_formula(ast.parse(text, mode="eval").body), in_words(text, names))
        for text in (*fixed, *signature["conditions"])
    ]


def _formula(node: ast.expr) -> Term:
    def applied(op: str, *operands: ast.expr) -> Formula:
        return Formula(op, tuple(map(_formula, operands)))

    def joined(op: str, parts: Sequence[Term]) -> Term:
        return functools.reduce(lambda left, right: Formula(op, (left, right)), parts)

    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Subscript(ast.Subscript(_, ast.Constant(int(port))), ast.Constant(int(dimension))):
            return Extent(port, dimension)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return applied(_OPERATORS[type(op)], operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return applied(_OPERATORS[type(op)], left, right)
        case ast.BoolOp(op, operands):
            return joined(_OPERATORS[type(op)], [*map(_formula, operands)])
        case ast.Compare(first, ops, others) if all(type(op) in _OPERATORS for op in ops):
            pairs = zip(ops, itertools.pairwise([first, *others]), strict=True)
            tests = [applied(_OPERATORS[type(op)], *pair) for op, pair in pairs]
            return joined(_OPERATORS[ast.And], tests)
        case ast.IfExp(test, yes, no):
            return applied("torch.sym_ite", test, yes, no)
        case ast.Call(function, operands, []) if name := _FUNCTIONS.get(ast.unparse(function)):
            parts = [*map(_formula, operands)]
            return joined(name, parts) if len(parts) > 1 else Formula(name, (*parts,))
    raise PolyfuseError(
        f"a C library cannot compute {ast.unparse(node)}, on which the shapes depend; "
        "export the model with those sizes fixed"
    )

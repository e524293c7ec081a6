"""Reads expressions: of indices, of scalars, or of plain numbers that take their neighbour's type.

Nothing is simplified and few types are checked, so the verifier sees what was written.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.dtypes import DType, Number
from polyfuse.core.ir.index import Compound, Index, Size, as_index
from polyfuse.core.ir.kernel import Statement
from polyfuse.core.ir.operations import COMPARISONS, OPERATIONS
from polyfuse.core.ir.scalar import (
    Argument,
    IndexTest,
    IndexValue,
    Indirect,
    Load,
    Op,
    Origin,
    Value,
    const,
)
from polyfuse.core.ir.spelling import DTYPES, INFIX, WORDS
from polyfuse.core.ir.tokens import Line, is_name

MAX_INDEX_TERMS = 256
MAX_INDEX_TEXT = 1 << 16
MAX_INDEX_NUMBER = 1 << 126

Term = Value | Index | Number
_LEVELS = ("== != < <= > >=", "|", "^", "&", "<< >>", "+ -", "* / // %")
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}
_OPERATION = {sign: op for op, sign in INFIX.items()} | {"%": "rem", "//": "//"}


class Expressions:
    """Reads from one line, and appends the statements that it meets to `body`.

    `names` are the values and axes. With `declares`, a name that is not known is a new size.
    """

    def __init__(
        self,
        line: Line,
        sizes: dict[str, Size],
        names: Mapping[str, Term],
        buffers: Mapping[str, Buffer],
        body: list[Statement],
        origin: Origin | None = None,
        declares: bool = False,
    ) -> None:
        self.line, self.sizes, self.names, self.buffers = line, sizes, names, buffers
        self.body, self.origin, self.declares = body, origin, declares
        self.position_name = ""

    def index(self) -> Index:
        start = self.line.at
        return self._as_index(self.term(), start)

    def value(self, dtype: DType | None = None) -> Value:
        start = self.line.at
        return self.typed(self.term(), dtype, start)

    def dtype(self) -> DType:
        if self.line.peek() not in DTYPES:
            self.line.expected(f"a type ({', '.join(DTYPES)})")
        return DTYPES[self.line.take()]

    def buffer(self) -> Buffer:
        if (name := self.line.name()) not in self.buffers:
            self.line.fail(f"there is no buffer {name!r}", self.line.at - 1)
        return self.buffers[name]

    def element(self) -> tuple[Buffer, tuple[Index, ...], Value | None]:
        """`buffer[index, ... if mask]`"""
        line, start = self.line, self.line.at
        buffer = self.buffer()
        line.expect("[")
        index = tuple(line.items(self.index, "]", "if"))
        mask = self.value(DType.BOOL) if line.accept("if") else None
        line.expect("]")
        if len(index) != len(buffer.shape):
            line.fail(f"{buffer} takes {len(buffer.shape)} indices, not {len(index)}", start)
        return buffer, index, mask

    def term(self, level: int = 0) -> Term:
        line = self.line
        with line.nested():
            left = self._factor()
            while (precedence := _PRECEDENCE.get(line.peek(), -1)) >= level:
                at, sign = line.at, line.take()
                right = self.term(precedence + 1)
                if sign in (">", ">="):
                    sign, left, right = sign.replace(">", "<"), right, left
                left = self._apply(_OPERATION[sign], [left, right], at)
        return left

    def typed(self, term: Term, dtype: DType | None, at: int) -> Value:
        """`term` as a scalar. A number or an index becomes a `dtype`."""
        if isinstance(term, Value):
            return term
        if isinstance(term, Index):
            direct = dtype if dtype is DType.I32 else DType.I64
            value: Value = self._add(IndexValue(term, direct, self.origin))
            return self._cast(value, dtype or direct)
        if dtype is None and isinstance(term, bool):
            dtype = DType.BOOL
        if dtype is None:
            self.line.fail(f"give this number a type, as in f32({term})", at)
        if not dtype.is_float and isinstance(term, float):
            self.line.fail(f"{term} is not a {dtype}", at)
        return const(term, dtype)

    def _add(self, statement: Any) -> Any:
        self.body.append(statement)
        return statement

    def _as_index(self, term: Term, at: int) -> Index:
        if isinstance(term, Value):
            self.line.fail("a scalar is not an index: use position(value, extent)", at)
        if isinstance(term, (float, bool)):
            self.line.fail(f"{term} is not an index", at)
        return as_index(term)

    def _factor(self) -> Term:
        line, at = self.line, self.line.at
        if line.peek() in ("-", "~"):
            op = "neg" if line.take() == "-" else "not"
            operand = self.term(len(_LEVELS))
            if op == "neg" and not isinstance(operand, Value):
                return -operand
            return self._apply(op, [operand], at)
        if line.accept("("):
            inner = self.term()
            line.expect(")")
            return inner
        if line.at_number():
            return line.number_literal()
        if not is_name(line.peek()):
            line.expected("an expression")
        if line.peek(1) == "[":
            buffer, index, mask = self.element()
            load = Load(buffer, index, mask, buffer.dtype, buffer.address(index), self.origin)
            self.body.append(load)
            return load
        return self._call() if line.peek(1) == "(" else self._named(line.take())

    def _named(self, name: str) -> Term:
        if name in self.names:
            return self.names[name]
        if name in WORDS and name not in self.sizes:
            word: Number = WORDS[name]
            return word
        if name not in self.sizes and not self.declares:
            self.line.fail(f"{name!r} is not defined", self.line.at - 1)
        return self.sizes.setdefault(name, Size(name)).index

    def _call(self) -> Term:
        line, at = self.line, self.line.at
        name = line.take()
        if name in OPERATIONS and name not in ("cast", "bitcast"):
            return self._apply(name, line.enclosed("()", self.term), at)
        special: dict[str, Callable[[], Term]] = {
            "bitcast": self._bitcast,
            "index": self._index_value,
            "position": self._position,
        }
        if name not in special and name not in DTYPES:
            line.fail(f"there is no operation {name!r}", at)
        line.expect("(")
        result = special[name]() if name in special else self._conversion(DTYPES[name])
        line.expect(")")
        return result

    def _conversion(self, dtype: DType) -> Value:
        if self.line.accept("$"):
            return Argument(self.line.name(), dtype)
        return self._cast(self.value(dtype), dtype)

    def _cast(self, value: Value, dtype: DType) -> Value:
        if value.dtype is not dtype:
            value = self._add(Op("cast", (value,), dtype, self.origin))
        return value

    def _bitcast(self) -> Any:
        value = self.value()
        self.line.expect(",")
        return self._add(Op("bitcast", (value,), self.dtype(), self.origin))

    def _index_value(self) -> Any:
        index = self.index()
        self.line.expect(",")
        return self._add(IndexValue(index, self.dtype(), self.origin))

    def _position(self) -> Index:
        line = self.line
        name, self.position_name = self.position_name or f"k{line.number}_{line.at}", ""
        value = self.value(DType.I64)
        line.expect(",")
        indirect = Indirect(name, self.index(), value)
        self.body.append(indirect)
        return indirect.index

    def _apply(self, op: str, terms: Sequence[Term], at: int) -> Term:
        alike = terms[1:] if op == "select" else terms
        dtype = next((x.dtype for x in alike if isinstance(x, Value)), None)
        if dtype is None and len(terms) == 2:
            return self._on_indices(op, *[self._as_index(term, at) for term in terms], at=at)
        if op == "//":
            self.line.fail("// is for indices: scalars have / and floor()", at)
        if not alike:
            self.line.fail(f"{op} needs more operands", at)
        wanted = [DType.BOOL] * (op == "select") + [dtype] * len(alike)
        args = tuple([self.typed(x, kind, at) for x, kind in zip(terms, wanted, strict=True)])
        result = DType.BOOL if op in COMPARISONS else dtype or args[-1].dtype
        made = Op(op, args, result, self.origin)
        self.body.append(made)
        return made

    def _on_indices(self, op: str, left: Index, right: Index, *, at: int) -> Term:
        if op in ("lt", "le"):
            test = IndexTest(right - left - (op == "lt"), DType.BOOL, self.origin)
            self.body.append(test)
            return test
        if op in ("eq", "ne"):
            return self._apply(op, [self.typed(left - right, DType.I64, at), 0], at)
        if op in ("add", "sub", "mul"):
            result = left * right if op == "mul" else left + right if op == "add" else left - right
        elif op in ("//", "rem", "min", "max"):
            result = Compound("%" if op == "rem" else op, left, right).index
        else:
            self.line.fail(f"{op} is for scalars: give an operand a type, as in i64(...)", at)
        numbers = [result.constant, *(coefficient for _, coefficient in result.terms)]
        length = sum(len(atom.text) for monomial, _ in result.terms for atom in monomial)
        if len(result.terms) > MAX_INDEX_TERMS or length > MAX_INDEX_TEXT:
            self.line.fail("this index expression is too long", at)
        if max(map(abs, numbers)) > MAX_INDEX_NUMBER:
            self.line.fail("a number in this index expression is too large", at)
        return result if result.terms else result.constant

"""Simplifications of an operand's body that come from knowing the ranges of its values."""

from __future__ import annotations

from collections.abc import Iterable

from polyfuse.sdk import (
    OPERATIONS,
    Copier,
    DType,
    Index,
    IndexTest,
    Indirect,
    Op,
    Statement,
    Value,
    at_least,
    holds_all,
    value_range,
)

I32 = DType.I32
_VECTOR_LENGTHS = 16, 32, 64, 128  # in terms


class Simplifier(Copier):
    """Drops roundings that change nothing, narrows small i64s, and coarsens tests."""

    def op(self, old: Op, args: list[Value]) -> Value:
        if old.op not in OPERATIONS:  # A packer's own, which is a function of dwords.h.
            return Op(old.op, tuple(args), old.dtype)
        made = super().op(old, args)
        if not isinstance(made, Op):
            return made
        inner = made.args[0]
        if made.op == "cast" and inner.dtype.is_half and isinstance(inner, Op):
            return inner.args[0] if inner.op == "cast" and _is_exact(inner) else made
        values = args[old.op == "select" :]
        if old.op == "bitcast" or values[0].dtype is not DType.I64:
            return made
        if not all(map(_fits_i32, values)) or (made.dtype is DType.I64 and not _fits_i32(made)):
            return made
        narrow = [*args[: old.op == "select"], *(value.to(I32) for value in values)]
        is_safe = old.op not in ("shl", "shr", "div", "rem")
        return super().op(old, narrow).to(old.dtype) if is_safe else made

    def copy(self, body: Iterable[Statement]) -> None:
        for statement in body:
            if isinstance(statement, Indirect) and _fits_i32(value := self.value(statement.value)):
                narrow = Indirect("k", self.index(statement.extent), value.to(I32))
                self.symbols[statement] = self.builder.place_index(narrow.index)
            elif isinstance(statement, IndexTest):
                self.values[statement] = self.builder.place(
                    _coarse_test(self.index(statement.index))
                )
            else:
                super().copy([statement])


def _is_exact(to_half: Op) -> bool:
    """Whether the cast rounds nothing: both halves hold small whole numbers, and 8-bit floats."""
    match to_half.args[0]:
        case Op("cast", (source,)) if source.dtype.is_float and source.dtype.bits == 8:
            return True
    return value_range(to_half) is not None


def _coarse_test(index: Index) -> Value:
    """`index >= 0`, with no lane in it if it changes only between whole vectors."""
    forms = index, *(index // length for length in _VECTOR_LENGTHS)
    return at_least(min(forms, key=lambda form: len(form.symbols)), 0)


def _fits_i32(value: Value) -> bool:
    return (known := value_range(value)) is not None and holds_all(I32, known)

"""Writes loops and combiners. A value that is used once is written where it is used."""

from __future__ import annotations

import itertools
import json
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.combiners import Combiner
from polyfuse.core.ir.dtypes import DType, Number
from polyfuse.core.ir.kernel import (
    Attend,
    Check,
    Dot,
    Loop,
    Reduce,
    Scan,
    Statement,
    Store,
    operands,
)
from polyfuse.core.ir.nodes import accumulator
from polyfuse.core.ir.scalar import (
    Argument,
    Const,
    IndexTest,
    IndexValue,
    Indirect,
    Load,
    Op,
    Origin,
    Value,
)
from polyfuse.core.ir.spelling import INFIX, PREFIX, STAGES

_LONGEST_INLINED = 56
_STAGE_WORDS = {kind: word for word, kind in STAGES.items()}


class Namer(Protocol):
    """Names what is defined outside a nest."""

    def buffer(self, buffer: Buffer) -> str: ...
    def combiner(self, combiner: Combiner) -> str: ...
    def origin(self, origin: Origin | None) -> str: ...


def number_text(number: Number, dtype: DType = DType.F64) -> str:
    """The shortest text that reads back as this number of this type."""
    if isinstance(number, bool):
        return "true" if number else "false"
    if isinstance(number, float) and math.isnan(number):
        return "-nan" if math.copysign(1, number) < 0 else "nan"
    if isinstance(number, float) and dtype is not DType.F64:
        for digits in (3, 6, 7, 8, 9):
            if dtype.convert(short := float(f"{number:.{digits}g}")) == number:
                return repr(short)
    return repr(number)


@dataclass
class _Pending:
    """A value whose text is ready, and may still be inlined into its only user."""

    value: Value
    text: str
    origin: str
    is_factor: bool


class NestWriter:
    """Writes one nest or one combiner, and gives its values names that are not in `taken`."""

    def __init__(self, namer: Namer, taken: Collection[str]) -> None:
        self.namer = namer
        self.lines: list[str] = []
        self._fresh = (name for n in itertools.count() if (name := f"v{n}") not in taken)
        self._names: dict[Value, str] = {}
        self._uses: Counter[Value] = Counter()
        self._pending: list[_Pending] = []
        self._inlined: dict[Value, _Pending] = {}
        self._implied: set[object] = set()
        self._indent = ""

    def nest(self, nest: Loop, indent: str) -> list[str]:
        self._implied = _definitions(nest)
        shown = (statement for statement in nest.statements() if statement not in self._implied)
        self._uses.update(x for statement in shown for x in _shown_operands(statement))
        self._indent = indent
        self._loop("parallel", nest)
        return self.lines

    def combiner(self, combiner: Combiner) -> list[str]:
        """The definition, from just after the combiner's name."""
        left, right = (
            {slot: f"{side}{n}" for n, slot in enumerate(slots)}
            for side, slots in (("a", combiner.left), ("b", combiner.right))
        )
        self._names.update([*left.items(), *right.items()])
        parameters = [
            f"{name}: {slot.dtype} = {self._operand(identity, slot.dtype)}"
            for (slot, name), identity in zip(left.items(), combiner.identity, strict=True)
        ]
        self.lines.append(f"({', '.join(parameters)})({', '.join(right.values())}):")
        self._uses.update([*(x for op in combiner.body for x in op.args), *combiner.results])
        self._indent = "  "
        for op in combiner.body:
            self._statement(op)
        self._take(combiner.results, "")
        self._flush()
        self.lines.append(f"  yield {self._operands(combiner.results)}")
        return self.lines

    def _loop(self, word: str, loop: Loop) -> None:
        self._flush()
        axes = ", ".join(f"{axis.name} < {axis.extent}" for axis in loop.axes)
        self.lines.append(f"{self._indent}{word}{' ' * bool(axes)}{axes}:")
        self._indent += "  "
        for statement in loop.body:
            if isinstance(statement, Loop):
                self._loop(_STAGE_WORDS[type(statement)], statement)
            elif statement not in self._implied:
                self._statement(statement)
        self._flush()
        self._indent = self._indent[:-2]

    def _statement(self, statement: Statement) -> None:
        origin = self.namer.origin(getattr(statement, "origin", None))
        # A store's mask is written, and so read, before its value.
        self._take(_shown_operands(statement)[:: -1 if isinstance(statement, Store) else 1], origin)
        if isinstance(statement, Value):
            text, is_factor = self._expression(statement)
            self._pending.append(_Pending(statement, text, origin, is_factor))
            if self._uses[statement] != 1 or len(text) > _LONGEST_INLINED:
                self._flush()
        else:
            self._flush()
            self.lines.append(f"{self._indent}{self._effect(statement)}{origin}")

    def _take(self, used: Sequence[Value], origin: str) -> None:
        """Inline the latest values, so long as reading the text makes them in the same order."""
        for value in reversed(used):
            if self._pending and self._pending[-1].value is value:
                if self._pending[-1].origin == origin:
                    self._inlined[value] = self._pending.pop()
        if any(pending.value is value for pending in self._pending for value in used):
            self._flush()

    def _flush(self) -> None:
        for pending in self._pending:
            name = self._define(pending.value)
            self.lines.append(f"{self._indent}{name} = {pending.text}{pending.origin}")
        self._pending.clear()

    def _define(self, value: Value) -> str:
        name = self._names[value] = next(self._fresh)
        return name

    def _operand(self, value: Value, implied: DType | None = None, factor: bool = False) -> str:
        """A constant needs no type where `implied` is its own. A `factor` binds tightly."""
        if isinstance(value, Const):
            text = number_text(value.value, value.dtype)
            return text if value.dtype is implied else f"{value.dtype}({text})"
        if isinstance(value, Argument):
            return f"{value.dtype}(${value.name})"
        if (inlined := self._inlined.pop(value, None)) is not None:
            return f"({inlined.text})" if factor and not inlined.is_factor else inlined.text
        return self._names.get(value, "undefined")

    def _operands(self, values: Iterable[Value], implied: DType | None = None) -> str:
        return ", ".join([self._operand(value, implied) for value in values])

    def _expression(self, value: Value) -> tuple[str, bool]:
        if isinstance(value, Load):
            return self._element(value), True
        if isinstance(value, IndexValue):
            return f"index({value.index}, {value.dtype})", True
        if isinstance(value, IndexTest):
            return f"{value.index} >= 0", False
        assert isinstance(value, Op)
        op, args = value.op, value.args
        if op == "cast":
            return f"{value.dtype}({self._operands(args)})", True
        if op == "bitcast":
            return f"bitcast({self._operands(args)}, {value.dtype})", True
        alike = args[1:] if op == "select" else args
        implied = next((x.dtype for x in alike if not isinstance(x, Const)), None)
        if op in PREFIX and len(args) == 1:
            return PREFIX[op] + self._operand(args[0], factor=True), False
        if op in INFIX and len(args) == 2:
            return f" {INFIX[op]} ".join([self._operand(x, implied, True) for x in args]), False
        return f"{op}({self._operands(args, implied)})", True

    def _element(self, access: Load | Store) -> str:
        inside = ", ".join(map(str, access.index)) + self._mask(access.mask)
        return f"{self.namer.buffer(access.buffer)}[{inside.lstrip()}]"

    def _mask(self, mask: Value | None) -> str:
        return "" if mask is None else f" if {self._operand(mask)}"

    def _effect(self, statement: Statement) -> str:
        if isinstance(statement, Store):
            sign = "=" if statement.mode == "set" else f"{statement.mode}="
            element = self._element(statement)
            return f"{element} {sign} {self._operand(statement.value, statement.buffer.dtype)}"
        if isinstance(statement, Indirect):
            value = self._operand(statement.value)
            return f"{statement.name} = position({value}, {statement.extent})"
        if isinstance(statement, Check):
            value, subject = self._operand(statement.value), json.dumps(statement.subject)
            limits = f"{statement.low}, {statement.limit}"
            word = "check" if statement.is_index else "require"
            return f"{word}({value}, {limits}, {subject}{self._mask(statement.mask)})"
        if isinstance(statement, (Dot, Attend)):
            return self._node_sum(statement)
        assert isinstance(statement, (Reduce, Scan))
        word = "reduce" if isinstance(statement, Reduce) else "scan"
        call = f"{self.namer.combiner(statement.combiner)}({self._operands(statement.values)})"
        return f"{', '.join(map(self._define, statement.results))} = {word} {call}"

    def _node_sum(self, statement: Dot | Attend) -> str:
        text, total = f"({self._operands(statement.parts[:2])})", statement.results[0].dtype
        if isinstance(statement, Dot) and total is not accumulator(statement.left.dtype):
            text += f" in {total}"
        if statement.bounds is not None:
            text += f" within({self._operands(statement.bounds)})"
        if statement.needed is not None:
            text += f" needs({self._operands([statement.needed])})"
        if isinstance(statement, Attend) and statement.skips_hidden:
            text += " skipping"
        names = ", ".join(map(self._define, statement.results))
        return f"{names} = {'dot' if isinstance(statement, Dot) else 'attend'}{text}"


def _shown_operands(statement: Statement) -> tuple[Value, ...]:
    return statement.parts if isinstance(statement, (Dot, Attend)) else operands(statement)


def _definitions(nest: Loop) -> set[object]:
    """The operations that only define nodes. The parser makes them again."""
    implied: set[object] = set()
    shown: set[Value] = set()
    for statement in reversed(list(nest.statements()) if nest.nodes else []):
        if isinstance(statement, Op) and statement in implied and statement not in shown:
            implied.update(statement.args)
            continue
        implied.discard(statement)
        shown.update(_shown_operands(statement))
        if isinstance(statement, (Dot, Attend)):
            implied.update(statement.values)
    return implied

"""Reads loops, the statements in them, and combiners."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.combiners import Combiner
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.expression_parser import Expressions, Term
from polyfuse.core.ir.index import Axis, Index, Size
from polyfuse.core.ir.kernel import (
    STORE_MODES,
    Attend,
    Bounds,
    Check,
    Dot,
    Loop,
    Reduce,
    Scan,
    Statement,
    Store,
)
from polyfuse.core.ir.migration import old_combiner
from polyfuse.core.ir.nodes import make_attend, make_dot
from polyfuse.core.ir.scalar import Const, Op, Origin, Slot, Value
from polyfuse.core.ir.spelling import STAGES, named_combiner
from polyfuse.core.ir.tokens import Line, is_name


@dataclass
class Definitions:
    """What the outermost lines of a text have defined so far."""

    sizes: dict[str, Size] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    combiners: dict[str, Combiner] = field(default_factory=dict)

    def origin_of(self, line: Line) -> Origin | None:
        """Take the `@number` from the end of a line."""
        if len(line.tokens) < 3 or line.tokens[-2] != "@":
            return None
        if (origin := self.origins.get(line.tokens[-1])) is None:
            line.fail("no `origin` line defines this number", len(line.tokens) - 1)
        del line.tokens[-2:]
        return origin


class NestReader:
    """Reads one nest. A name stays known after its loop ends: scope is the verifier's concern."""

    def __init__(self, definitions: Definitions, buffers: Mapping[str, Buffer]) -> None:
        self.definitions, self.buffers = definitions, buffers
        self.names: dict[str, Term] = {}

    def loop(self, line: Line) -> Loop:
        kind = STAGES.get(line.take(), Loop)
        extents = Expressions(line, self.definitions.sizes, self.names, {}, [], declares=True)

        def axis() -> Axis:
            name = line.name()
            line.expect("<")
            made = Axis(name, extents.index())
            self.names[name] = made.index
            return made

        axes = tuple(line.items(axis, ":"))
        body: list[Statement] = []
        for inner in line.open_block():
            self._statement(inner, body)
        return kind(axes, tuple(body))

    def combiner(self, line: Line) -> Combiner:
        """`name(left: type = identity, ...)(right, ...):`, assignments, and `yield`."""
        name, header = line.name(), self._expressions(line, [])

        def parameter() -> tuple[Slot, Const]:
            label = line.name()
            line.expect(":")
            slot = self.names[label] = Slot(header.dtype())
            line.expect("=")
            identity = header.value(slot.dtype)
            if not isinstance(identity, Const):
                line.fail("an identity must be a number", line.at - 1)
            return slot, identity

        pairs = line.enclosed("()", parameter)
        left, labels = tuple(slot for slot, _ in pairs), line.enclosed("()", line.name)
        if not left or len(labels) != len(left):
            line.fail("a combiner joins two tuples of one length, which is at least 1")
        right = tuple(Slot(slot.dtype) for slot in left)
        self.names.update(zip(labels, right, strict=True))
        if not (lines := line.open_block()):
            line.fail("a combiner must end in `yield`")
        for inner in lines[:-1]:
            self._assignment(self._expressions(inner, []))
            inner.finish()
        last = lines[-1]
        last.expect("yield")
        dtypes, reader = iter([slot.dtype for slot in left]), self._expressions(last, [])
        results = last.items(lambda: reader.value(next(dtypes, None)), "")
        last.finish()
        return Combiner(name, left, right, tuple(results), tuple(first for _, first in pairs))

    def _expressions(self, line: Line, body: list[Statement]) -> Expressions:
        origin = self.definitions.origin_of(line)
        return Expressions(line, self.definitions.sizes, self.names, self.buffers, body, origin)

    def _statement(self, line: Line, body: list[Statement]) -> None:
        if line.peek(1) not in ("[", "=", ",") and line.peek() in (*STAGES, "parallel"):
            body.append(self.loop(line))
            return
        reader = self._expressions(line, body)
        if line.peek(1) == "[":
            body.append(_store(reader))
        elif line.peek() in ("check", "require") and line.peek(1) == "(":
            body.append(_check(reader))
        else:
            self._assignment(reader)
        line.finish()

    def _assignment(self, reader: Expressions) -> None:
        line = reader.line
        names = line.items(line.name)
        line.expect("=")
        if line.peek() in ("reduce", "scan") and is_name(line.peek(1)):
            terms: tuple[Term, ...] = self._reduce_or_scan(reader)
        elif line.peek() in ("dot", "attend") and line.peek(1) == "(":
            terms = _node_sum(reader)[: len(names)]
        else:
            reader.position_name = names[0] if line.peek() == "position" else ""
            terms = (reader.term(),)
        if len(names) != len(terms):
            line.fail(f"{len(terms)} values cannot be given {len(names)} names", 0)
        self.names.update(zip(names, terms, strict=True))

    def _reduce_or_scan(self, reader: Expressions) -> tuple[Slot, ...]:
        line = reader.line
        kind = Reduce if line.take() == "reduce" else Scan
        at, name = line.at, line.name()
        terms = line.enclosed("()", reader.term)
        combiner = self.definitions.combiners.get(name)
        # A number among the values takes the combiner's type, or else that of the first value.
        wanted = dict(enumerate(combiner.dtypes)) if combiner else {}
        values: list[Value] = []
        for n, term in enumerate(terms):
            follows = values[0].dtype if values and not isinstance(term, Index) else None
            values.append(reader.typed(term, wanted.get(n, follows), at))
        dtypes = [value.dtype for value in values]
        combiner = combiner or (named_combiner(name, dtypes) if dtypes else None)
        combiner = combiner or (old_combiner(name, dtypes[0]) if dtypes else None)
        if combiner is None:
            line.fail(f"there is no combiner {name!r} for {dtypes}", at)
        results = tuple(Slot(dtype) for dtype in combiner.dtypes)
        reader.body.append(kind(combiner, tuple(values), results, reader.origin))
        return results


def _node_sum(reader: Expressions) -> tuple[Slot, ...]:
    """`dot(left, right)` or `attend(score, value)`, and then its clauses."""
    line = reader.line
    at, is_dot = line.at, line.take() == "dot"
    first, second = _values(reader, 2)
    total = reader.dtype() if is_dot and line.accept("in") else None
    bounds = Bounds(*_values(reader, 3)) if line.accept("within") else None
    needed = _values(reader, 1)[0] if line.accept("needs") else None
    try:
        if is_dot:
            made: Dot | Attend = make_dot(first, second, total, bounds, reader.origin, needed)
        else:
            made = make_attend(
                first, second, bounds, line.accept("skipping"), reader.origin, needed
            )
    except InvalidIR as error:
        line.fail(str(error), at)
    known: set[Value] = set(made.parts)

    def define(value: Value) -> None:
        if isinstance(value, Op) and value not in known and not _is_within(value, made.parts):
            known.add(value)
            for operand in value.args:
                define(operand)
            reader.body.append(value)

    for value in made.values:
        define(value)
    reader.body.append(made)
    return made.results


def _is_within(value: Value, parts: Sequence[Value], depth: int = 2) -> bool:
    """Whether a part is a cast of the value. A definition may see through such casts."""
    casts = [x.args[0] for x in parts if isinstance(x, Op) and x.op == "cast"]
    return any(x is value for x in casts) or (depth > 0 and _is_within(value, casts, depth - 1))


def _values(reader: Expressions, count: int) -> list[Value]:
    """A number or an index among them takes the type of the first that is neither."""
    at, terms = reader.line.at, reader.line.enclosed("()", reader.term)
    if len(terms) != count:
        reader.line.fail(f"{count} operands are needed here, not {len(terms)}", at)
    dtype = next((term.dtype for term in terms if isinstance(term, Value)), None)
    return [x if isinstance(x, Value) else reader.typed(x, dtype, at) for x in terms]


def _store(reader: Expressions) -> Store:
    line = reader.line
    buffer, index, mask = reader.element()
    mode = line.take() if line.peek() in STORE_MODES else "set"
    line.expect("=")
    value = reader.value(buffer.dtype)
    return Store(buffer, index, value, mask, mode, buffer.address(index), reader.origin)


def _check(reader: Expressions) -> Check:
    line = reader.line
    is_index = line.take() == "check"
    line.expect("(")
    value = reader.value(DType.I64)
    line.expect(",")
    low = reader.index()
    line.expect(",")
    limit = reader.index()
    line.expect(",")
    subject = line.string()
    mask = reader.value(DType.BOOL) if line.accept("if") else None
    line.expect(")")
    return Check(value, low, limit, mask, subject, reader.origin, is_index)

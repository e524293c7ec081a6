"""Attention: a C++ routine does the matmuls and the softmax; scores and epilogue are generated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from polyfuse.sdk import (
    Attend,
    Axis,
    BlockAttention,
    Dot,
    DType,
    Index,
    Indirect,
    Load,
    Op,
    SourceWriter,
    Statement,
    Value,
    WeightedSum,
    as_index,
    product,
    select,
    unmasked,
)
from polyfuse.targets.cpu.expressions import parameter_name, scalar_index, splat
from polyfuse.targets.cpu.lanes import Lanes
from polyfuse.targets.cpu.matmuls import (
    MULTIPLIED,
    define_axes,
    plain_statements,
    start_of,
    write_run,
)
from polyfuse.targets.cpu.statements import Place, StatementWriter
from polyfuse.targets.cpu.units import FMA, Unit, unit_for

_MOST_PRODUCTS, _MOST_SUMS = 3, 2  # as in attention.h
FEW_QUERIES = 8  # are multiplied with keys and values where those lie


def fits_routine(a: BlockAttention) -> bool:
    is_small = len(a.products) <= _MOST_PRODUCTS and len(a.sums) <= _MOST_SUMS
    return is_small and all(operand.dtype in MULTIPLIED for operand in a.operands)


def unit_of(a: BlockAttention, units: tuple[Unit, ...]) -> Unit:
    is_bf16 = all(operand.dtype is DType.BF16 for operand in a.operands)
    is_packed = a.queries.interval[1] > FEW_QUERIES
    return (unit_for(DType.BF16, units) if is_bf16 and is_packed else None) or FMA


def steps_of(operand: Value, line: Axis | None, along: Axis) -> tuple[Index, Index] | None:
    """From line to line and along one, if the operand is a plain load that moves evenly."""
    if not isinstance(operand, Load) or operand.mask is not None:
        return None
    address = operand.address
    if any(isinstance(symbol, Indirect) for symbol in address.symbols):
        return None
    down, across = as_index(0) if line is None else address.stride(line), address.stride(along)
    return None if down is None or across is None else (down, across)


class AttentionWriter:
    """Writes the functions that the routine calls. `unpacking` defines the kernel's parameters.

    `states` is the load of a row's first `BlockStates`, with the rows that share those.
    """

    def __init__(
        self,
        out: SourceWriter,
        attention: BlockAttention,
        unpacking: str,
        machine: tuple[int, bool],
        states: tuple[Load, int] | None,
    ) -> None:
        self.out, self.attention, self.unpacking = out, attention, unpacking
        self._machine, self._states = machine, states
        self._queries = [] if attention.query is None else [attention.query]

    def write(self, unit: Unit) -> None:
        """Write the routine's callbacks, and the entry point `run`."""
        a = self.attention
        operands: dict[str, list[tuple[Value, Axis | None, Axis]]] = {
            "queries": [(x.queries, a.query, x.depth) for x in a.products],
            "keys": [(x.keys, a.key, x.depth) for x in a.products],
            "values": [
                (x.values, a.key, a.column) for x in a.sums if x.values is not None and a.column
            ],
        }
        described = [
            _braced([self._lines(f"{name}{n}", *operand) for n, operand in enumerate(some)])
            for name, some in operands.items()
        ]
        with self._function("void operands", ", ".join(f"const void** {x}" for x in operands)):
            for name, some in operands.items():
                for number, (operand, line, along) in enumerate(some):
                    if isinstance(operand, Load) and steps_of(operand, line, along):
                        start = start_of(operand, [along, line or along])
                        self.out.line(f"{name}[{number}] = {start};")
        scores = [self._write_score("score", a)] * 2
        if self._states is not None:
            scores[1] = self._write_score("unmasked_score", unmasked(a))
        self._write_finish()
        extents = product(axis.extent for axis in a.batches), a.queries, a.key.extent
        facts = len(a.products), len(a.sums), a.attend is not None, a.sums[0].factor is not None
        fields = [*map(scalar_index, extents), *(str(fact).lower() for fact in facts), *described]
        fields += ["operands", *self._write_states(), _braced(scores), "finish"]
        write_run(self.out, self.unpacking, f"attend<Unit::{unit.name}>", fields)

    @contextmanager
    def _function(self, name: str, parameters: str) -> Iterator[None]:
        opening = f"static {name}(const Word* arguments, i64 batch, {parameters}) {{"
        with self.out.block(opening, "}\n"):
            self.out.line(self.unpacking)
            define_axes(self.out, self.attention.batches, "batch")
            yield

    @contextmanager
    def _each(self, axes: Sequence[Axis], lines: str, advance: str) -> Iterator[None]:
        opening = f"for (i64 line = {lines}.first; line < {lines}.last(); ++line, {advance}) {{"
        with self.out.block(opening, "}"):
            define_axes(self.out, axes, "line")
            yield

    @contextmanager
    def _sweep(
        self,
        body: Sequence[Statement],
        lanes: Lanes,
        bounds: str,
        given: Sequence[tuple[Value, str]],
    ) -> Iterator[StatementWriter]:
        """Write the statements in a loop along the lanes, and those that do not vary before it."""
        statements = plain_statements(self.out)
        for statement in (s for s in body if not lanes.varies(s)):
            statements.write(statement, lanes)
        opening = f"[&](i64 {lanes.axis}, auto where) PF_LAMBDA {{"
        with self.out.block(f"sweep<{lanes.count}, true>({bounds}, {opening}", "});"):
            for value, text in given:
                self.out.line(f"const auto {statements.name(value)} = {text};")
            for statement in filter(lanes.varies, body):
                statements.write(statement, lanes)
            yield statements

    def _lines(self, name: str, operand: Value, line: Axis | None, along: Axis) -> str:
        """The operand's `Lines`, after any function that they need."""
        length = scalar_index(along.extent)
        if (steps := steps_of(operand, line, along)) is not None:
            return _braced([length, *map(scalar_index, steps), f"Format::{operand.dtype}"])
        wide = operand.to(DType.F32)
        body = _with(self.attention.body_of([operand]), wide)
        lanes = Lanes(body, along, *self._machine)
        with self._function(f"void {name}", "Range lines, f32* to, i64 stride"):
            with self._each([line] if line else [], "lines", "to += stride"):
                with self._sweep(body, lanes, f"0, {length}", []) as statements:
                    self.out.line(f"store(to + {along}, {statements.vector(wide, lanes)}, where);")
        return _braced([length, "0", "1", "Format::f32", name])

    def _write_states(self) -> list[str]:
        if self._states is None:
            return ["nullptr", "0"]
        first, height = self._states
        with self._function("const u8* states", "i64 row"):
            define_axes(self.out, self._queries, "row")
            self.out.line(f"return {Place(parameter_name(first.buffer), first.address).pointer()};")
        return ["states", str(height)]

    def _write_score(self, name: str, a: BlockAttention) -> str:
        planes = [*map(_weight, a.sums), *(x.factor for x in a.sums if x.factor is not None)]
        weights = [x.weight for x in a.sums]
        body = _with(a.body_of([*a.scoring, *weights, *planes]), *planes)
        dots = [s for inner in a.stage.stages for s in inner.body if isinstance(s, Dot)]
        lanes = Lanes([*dots, *body], a.key, *self._machine)

        def place(number: int) -> str:
            return f"scores.data + {number} * scores.gap + ({a.key} - keys.first)"

        given = [
            (x.result, f"load<{lanes.count}>({place(n)}, where)") for n, x in enumerate(a.products)
        ]
        with self._function(f"void {name}", "Range rows, Range keys, Planes scores"):
            with self._each(self._queries, "rows", "scores.data += scores.stride"):
                with self._sweep(body, lanes, "keys.first, keys.last()", given) as statements:
                    for number, value in enumerate(planes):
                        self.out.line(
                            f"store({place(number)}, {statements.vector(value, lanes)}, where);"
                        )
        return name

    def _write_finish(self) -> None:
        a = self.attention
        rest = [statement for statement in a.nest.body if statement is not a.stage]
        column = a.column or Axis("column", 1)
        lanes = Lanes([*(x.statement for x in a.sums), *rest], column, *self._machine)
        given = [
            (
                x.statement.results[0],
                f"load<{lanes.count}>(sums.data + {n} * sums.gap + {column}, where)",
            )
            for n, x in enumerate(a.sums)
        ]
        if a.attend is not None:
            parts = (f"found[line - rows.first].{x}" for x in ("log_sum_exp", "top", "total"))
            given += zip(a.attend.results[1:], (splat(x, lanes.count) for x in parts), strict=True)
        with self._function("void finish", "Range rows, const Softmax* found, Planes sums"):
            with self._each(self._queries, "rows", "sums.data += sums.stride"):
                with self._sweep(rest, lanes, f"0, {scalar_index(column.extent)}", given):
                    pass


def _weight(term: WeightedSum) -> Value:
    """As an f32, which the routine rounds if it must, and with nothing outside the bounds."""
    weight, is_score = term.weight, isinstance(term.statement, Attend)
    is_rounded = isinstance(weight, Op) and weight.op == "cast" and weight.dtype.is_half
    wide = weight.args[0] if isinstance(weight, Op) and is_rounded else weight.to(DType.F32)
    outside = DType.F32.lowest if is_score else 0
    return wide if term.counts is None else select(term.counts, wide, outside)


def _with(body: Sequence[Statement], *values: Value) -> list[Statement]:
    """The statements, and after them any new operations that these values are made with."""
    found = dict.fromkeys(body)

    def add(value: Value) -> None:
        if isinstance(value, Op) and value not in found:
            for argument in value.args:
                add(argument)
            found[value] = None

    for value in values:
        add(value)
    return list(found)


def _braced(fields: Sequence[str]) -> str:
    return "{" + ", ".join(fields) + "}"

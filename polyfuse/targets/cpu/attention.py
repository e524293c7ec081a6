"""Attention: a C++ routine does the matmuls and the softmax; scores and epilogue are generated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from polyfuse.sdk import (
    Axis,
    Load,
    SourceWriter,
    Statement,
    StridedAttention,
    as_index,
    dependencies,
    needed_for,
    product,
)
from polyfuse.targets.cpu.expressions import scalar_index, splat
from polyfuse.targets.cpu.lanes import Lanes
from polyfuse.targets.cpu.matmuls import (
    define_axes,
    formats,
    plain_statements,
    start_of,
    write_run,
)


class AttentionWriter:
    """Writes the functions that the routine calls. `unpacking` defines the kernel's parameters."""

    def __init__(
        self,
        out: SourceWriter,
        attention: StridedAttention,
        unpacking: str,
        machine: tuple[int, bool],
    ) -> None:
        self.out, self.attention, self.unpacking = out, attention, unpacking
        self._machine = machine
        self._queries = [] if attention.query is None else [attention.query]
        self._scalars = Lanes((), None, *machine)

    def write(self) -> None:
        """Write the routine's callbacks, and the entry point `run`."""
        a = self.attention
        moving = [*self._queries, a.key, a.depth, a.column]
        with self._function("void operands", "const void** starts"):
            for number, operand in enumerate((a.q, a.k, a.v)):
                self.out.line(f"starts[{number}] = {start_of(operand, moving)};")
        self._write_window()
        self._write_score()
        self._write_finish()
        extents = [product(axis.extent for axis in axes) for axes in (a.batches, self._queries)]
        extents += [axis.extent for axis in (a.key, a.depth, a.column)]
        pairs = (a.q, a.query), (a.q, a.depth), (a.k, a.key), (a.k, a.depth)
        steps = [_step(*pair) for pair in (*pairs, (a.v, a.key), (a.v, a.column))]
        functions = ["operands", "window" if a.window else "nullptr", "score", "finish"]
        fields = [*map(scalar_index, extents), *steps, *formats(a.q, a.k, a.v), *functions]
        write_run(self.out, self.unpacking, "attend", fields)

    @contextmanager
    def _function(self, name: str, parameters: str) -> Iterator[None]:
        opening = f"static {name}(const Word* arguments, i64 batch, {parameters}) {{"
        with self.out.block(opening, "}\n"):
            self.out.line(self.unpacking)
            define_axes(self.out, self.attention.batches, "batch")
            yield

    @contextmanager
    def _rows(self, advance: str = "") -> Iterator[None]:
        with self.out.block(
            f"for (i64 row = rows.first; row < rows.last(); ++row{advance}) {{", "}"
        ):
            define_axes(self.out, self._queries, "row")
            yield

    def _write_window(self) -> None:
        if (window := self.attention.window) is None:
            return
        statements = plain_statements(self.out)
        with self._function("Range window", "Range rows"):
            self.out.line(f"i64 first = {scalar_index(self.attention.key.extent)}, limit = 0;")
            with self._rows():
                for statement in needed_for(window, self.attention.nest.body):
                    statements.write(statement, self._scalars)
                first, limit = map(statements.name, window)
                self.out.line(
                    f"first = smaller<i64>(first, {first}), limit = larger<i64>(limit, {limit});"
                )
            self.out.line("return {first, limit - first};")

    def _write_score(self) -> None:
        out, a, statements = self.out, self.attention, plain_statements(self.out)
        score = a.score
        needs = [score, *(value for statement in a.scoring for value in dependencies(statement))]
        lanes = Lanes([a.dot, *a.scoring], a.key, *self._machine)
        with self._function("void score", "Range rows, Range keys, f32* scores, i64 stride"):
            with self._rows(", scores += stride"):
                for statement in needed_for(needs, a.nest.body):
                    statements.write(statement, self._scalars)
                with self._sweep(lanes, "keys.first, keys.last()"):
                    place = f"scores + ({a.key} - keys.first)"
                    name = statements.name(a.dot.results[0])
                    out.line(f"const auto {name} = load<{lanes.count}>({place}, where);")
                    for statement in a.scoring:
                        statements.write(statement, lanes)
                    out.line(f"store({place}, {statements.vector(score, lanes)}, where);")

    def _write_finish(self) -> None:
        out, a, statements = self.out, self.attention, plain_statements(self.out)
        rest: Sequence[Statement] = [s for s in a.nest.body if s is not a.stage]
        lanes = Lanes([a.attend, *rest], a.column, *self._machine)
        parameters = "Range rows, const Softmax* found, const f32* means, i64 stride"
        with self._function("void finish", parameters), self._rows(", means += stride"):
            with self._sweep(lanes, f"0, {scalar_index(a.column.extent)}"):
                parts = [f"found[row - rows.first].{x}" for x in ("log_sum_exp", "top", "total")]
                results = [f"load<{lanes.count}>(means + {a.column}, where)"]
                results += [splat(part, lanes.count) for part in parts]
                for result, text in zip(a.attend.results, results, strict=True):
                    out.line(f"const auto {statements.name(result)} = {text};")
                for statement in rest:
                    statements.write(statement, lanes)

    @contextmanager
    def _sweep(self, lanes: Lanes, bounds: str) -> Iterator[None]:
        body = f"[&](i64 {lanes.axis}, auto where) PF_LAMBDA {{"
        with self.out.block(f"sweep<{lanes.count}, true>({bounds}, {body}", "});"):
            yield


def _step(operand: Load, axis: Axis | None) -> str:
    step = None if axis is None else operand.address.stride(axis)
    return scalar_index(as_index(0) if step is None else step)

"""Writing loops: plain ones, those that a team of threads shares, and vector loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from polyfuse.sdk import Axis, SourceWriter, access
from polyfuse.targets.cpu.expressions import grouped, scalar_index
from polyfuse.targets.cpu.lanes import Lanes


@dataclass(frozen=True)
class Level:
    """A loop over the steps of an axis or, if `block` is given, over blocks of that many steps.

    A loop over blocks defines the variables `first` and `last`.
    """

    axis: Axis
    block: int | str | None = None

    @property
    def count(self) -> str:
        extent = self.axis.extent
        if self.block is None:
            return scalar_index(extent)
        if isinstance(self.block, int) and extent.static is not None:
            return str(-(-extent.static // self.block))
        return f"blocks({scalar_index(extent)}, {self.block})"

    @property
    def variable(self) -> str:
        return self.axis.name + ("" if self.block is None else "_block")

    @property
    def first(self) -> str:
        return f"{self.axis}_first"

    @property
    def last(self) -> str:
        return f"{self.axis}_last"

    def define_range(self, out: SourceWriter) -> None:
        if self.block is None:
            return
        extent, end = self.axis.extent, f"{self.first} + {self.block}"
        if not isinstance(self.block, int) or access.divisor(extent) % self.block:
            end = f"min<i64>({end}, {scalar_index(extent)})"
        out.line(f"const i64 {self.first} = {self.variable} * {self.block}, {self.last} = {end};")


def task_count(levels: Sequence[Level]) -> str:
    counts = [grouped(x.axis.extent) if x.block is None else x.count for x in levels]
    return " * ".join(["i64(1)", *counts])


@contextmanager
def plain_loops(out: SourceWriter, levels: Sequence[Level], unroll: bool = False) -> Iterator[None]:
    with ExitStack() as loops:
        for level in levels:
            if unroll:
                out.line(f"#pragma GCC unroll {level.count}")
            name = level.variable
            opening = f"for (i64 {name} = 0; {name} < {level.count}; ++{name}) {{"
            loops.enter_context(out.block(opening, "}"))
            level.define_range(out)
        yield


@contextmanager
def steps_of_block(out: SourceWriter, blocks: Level) -> Iterator[None]:
    """A plain loop over the current block, unrolled if all blocks are whole."""
    axis, size = blocks.axis, blocks.block
    if isinstance(size, int) and access.divisor(axis.extent) % size == 0:
        out.line(f"#pragma GCC unroll {size}")
    with out.block(f"for (i64 {axis} = {blocks.first}; {axis} < {blocks.last}; ++{axis}) {{", "}"):
        yield


@contextmanager
def shared_loops(out: SourceWriter, levels: Sequence[Level], team: str) -> Iterator[None]:
    """One thread's share of the loops. If there are none, the first thread has the only task."""
    if not levels:
        with out.block(f"if ({team}.rank == 0) {{", "}"):
            yield
        return
    walk = f"{levels[0].axis}_walk"
    counts = ", ".join(level.count for level in levels)
    start = f"Walk<{len(levels)}> {walk}({team}, {counts})"
    with out.block(f"for ({start}; {walk}.more(); {walk}.next()) {{", "}"):
        coordinates = (f"{level.variable} = {walk}.at[{n}]" for n, level in enumerate(levels))
        out.line(f"const i64 {', '.join(coordinates)};")
        for level in levels:
            level.define_range(out)
        yield


@contextmanager
def sweep(
    out: SourceWriter,
    lanes: Lanes,
    blocks: Level | None,
    unroll_factor: int = 1,
    aligned_row: str | None = None,
) -> Iterator[None]:
    """The vector loop, over the current one of `blocks` or else over the whole axis.

    Each step of it takes `unroll_factor` vectors, or else one that is aligned in `aligned_row`.
    """
    axis = lanes.axis
    if axis is None:
        yield
        return
    bounds = f"{blocks.first}, {blocks.last}" if blocks else f"0, {scalar_index(axis.extent)}"
    ragged = "true" if access.divisor(axis.extent) % lanes.count else "false"
    body = f"[&](i64 {axis}, auto where) PF_LAMBDA {{"
    unrolling = f", {unroll_factor}" * (unroll_factor > 1)
    opening = f"sweep<{lanes.count}, {ragged}{unrolling}>("
    if aligned_row is not None:
        opening = f"sweep_aligned<{lanes.count}>({aligned_row}, "
    with out.block(f"{opening}{bounds}, {body}", "});"):
        yield

"""Seeded random kernels. Every operation in them has one right answer, so all bits must agree."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from polyfuse.core.errors import InvalidIR
from polyfuse.core.target.interface import Source
from polyfuse_conformance.bench import Bench, Case, Wrong
from polyfuse_conformance.ir.harness import KernelTest, kernel_text
from polyfuse_conformance.records import Settings
from polyfuse_conformance.shrinking import shrink

_QUICK_SEEDS = 16
_EXTENTS = (2, 3, 4, 5, 7, 8, 15, 16, 17, 31, 32, 33, 64, 77, 129, 256, 300)
_MOST_POINTS = 6000
_LOCAL_ELEMENTS = 300
# Adding 0.0 settles the sign of a zero that min and max leave open.
_FORMS = {
    "f32": (
        *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} / {b}", "-{a}", "abs({a})", "floor({a})"),
        *("round({a})", "sqrt(abs({a}))", "max({a}, {b}) + 0.0", "min({a}, 0.25) + 0.0"),
        *("{a} * {b} + {a}", "{a} * 3.0 - 0.1"),
    ),
    "bool": ("{a} & {b}", "{a} | {b}", "{a} ^ {b}", "~{a}", "{a} == {b}"),
}
_INTEGER_FORMS = (
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} / {b}", "{a} % {b}", "{a} / 3", "{a} % 7"),
    *("{a} & {b}", "{a} ^ {b}", "~{a}", "-{a}", "abs({a})", "min({a}, {b})", "max({a}, 5)"),
    *("{a} << ({b} & 15)", "{a} >> ({b} & 127)"),
)
Axes = Sequence[tuple[str, int]]


def cases(settings: Settings) -> Iterator[Case]:
    for seed in settings.seeds("ir/random/", settings.kernels):
        yield Case(
            f"ir/random/{seed}", partial(_run, seed), seed < _QUICK_SEEDS, partial(_sources, seed)
        )


def _sources(seed: int, bench: Bench) -> list[Source]:
    return _Generator(seed, bench).test().sources(bench)


def _run(seed: int, bench: Bench) -> None:
    test = _Generator(seed, bench).test()

    def failure(text: str) -> Wrong | None:
        try:
            replace(test, text=text).run(bench)
        except Wrong as wrong:
            return wrong
        return None

    def still_fails(text: str) -> bool:
        try:
            return failure(text) is not None
        except InvalidIR:
            return False

    if (first := failure(test.text)) is not None:
        raise failure(shrink(test.text, still_fails, bench.settings.timeout / 10)) or first


class _Generator:
    """Writes one kernel, with only the types and features that the target claims."""

    def __init__(self, seed: int, bench: Bench) -> None:
        self.random = random.Random(seed)
        self.able = bench.capabilities
        self.claimed = {str(dtype) for dtype in self.able.dtypes}
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.locals: list[str] = []
        self.lines: list[str] = []
        self.values: list[tuple[str, str]] = []
        self.spelt: dict[str, str] = {}
        self.sizes: dict[str, int] = {}
        self.count = 0

    def test(self) -> KernelTest:
        stages = self.random.choice((0, 0, 1, 1, 1, 2, 3))
        room = self.random.choice((40, 400)) if stages else _MOST_POINTS
        rows = self._axes("i", self.random.choice((0, 1, 1, 2, 2, 3)), room)
        self._open("parallel", rows, 0)
        self._statements(rows, 1)
        inner: Axes = []
        kept = None
        for _ in range(stages):
            if not inner or self.random.random() < 0.3:
                room = _MOST_POINTS // math.prod(extent for _, extent in rows)
                inner, kept = self._axes("j", self.random.choice((1, 1, 2)), room), None
            kept = self._stage(rows, inner, kept)
            self._statements(rows, 1)
        self._store(rows, 1)
        inputs = ", ".join([*self.inputs, *self.sizes])
        text = kernel_text(inputs, ", ".join(self.outputs), "\n".join(self.locals + self.lines))
        text = "".join(f"size {n} >= 2 hint {value}\n" for n, value in self.sizes.items()) + text
        return KernelTest(text, [self.sizes], general=self.random.random() < 0.2)

    def _axes(self, prefix: str, count: int, room: int) -> Axes:
        axes = []
        for _ in range(count):
            extent = self.random.choice([n for n in _EXTENTS if n <= max(room, 2)])
            room //= extent
            name = self._fresh(prefix)
            self.spelt[name] = str(extent)
            if self.random.random() < 0.25:
                self.spelt[name] = self._fresh("n")
                self.sizes[self.spelt[name]] = extent
            axes.append((name, extent))
        return axes

    def _fresh(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def _write(self, depth: int, line: str) -> None:
        self.lines.append("  " * depth + line)

    def _open(self, word: str, axes: Axes, depth: int) -> None:
        self._write(depth, f"{word} {', '.join(f'{x} < {self.spelt[x]}' for x, _ in axes)}:")

    def _define(self, depth: int, expression: str, dtype: str) -> str:
        name = self._fresh("v")
        self._write(depth, f"{name} = {expression}")
        self.values.append((name, dtype))
        return name

    def _dtype(self, *choices: str) -> str:
        choices = choices or ("f32", "f32", "f32", "i32", "i64", "bool", "i8", "u8", "i16")
        dtype = self.random.choice(choices)
        return dtype if dtype in self.claimed else choices[0]

    def _value(self, dtype: str) -> str:
        """A recent value, converted to `dtype` in a way that is defined for every value."""
        name, source = self.random.choice(self.values[-5:])
        if source == dtype:
            return name
        if dtype == "bool":
            return f"({name} < 1)"
        if source == "f32":
            return f"{dtype}(select(abs({name}) < 30, abs({name}) * 4, 7))"
        return f"{dtype}({name})"

    def _statements(self, axes: Axes, depth: int) -> None:
        for _ in range(self.random.randint(1, 2)):
            self._load(axes, depth)
        for _ in range(self.random.randint(0, 4)):
            dtype, kind = self._dtype(), self.random.random()
            a, b = self._value(dtype), self._value(dtype)
            if kind < 0.15:
                self._define(depth, f"select({self._value('bool')}, {a}, {b})", dtype)
            elif kind < 0.25 and dtype != "bool":
                self._define(depth, f"{a} {self.random.choice(('<', '<=', '!='))} {b}", "bool")
            elif kind < 0.35 and axes:
                self._define(depth, f"i64({self._coordinate(axes)[0]} - 9)", "i64")
            else:
                form = self.random.choice(_FORMS.get(dtype, _INTEGER_FORMS))
                self._define(depth, form.format(a=a, b=b), dtype)

    def _coordinate(self, axes: Axes) -> tuple[str, str]:
        """An index, and an extent that holds it."""
        axis = self.random.choice(axes)[0]
        n, other = self.spelt[axis], self.random.choice(axes)[0]
        return self.random.choice(
            (
                (f"{n} - 1 - {axis}", n),
                (f"2 * {axis} + 1", f"2 * {n}"),
                (f"{axis} // 3", n),
                (f"({axis} - 5) % {n}", n),
                (f"{axis} + {other}", f"{n} + {self.spelt[other]}"),
                (f"min({axis} + 2, {n} - 1)", n),
                (f"({axis} * 7 + {other}) % 5", "5"),
            )
        )

    def _load(self, axes: Axes, depth: int) -> None:
        parts = [(x, self.spelt[x]) for x, _ in axes if self.random.random() < 0.85]
        if self.random.random() < 0.3:
            self.random.shuffle(parts)
        mask, kind = "", self.random.random()
        if kind < 0.25 and parts:
            parts[self.random.randrange(len(parts))] = self._coordinate(axes)
        elif kind < 0.4 and parts:
            axis, extent = parts.pop()
            parts.append((f"{axis} - 2", extent))
            mask = f" if {axis} >= 2"
        elif kind < 0.5 and self.values:
            position = f"position({self._value('i32')} % 9, 7)"
            parts[self.random.choice((slice(0, 1), slice(-1, None)))] = [(position, "7")]
        elif kind < 0.55 and self.values:
            mask = f" if {self._value('bool')}"
        name, dtype = self._fresh("x"), self._dtype()
        stored = self._dtype("f32", "f32", "f16", "bf16") if dtype == "f32" else dtype
        self.inputs.append(f"{name}: {stored}[{', '.join(extent for _, extent in parts)}]")
        self._define(depth, f"{dtype}({name}[{', '.join(x for x, _ in parts)}{mask}])", dtype)

    def _store(self, axes: Axes, depth: int) -> None:
        order = [axis for axis, _ in axes]
        if self.random.random() < 0.2:
            self.random.shuffle(order)
        for value, dtype in self.values[-self.random.randint(1, 3) :]:
            name = self._fresh("y")
            stored = self._dtype("f32", "f32", "f16", "bf16") if dtype == "f32" else dtype
            mask = f" if {self._value('bool')}" if self.random.random() < 0.15 else ""
            self.outputs.append(f"{name}: {stored}[{', '.join(self.spelt[x] for x in order)}]")
            self._write(depth, f"{name}[{', '.join(order)}{mask}] = {stored}({value})")

    def _stage(
        self, rows: Axes, inner: Axes, kept: tuple[str, str] | None
    ) -> tuple[str, str] | None:
        """Writes a stage. `kept`, and the result, are an element of a local array and its type."""
        outer, axes = list(self.values), [*rows, *inner]
        self._open("for", inner, 1)
        if kept is not None:
            self._define(2, *kept)
        self._statements(axes, 2)
        kind = self.random.choice(("reduce", "reduce", "reduce", "scan", ""))
        if kind == "scan" and len(inner) == 1:
            self.values += self._reduce_or_scan(kind, inner)
        elif kind == "reduce":
            for _ in range(self.random.randint(1, 2)):
                outer += self._reduce_or_scan(kind, inner)
        if kind != "reduce" or self.random.random() < 0.3:
            self._store(axes, 2)
        (axis, extent), (value, dtype) = inner[0], self.values[-1]
        fits = 8 * _LOCAL_ELEMENTS * (len(self.locals) + 1) <= self.able.local_bytes
        if self.random.random() < 0.7 and fits and len(inner) == 1 and self.spelt[axis].isdigit():
            name = self._fresh("kept")
            self.locals.append(f"local {name}: {dtype}[{extent}]")
            self._write(2, f"{name}[{axis}] = {value}")
            kept = f"{name}[{axis}]", dtype
        self.values = outer
        return kept

    def _reduce_or_scan(self, kind: str, inner: Axes) -> list[tuple[str, str]]:
        dtype, name = self._dtype("f32", "f32", "i32", "i64", "bool"), self._fresh("v")
        choices = ("and", "or") if dtype == "bool" else ("add", "add", "min", "max", "argmax")
        combiner, value = self.random.choice(choices), self._value(dtype)
        if dtype == "f32":
            # Sums of small whole numbers are exact in any order.
            value = f"f32({self._value('i32')} % 100)" if combiner == "add" else f"{value} + 0.0"
        if combiner != "argmax":
            self._write(2, f"{name} = {kind} {combiner}({value})")
            return [(name, dtype)]
        at, position = self._fresh("v"), " + ".join(axis for axis, _ in inner)
        self._write(2, f"{name}, {at} = {kind} argmax({value}, {position})")
        return [(name, dtype), (at, "i64")]

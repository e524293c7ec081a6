"""Reductions and scans: the C++ struct for each combiner's state, and special cases of joins."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from polyfuse.sdk import (
    Axis,
    Combiner,
    Const,
    DType,
    Index,
    IndexValue,
    Reduce,
    Scan,
    SourceWriter,
    Value,
    idioms,
    nonnegative,
    select,
)
from polyfuse.targets.cpu.expressions import literal, operation, splat, value_type


class StateTypes:
    """The `State` structs of one kernel; reductions.h says what they must offer."""

    def __init__(self) -> None:
        self._names: dict[tuple[Combiner, Combiner, int], str] = {}

    def name(self, combiner: Combiner, lanes: int, step: Combiner | None = None) -> str:
        key = combiner, step or combiner, lanes
        return self._names.setdefault(key, f"State{len(self._names)}")

    def write(self, out: SourceWriter) -> None:
        for (combiner, step, lanes), name in self._names.items():
            out.comment(combiner.name)
            with out.block(f"struct {name} {{", "};\n"):
                _write_members(out, name, combiner, step, lanes)


def _write_members(
    out: SourceWriter, name: str, combiner: Combiner, step: Combiner, lanes: int
) -> None:
    out.line(f"static constexpr int LANES = {lanes}, PLAIN = {int(len(combiner.body) == 1)};")
    for number, dtype in enumerate(combiner.dtypes):
        out.line(f"{value_type(dtype, lanes)} s{number};")
    identity = ", ".join(splat(literal(x), lanes) for x in combiner.identity)
    out.line(f"static PF_INLINE {name} identity() {{ return {{{identity}}}; }}")
    with out.block(f"PF_INLINE {name} join({name} b) const {{", "}"):
        _write_join(out, combiner, lanes)
    with out.block(f"PF_INLINE {name} step({name} b) const {{", "}"):
        if step is combiner:
            out.line("return join(b);")
        else:
            _write_join(out, step, lanes)
    pairs = ", ".join(f"f(s{n}, b.s{n})" for n in range(len(combiner.dtypes)))
    with out.block(f"template <class F> PF_INLINE {name} zip({name} b, F f) const {{", "}"):
        out.line(f"return {{{pairs}}};")


def _write_join(out: SourceWriter, combiner: Combiner, lanes: int) -> None:
    names: dict[Value, str] = {slot: f"s{n}" for n, slot in enumerate(combiner.left)}
    names |= {slot: f"b.s{n}" for n, slot in enumerate(combiner.right)}

    def name(value: Value) -> str:
        return splat(literal(value), lanes) if isinstance(value, Const) else names[value]

    for number, op in enumerate(combiner.body):
        names[op] = f"v{number}"
        text = operation(op, [name(arg) for arg in op.args], vector=lanes > 1)
        out.line(f"const {op.dtype if lanes == 1 else 'auto'} v{number} = {text};")
    out.line(f"return {{{', '.join(map(name, combiner.results))}}};")


def rounds(reduction: Reduce) -> bool:
    """Whether a long chain of joins would lose accuracy."""
    combiner = reduction.combiner
    if combiner.op in ("min", "max") or idioms.extreme_kind(combiner) is not None:
        return False
    return any(dtype.is_float for dtype in combiner.dtypes)


def is_carried_in_f64(scan: Scan) -> bool:
    """Eager PyTorch carries running sums and products of f32 in f64."""
    return scan.combiner.op in ("add", "mul") and scan.values[0].dtype is DType.F32


def ordered_step(reduction: Reduce, loops: Sequence[Axis]) -> Combiner | None:
    """A cheaper join for an argmax whose positions only rise as `loops` run."""
    kind = idioms.extreme_kind(reduction.combiner)
    if kind is None or not isinstance(position := reduction.values[1], IndexValue):
        return None
    if any(s.varies and type(s) is not Axis for s in position.index.symbols):
        return None
    reach = Index((), 0)
    for axis in reversed(loops):
        stride = position.index.stride(axis)
        if stride is None or not nonnegative(stride - reach - 1):
            return None
        reach += stride * (axis.extent - 1)
    return _later_extreme(reduction.combiner, *kind) if nonnegative(position.index) else None


@cache
def _later_extreme(combiner: Combiner, op: str, last: bool) -> Combiner:
    def join(a: Sequence[Value], b: Sequence[Value]) -> Sequence[Value]:
        low, high = (a[0], b[0]) if op == "max" else (b[0], a[0])
        if last:
            take = (low <= high) | b[0].isnan()
            return select(take, b[0], a[0]), select(take, b[1], a[1])
        keep = ((high <= low) & a[1].ne(combiner.identity[1])) | a[0].isnan()
        return select(keep, a[0], b[0]), select(keep, a[1], b[1])

    return Combiner.of(combiner.name, combiner.identity, join)

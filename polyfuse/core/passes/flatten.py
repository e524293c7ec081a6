"""Put a kernel in the form that targets take: flat buffers, and as few axes as possible."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.combiners import Combiner
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import ONE, ZERO, Axis, Index, maximum, product
from polyfuse.core.ir.kernel import (
    Check,
    Kernel,
    Loop,
    Reduce,
    Scan,
    Statement,
    Store,
    indices,
    operands,
)
from polyfuse.core.ir.operations import OPERATIONS
from polyfuse.core.ir.scalar import Argument, Const, Indirect, Load, Op, Value, load, reapply
from polyfuse.core.passes.expand_float8 import expand_float8
from polyfuse.core.passes.narrow_integers import NARROW_LIMIT, Narrower, magnitude
from polyfuse.core.target.expansions import expand
from polyfuse.core.target.interface import Capabilities


@dataclass(frozen=True)
class FlatKernel:
    """`roots` maps each parameter to the buffer whose memory it is.

    The kernel is right only while every index in `assumptions` is at least 0. `typed` is the same
    before `expand_float8`, for whatever judges values: a byte does not say that it is a NaN.
    """

    kernel: Kernel
    typed: Kernel
    roots: Mapping[Buffer, Buffer]
    assumptions: tuple[Index, ...]

    def changed(self, **fields: Any) -> FlatKernel:
        """With these fields replaced in both forms of the kernel."""
        kernel = replace(self.kernel, **fields)
        typed = kernel if self.typed is self.kernel else replace(self.typed, **fields)
        return replace(self, kernel=kernel, typed=typed)


def flatten(kernel: Kernel, capabilities: Capabilities, specialise: bool) -> FlatKernel:
    """`specialise` allows assuming aligned buffers, and sizes of about their usual magnitude."""
    spans: dict[tuple[Buffer, DType], Index] = {}
    names: dict[tuple[Buffer, DType], str] = {}
    for buffer in (*kernel.buffers, *kernel.locals):
        key, root = (buffer.root, buffer.dtype), buffer.root
        names.setdefault(key, root.name if buffer.dtype is root.dtype else buffer.name)
        span = root.span * root.dtype.itemsize // buffer.dtype.itemsize
        if buffer.role is Role.INPUT and buffer is not root:  # as_strided may reach further.
            span = maximum(spans.get(key, span), buffer.span)
        spans[key] = maximum(spans.get(key, span), span)
    flat = {
        key: Buffer(names[key], key[1], (span,), (ONE,), key[0].role) for key, span in spans.items()
    }
    nests, narrower = [], Narrower(specialise)
    for nest in kernel.nests:
        extents, places = _merged(nest.axes, nest.statements())
        builder = NestBuilder(extents)
        _Flattener(builder, places(builder.at), flat, capabilities, narrower).copy(nest.body)
        nests.append(builder.finish())
    assumptions = _narrow_if(Kernel("", tuple(nests)))
    narrow = assumptions is not None and (specialise or not assumptions)
    alignment = capabilities.alignment if specialise else 1
    typed = Kernel(kernel.name, tuple(nest for nest in nests if nest.body), narrow, alignment)
    expanded = expand_float8(typed, capabilities)
    roots = {buffer: key[0] for key, buffer in flat.items()}
    by_name = {buffer.name: root for buffer, root in roots.items()}
    return FlatKernel(
        expanded,
        typed,
        {buffer: by_name[buffer.name] for buffer in expanded.buffers} | roots,
        (*(assumptions if narrow and assumptions else ()), *sorted(narrower.assumptions, key=str)),
    )


def _merged(axes: Sequence[Axis], statements: Iterable[Statement]) -> tuple[list[Index], Any]:
    """Extents with neighbouring axes merged where every index allows, and how to map to them."""
    used = {index for s in statements if not isinstance(s, Loop) for index in indices(s)}
    runs: list[list[Axis]] = []
    for axis in axes:
        if runs and all(_adjacent(index, runs[-1][-1], axis) for index in used):
            runs[-1].append(axis)
        else:
            runs.append([axis])

    def places(at: Sequence[Index]) -> dict[Axis, Index]:
        # Every index is linear in a run, so its last axis can stand for all of it.
        found = dict.fromkeys(axes, ZERO)
        found.update({run[-1]: coordinate for run, coordinate in zip(runs, at, strict=True)})
        return found

    return [product(axis.extent for axis in run) for run in runs], places


def _adjacent(index: Index, slow: Axis, fast: Axis) -> bool:
    outer, inner = index.stride(slow), index.stride(fast)
    return outer is not None and inner is not None and outer == inner * fast.extent


class _Flattener(Copier):
    def __init__(
        self,
        builder: NestBuilder,
        symbols: Mapping[Any, Index],
        flat: Mapping[tuple[Buffer, DType], Buffer],
        capabilities: Capabilities,
        narrower: Narrower,
    ) -> None:
        super().__init__(builder, symbols)
        self.flat, self.native, self.narrower = flat, capabilities.derived_operations, narrower

    def _copy(self, old: Statement) -> None:
        if isinstance(old, (Load, Store)):
            buffer = self.flat[old.buffer.root, old.buffer.dtype]
            address, mask = [self.index(old.address)], self._mask(old.mask)
            if isinstance(old, Load):
                self.values[old] = self.builder.place(load(buffer, address, mask))
            else:
                self.builder.store(buffer, address, self.value(old.value), mask, old.mode)
        else:
            super()._copy(old)

    def op(self, old: Op, args: list[Value]) -> Value:
        narrowed = self.narrower.result(old, args)
        return _applied(old, args, self.native) if narrowed is None else narrowed

    def combiner(self, old: Combiner) -> Combiner:
        return _expanded_combiner(old, self.native)

    def stage(self, old: Loop) -> None:
        if old.extent == 0:
            super().stage(old)
            return
        extents, places = _merged(old.axes, old.statements())
        with self.builder.stage(extents) as at:
            self.symbols.update(places(at))
            self.copy(old.body)


def _is_lacking(op: Op, native: frozenset[str]) -> bool:
    return OPERATIONS[op.op].derived and op.op not in native


def _applied(old: Op, args: list[Value], native: frozenset[str]) -> Value:
    if _is_lacking(old, native):
        return _expanded(expand(old.op, args), dict(zip(args, args, strict=True)), native)
    return reapply(old, args)


def _expanded(value: Value, done: dict[Value, Value], native: frozenset[str]) -> Value:
    if isinstance(value, Op) and value not in done:
        done[value] = _applied(value, [_expanded(arg, done, native) for arg in value.args], native)
    return done.get(value, value)


@cache  # Combiners are compared by identity.
def _expanded_combiner(old: Combiner, native: frozenset[str]) -> Combiner:
    if not any(_is_lacking(op, native) for op in old.body):
        return old
    done: dict[Value, Value] = {}
    return replace(old, results=tuple(_expanded(value, done, native) for value in old.results))


def _narrow_if(kernel: Kernel) -> tuple[Index, ...] | None:
    """What must hold for every index to fit in 32 bits; None if that is not to be expected."""
    parts = {buffer.span for buffer in kernel.buffers}
    parts.update(size.index for size in kernel.sizes)
    for statement in kernel.statements():
        parts.update([statement.extent] if isinstance(statement, Loop) else indices(statement))
    parts.update([side for p in list(parts) for c in p.compounds() for side in (c.left, c.right)])
    unknown = [part for part in parts if max(map(abs, part.interval)) >= NARROW_LIMIT]
    conditions = {NARROW_LIMIT - magnitude(part) for part in unknown}
    if any(condition.hint < 0 for condition in conditions):
        return None
    return tuple(sorted(conditions, key=str))


def fingerprint(kernel: Kernel) -> Hashable:
    """Equal for kernels that differ only in the names of their buffers and in their origins."""
    numbers: dict[object, int] = {}

    def number(item: object) -> Hashable:
        if isinstance(item, Const):
            return repr(item.value), item.dtype
        if isinstance(item, Argument):
            return item.name, item.dtype, "argument"
        return numbers.setdefault(item, len(numbers))

    parts: list[Hashable] = [kernel.narrow, kernel.alignment]
    for s in kernel.statements():
        entry: list[Hashable] = [type(s).__name__, number(s), *map(number, operands(s))]
        entry += [str(index) for index in indices(s)]
        if isinstance(s, (Load, Store)):
            local = s.buffer.role is Role.LOCAL
            entry += [number(s.buffer), s.buffer.dtype, s.buffer.shape, local]
            entry.append(getattr(s, "mode", None))
        elif isinstance(s, (Reduce, Scan)):
            entry += [s.combiner, *map(number, s.results)]
        elif isinstance(s, Loop):
            entry.append(len(s.body))
        elif isinstance(s, Indirect):
            entry.append(s.name)
        elif not isinstance(s, Check):
            entry += [s.dtype, getattr(s, "op", None)]
        parts.append(tuple(entry))
    return tuple(parts)

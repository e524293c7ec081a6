"""Making a failing kernel smaller for as long as it still fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from polyfuse.core.bundles.cases import Case
from polyfuse.core.diagnose.verify.probes import edited
from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.builder import Copier, NestBuilder, without_dead
from polyfuse.core.ir.index import Index, as_index
from polyfuse.core.ir.kernel import Kernel, Loop, Store
from polyfuse.core.ir.scalar import Op, Value
from polyfuse.core.ir.verifier import verify_kernel

_MOST_ATTEMPTS = 200


def shrink(case: Case, fails: Callable[[Case], bool]) -> Case:
    """Buffers and addresses stay as they are, so the kernel still sees its real data."""
    attempts, shrinking = 0, True
    while shrinking:
        shrinking = False
        for kernel in filter(_is_valid, _smaller(case.kernel, case.numbers)):
            if (attempts := attempts + 1) > _MOST_ATTEMPTS:
                return case
            if shrinking := fails(candidate := replace(case, kernel=kernel)):
                case = candidate
                break
    return case


def _smaller(kernel: Kernel, numbers: Mapping[str, Any]) -> Iterator[Kernel]:
    for nest in kernel.nests:
        for changed in _smaller_nests(nest, numbers):
            nests = (changed if other is nest else other for other in kernel.nests)
            yield replace(kernel, nests=tuple(other for other in nests if other.body))


def _smaller_nests(nest: Loop, numbers: Mapping[str, Any]) -> Iterator[Loop]:
    """Smaller candidates, largest cut first: the nest, a store, most of a loop, an operation."""
    yield Loop(nest.axes, ())
    for store in (access for access in nest.accesses if isinstance(access, Store)):
        yield _without(nest, store)
    for extent in dict.fromkeys(axis.extent for loop in (nest, *nest.stages) for axis in loop.axes):
        length = extent.evaluate(numbers)
        # The last choice keeps the length of the vector loop's tail.
        for shorter in sorted({1, length // 2, length % 64, length % 64 + 64}):
            if 0 < shorter < length:
                yield _Cutter.cut(nest, {extent: as_index(shorter)}, {})
    for op in reversed([s for s in nest.statements() if isinstance(s, Op)]):
        for position, operand in enumerate(op.args):
            if operand.dtype is op.dtype:
                yield _Cutter.cut(nest, {}, {op: position})


def _without(nest: Loop, store: Store) -> Loop:
    return Loop(nest.axes, without_dead(edited(nest, lambda s: [] if s is store else [s]).body))


def _is_valid(kernel: Kernel) -> bool:
    try:
        verify_kernel(kernel)
    except InvalidIR:
        return False
    return bool(kernel.writes)


class _Cutter(Copier):
    """Copies a nest with some extents changed, and some operations replaced by an operand."""

    extents: Mapping[Index, Index]
    bypassed: Mapping[Op, int]

    @classmethod
    def cut(cls, nest: Loop, extents: Mapping[Index, Index], bypassed: Mapping[Op, int]) -> Loop:
        builder = NestBuilder(extents.get(axis.extent, axis.extent) for axis in nest.axes)
        cutter = cls(builder, dict(zip(nest.axes, builder.at, strict=True)))
        cutter.extents, cutter.bypassed = extents, bypassed
        cutter.copy(nest.body)
        return builder.finish()

    def op(self, old: Op, args: list[Value]) -> Value:
        return args[self.bypassed[old]] if old in self.bypassed else super().op(old, args)

    def stage(self, old: Loop) -> None:
        with self.builder.stage([self.extents.get(a.extent, a.extent) for a in old.axes]) as at:
            self.symbols.update(zip(old.axes, at, strict=True))
            self.copy(old.body)

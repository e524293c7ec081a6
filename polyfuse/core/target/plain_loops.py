"""Nodes as plain loops, for a target that has no better way to run them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.builder import Copier, NestBuilder, rewrite
from polyfuse.core.ir.index import ONE, ZERO, Index, product, ravel
from polyfuse.core.ir.kernel import Attend, Check, Contraction, Dot, Kernel, Loop, Store, operands
from polyfuse.core.ir.scalar import Value, load
from polyfuse.core.target.access import dependence
from polyfuse.core.target.interface import Schedule, Target


def schedules_of(target: Target, kernel: Kernel) -> Sequence[Schedule]:
    """The target's schedules for a flat kernel, or for its definition if it has no better way."""
    if not kernel.nodes or target.generates(kernel):
        return target.schedules(kernel)
    parts = [target.schedules(part) for part in in_plain_loops(kernel)]
    if len(parts) == 1:
        return parts[0]
    return [[launch for offered in parts for launch in offered[which]] for which in (0, -1)]


def in_plain_loops(kernel: Kernel) -> list[Kernel]:
    """Kernels that do the same with no node, and no stage inside a stage.

    The results of each inner contraction are computed beforehand, into scratch buffers.
    """
    ahead: list[Kernel] = []
    nests = []
    for nest in kernel.nests:
        stored: dict[Value, _Scratch] = {}
        for stage in nest.stages:
            for inner in stage.stages:
                name = f"{kernel.name}_inner{len(ahead)}"
                ahead.append(
                    replace(kernel, name=name, nests=(_ahead(name, nest, stage, inner, stored),))
                )
        nests.append(rewrite(nest, _Plain, stored))
    return [*ahead, replace(kernel, nests=tuple(nests))]


_Scratch = tuple[Buffer, Index]


def _ahead(name: str, nest: Loop, stage: Loop, inner: Loop, stored: dict[Value, _Scratch]) -> Loop:
    """The nest that stores the inner contraction's results, which join `stored`."""
    assert isinstance(inner, Contraction)
    varying, results = dependence(nest), [dot.results[0] for dot in inner.dots]
    checks = [x for x in inner.body if isinstance(x, (Check, Store))]
    values = [*results, *(value for x in checks for value in operands(x))]
    axes = [a for a in (*nest.axes, *stage.axes) if any(a in varying.get(x, ()) for x in values)]
    builder = NestBuilder(axis.extent for axis in axes)
    places = dict.fromkeys((*nest.axes, *stage.axes), ZERO) | dict(
        zip(axes, builder.at, strict=True)
    )
    copier = _WithoutEffects(builder, places, dict(stored))
    copier.copy(nest.body[: nest.body.index(stage)])
    copier.symbols.update(places)  # An earlier stage may have had the same axis.
    copier.copy(stage.body[: stage.body.index(inner)])
    own = _Plain(builder, copier.symbols, {})  # The contraction keeps its own checks.
    own.values = copier.values
    own.copy([inner])
    length = product(axis.extent for axis in axes)
    for number, result in enumerate(results):
        scratch = Buffer(f"{name}_{number}", result.dtype, (length,), (ONE,))
        builder.store(scratch, [copier.index(ravel(axes))], copier.value(result))
        stored[result] = scratch, ravel(axes)
    return builder.finish()


class _Plain(Copier):
    def __init__(
        self, builder: NestBuilder, symbols: Mapping[Any, Index], stored: Mapping[Value, _Scratch]
    ) -> None:
        super().__init__(builder, symbols)
        self._stored = stored

    def node_sum(self, old: Dot | Attend) -> Sequence[Value]:
        return self.builder.reduce(old.combiner, [self.value(value) for value in old.values])

    def stage(self, old: Loop) -> None:
        if not isinstance(old, Contraction) or old.dots[0].results[0] not in self._stored:
            return super().stage(old)
        for dot in old.dots:
            scratch, place = self._stored[dot.results[0]]
            self.values[dot.results[0]] = self.builder.place(load(scratch, [self.index(place)]))


class _WithoutEffects(_Plain):
    def store(self, old: Store, index: tuple[Index, ...], value: Value, mask: Value | None) -> None:
        pass

    def check(self, old: Check, value: Value, mask: Value | None) -> None:
        pass

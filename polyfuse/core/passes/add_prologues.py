"""Compute a norm inside the matmuls that read it, to save its launch when decoding.

Its reductions become a *prologue*: stages before the contraction. The rest becomes the operand's
body. Every tile of the matmul then repeats that work, so it pays only for very few rows, and only
where launches are dear. A target that wants this pass runs it at `Point.FUSED`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from polyfuse.core.ir.buffer import Role
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.data_races import nest_data_race
from polyfuse.core.ir.index import Index, matched
from polyfuse.core.ir.kernel import Kernel, Loop, Store
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.ir.scalar import Load, Value
from polyfuse.core.passes.analysis.dataflow import Usage
from polyfuse.core.passes.context import Context
from polyfuse.core.target.interface import Route
from polyfuse.core.target.matmul import Matmul


def add_prologues(program: Program, context: Context) -> Program:
    usage, target = Usage(program), context.target
    steps: dict[int, Step] = dict(enumerate(program.steps))
    for position, step in enumerate(program.steps):
        if not isinstance(step, Kernel) or (norm := _Norm.of(step)) is None:
            continue
        result = norm.store.buffer
        if usage.writes[result] != [position] or result in program.returned:
            continue
        readers = usage.touches[result][1:]
        if not readers or usage.is_clobbered(step, position, readers[-1] + 1):
            continue
        joined = {at: kernel for at in readers if (kernel := _with_prologue(steps[at], norm))}
        if len(joined) == len(readers) and all(
            target.generates(x) and target.route(x) is Route.GENERATE for x in joined.values()
        ):
            steps |= joined
            del steps[position]
    return program.with_steps([*steps.values()])


@dataclass(frozen=True)
class _Norm:
    """A nest that reduces its rows, and whose last stage then stores all of one temporary."""

    nest: Loop
    store: Store

    @staticmethod
    def of(kernel: Kernel) -> _Norm | None:
        nest, stores = kernel.nests[0], [x for x in kernel.accesses if isinstance(x, Store)]
        if len(kernel.nests) > 1 or len(stores) != 1 or kernel.nodes or kernel.checks:
            return None
        kinds, (store,) = [stage.kind for stage in nest.stages], stores
        if kinds[-1:] != ["parallel"] or {*kinds[:-1]} != {"reduce"}:
            return None
        last, result = nest.stages[-1], store.buffer
        if nest.body[-1] is not last or last.body[-1] is not store:
            return None
        places = [part.atom for part in store.index if part != 0]
        is_whole = places == [*nest.axes, *last.axes] and nest.extent * last.extent == result.numel
        is_plain = store.mode == "set" and store.mask is None and result.base is None
        return (
            _Norm(nest, store) if is_whole and is_plain and result.role is Role.TEMPORARY else None
        )


def _with_prologue(step: Step, norm: _Norm) -> Kernel | None:
    if not isinstance(step, Kernel) or len(step.nests) != 1:
        return None
    (nest,), result = step.nests, norm.store.buffer
    matmuls, uses = Matmul.all_of(nest), [x for x in nest.accesses if x.buffer.root is result]
    if not matmuls or [matmuls[0].left] != uses:
        return None
    (operand,) = uses
    if operand.buffer is not result or operand.mask is not None:
        return None
    places = matched(norm.store.index, operand.index)
    if not all(places[row].symbols <= {*matmuls[0].rows} for row in norm.nest.axes):
        return None
    builder = NestBuilder(axis.extent for axis in nest.axes)
    _Inliner(builder, dict(zip(nest.axes, builder.at, strict=True)), norm, places).copy(nest.body)
    joined = builder.finish()
    return None if nest_data_race(joined) else replace(step, nests=(joined,))


class _Inliner(Copier):
    """`places` give the norm's axes in terms of the matmul's."""

    def __init__(
        self,
        builder: NestBuilder,
        symbols: Mapping[Any, Index],
        norm: _Norm,
        places: Mapping[Any, Index],
    ) -> None:
        super().__init__(builder, symbols)
        self._norm = norm
        self._copier = Copier(builder, {row: self.index(places[row]) for row in norm.nest.axes})
        self._copier.copy(norm.nest.body[:-1])

    def load(self, old: Load, index: tuple[Index, ...], mask: Value | None) -> Value:
        store = self._norm.store
        if old.buffer is not store.buffer:
            return super().load(old, index, mask)
        self._copier.symbols.update(matched(store.index, index))
        self._copier.copy(self._norm.nest.stages[-1].body[:-1])
        return self._copier.value(store.value)

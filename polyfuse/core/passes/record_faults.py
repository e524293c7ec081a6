"""Turn checks into masked stores to a fault record, so that targets need not know of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from polyfuse.core.ir.buffer import FAULT_RECORD, Buffer, Role
from polyfuse.core.ir.builder import Copier, NestBuilder, rewrite
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.faults import FaultSite, record_length, site_slots
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.kernel import Check, Kernel
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.ir.scalar import Value, both, const, index_value


class _Recorder(Copier):
    def __init__(
        self,
        builder: NestBuilder,
        symbols: Mapping[Any, Index],
        record: Buffer,
        sites: list[FaultSite],
    ) -> None:
        super().__init__(builder, symbols)
        self.record, self.sites = record, sites

    def check(self, old: Check, value: Value, mask: Value | None) -> None:
        wide = value.to(DType.I64)
        limit = self.index(old.limit)
        bad = both(mask, (wide < index_value(self.index(old.low))) | (wide >= index_value(limit)))
        words = const(1, DType.I64), wide, index_value(limit + 1)
        for slot, word in zip((0, *site_slots(len(self.sites))), words, strict=True):
            self.builder.store(self.record, [slot], word, bad, "any")
        self.sites.append(FaultSite(old.subject, old.origin, old.is_index))


def record_faults(program: Program) -> tuple[Program, Buffer | None, list[FaultSite]]:
    """The program without checks, the record that it now writes, and what each entry means."""
    kernels = [step for step in program.steps if isinstance(step, Kernel)]
    count = sum(len(kernel.checks) for kernel in kernels)
    if not count:
        return program, None, []
    record = Buffer.dense(FAULT_RECORD, DType.I64, [record_length(count)], Role.INPUT)
    sites: list[FaultSite] = []
    steps: list[Step] = []
    for step in program.steps:
        if isinstance(step, Kernel) and step.checks:
            nests = [rewrite(nest, _Recorder, record, sites) for nest in step.nests]
            step = replace(step, nests=tuple(nests))
        steps.append(step)
    return program.with_steps(steps), record, sites

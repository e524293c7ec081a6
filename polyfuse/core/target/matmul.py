"""A nest with one dot product, seen as a batch of matrix multiplications."""

from __future__ import annotations

from dataclasses import dataclass

from polyfuse.core.ir.index import Axis, Index, product
from polyfuse.core.ir.kernel import Contraction, Dot, Loop
from polyfuse.core.ir.scalar import Value
from polyfuse.core.target.access import dependence


@dataclass(frozen=True)
class Matmul:
    """Only `left` varies with the `rows`, and only `right` with the `columns`.

    The nest's other axes are `batches`. Its last axis is never a row.
    """

    nest: Loop
    stage: Contraction
    left: Value
    right: Value
    batches: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]

    @staticmethod
    def of(nest: Loop) -> Matmul | None:
        """None unless the nest's only stage is a contraction of one dot, with no bounds."""
        if len(nest.stages) != 1 or not isinstance(stage := nest.stages[0], Contraction):
            return None
        if len(stage.dots) != 1 or stage.dots[0].bounds is not None:
            return None
        varying, last = dependence(nest), set(nest.axes[-1:])
        sides = [(x, varying.get(x, frozenset())) for x in stage.dots[0].parts]
        (left, of_left), (right, of_right) = sorted(sides, key=lambda side: last <= side[1])
        groups = set(nest.axes) - (of_left ^ of_right), of_left - of_right, of_right - of_left
        batches, rows, columns = (tuple(a for a in nest.axes if a in group) for group in groups)
        return Matmul(nest, stage, left, right, batches, rows, columns)

    @property
    def dot(self) -> Dot:
        return self.stage.dots[0]

    @property
    def extents(self) -> tuple[Index, ...]:
        """How many batches, rows and columns there are, and the depth."""
        groups = self.batches, self.rows, self.columns, self.stage.axes
        return tuple([product(axis.extent for axis in axes) for axes in groups])

    @property
    def has_vector(self) -> bool:
        """Whether one operand is a vector, so that memory bandwidth is the limit."""
        return len(self.stage.axes) == 1 and not (self.rows and self.columns)

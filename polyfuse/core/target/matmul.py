"""A nest with dot products, seen as batches of matrix multiplications."""

from __future__ import annotations

from dataclasses import dataclass

from polyfuse.core.ir.index import Axis, Index, product
from polyfuse.core.ir.kernel import Contraction, Dot, Loop, dependencies, indices, needed_for
from polyfuse.core.ir.scalar import Indirect, Value
from polyfuse.core.target.access import dependence


@dataclass(frozen=True)
class Matmul:
    """Only `left` varies with the `rows`, and only `right` with the `columns`.

    The nest's other axes are `batches`. Its last axis is never a row.
    """

    nest: Loop
    stage: Contraction
    dot: Dot
    left: Value
    right: Value
    batches: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]

    @staticmethod
    def of(nest: Loop) -> Matmul | None:
        """None unless the nest's only stage is a contraction of one dot, with no bounds."""
        found = Matmul.all_of(nest)
        return found[0] if len(found) == 1 and found[0].dot.bounds is None else None

    @staticmethod
    def all_of(nest: Loop, prologue: bool = False) -> list[Matmul]:
        """One for each dot, if the nest's only stage is a contraction.

        With `prologue`, plain stages may come before it, as a norm's reduction does.
        """
        if len(nest.nodes) != 1 or not isinstance(stage := nest.stages[-1], Contraction):
            return []
        if len(nest.stages) > 1 and not prologue:
            return []
        varying, last, found = dependence(nest), set(nest.axes[-1:]), []
        for dot in stage.dots:
            sides = [(x, varying.get(x, frozenset())) for x in (dot.left, dot.right)]
            (left, of_left), (right, of_right) = sorted(sides, key=lambda side: last <= side[1])
            groups = set(nest.axes) - (of_left ^ of_right), of_left - of_right, of_right - of_left
            batches, rows, columns = (tuple(a for a in nest.axes if a in g) for g in groups)
            found.append(Matmul(nest, stage, dot, left, right, batches, rows, columns))
        return found

    @property
    def extents(self) -> tuple[Index, ...]:
        """How many batches, rows and columns there are, and the depth."""
        groups = self.batches, self.rows, self.columns, self.stage.axes
        return tuple([product(axis.extent for axis in axes) for axes in groups])

    @property
    def has_vector(self) -> bool:
        """Whether one operand is a vector, so that memory bandwidth is the limit."""
        return len(self.stage.axes) == 1 and not (self.rows and self.columns)

    @property
    def group(self) -> Indirect | None:
        """The index by which each of the last batches picks `right`, as a token picks an expert.

        Batches that pick the same one can then be multiplied as the rows of a matrix.
        """
        if self.rows or not self.batches:
            return None
        axis, body = self.batches[-1], needed_for([self.right], self.nest.statements())
        for candidate in (s for s in body if isinstance(s, Indirect)):
            own = needed_for([candidate], body)
            used = {x for s in own for index in indices(s) for x in index.symbols}
            others = [s for s in body if s not in own]
            is_sealed = all(x is candidate or x not in own for s in others for x in dependencies(s))
            is_alone = not any(axis in index.symbols for s in others for index in indices(s))
            if is_sealed and is_alone and {x for x in used if type(x) is Axis} == {axis}:
                return candidate
        return None

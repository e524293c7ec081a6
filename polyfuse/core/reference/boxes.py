"""Boxes: rectangular pieces of a loop nest, and the values of index expressions over them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from polyfuse.core.ir.index import Atom, Axis, Compound, Index
from polyfuse.core.ir.scalar import Indirect


def pieces(extents: Sequence[int], most: int) -> Iterator[tuple[range, ...]]:
    """Ranges that tile a loop in row-major order, with at most `most` points in each piece."""
    choices = []
    for dimension, extent in enumerate(extents):
        step = max(most // max(math.prod(extents[dimension + 1 :]), 1), 1)
        choices.append([range(at, min(at + step, extent)) for at in range(0, extent, step)])
    return itertools.product(*choices)


@dataclass(frozen=True)
class Affine:
    """An index that is `first` in a box's corner, and moves by `strides` along its dimensions."""

    first: int
    strides: tuple[int, ...]

    def bounds(self, shape: Sequence[int]) -> tuple[int, int]:
        moves = [stride * (n - 1) for stride, n in zip(self.strides, shape, strict=True)]
        low = self.first + sum(move for move in moves if move < 0)
        return low, self.first + sum(move for move in moves if move > 0)


class Box:
    """A range for each axis. A tensor over a box has a dimension for each, or none at all."""

    def __init__(
        self, ranges: Mapping[Axis, range], sizes: Mapping[str, int], device: torch.device
    ) -> None:
        self.ranges, self.sizes, self.device = dict(ranges), sizes, device
        self.shape = tuple([len(span) for span in ranges.values()])
        self.atoms: dict[Atom, Tensor] = {}
        self._dimensions: dict[Atom, int] = {axis: n for n, axis in enumerate(ranges)}

    def affine(self, index: Index) -> Affine | None:
        first, strides = index.constant, [0] * len(self.shape)
        for monomial, coefficient in index.terms:
            axis = None
            for atom in monomial:
                if not atom.varies:
                    coefficient *= atom.index.evaluate(self.sizes)
                elif axis is None and isinstance(atom, Axis) and not isinstance(atom, Indirect):
                    axis = atom
                else:
                    return None
            if axis is None:
                first += coefficient
            else:
                first += coefficient * self.ranges[axis].start
                strides[self._dimensions[axis]] += coefficient
        return Affine(first, tuple(strides))

    def tensor(self, index: Index) -> Tensor:
        """The int64 values of an index."""
        total = torch.tensor(index.constant, device=self.device)
        for monomial, coefficient in index.terms:
            term = self._atom(monomial[0])
            for atom in monomial[1:]:
                term = term * self._atom(atom)
            total = torch.add(total, term, alpha=coefficient)
        return total

    def _atom(self, atom: Atom) -> Tensor:
        if atom not in self.atoms:
            self.atoms[atom] = self._computed(atom)
        return self.atoms[atom]

    def _computed(self, atom: Atom) -> Tensor:
        if not atom.varies:
            return torch.tensor(atom.index.evaluate(self.sizes), device=self.device)
        if isinstance(atom, Axis):
            span, shape = self.ranges[atom], [1] * len(self.shape)
            shape[self._dimensions[atom]] = -1
            return torch.arange(span.start, span.stop, device=self.device).view(shape)
        assert isinstance(atom, Compound)
        left = self.tensor(atom.left)
        if atom.op in ("min", "max"):
            pick = torch.minimum if atom.op == "min" else torch.maximum
            return pick(left, self.tensor(atom.right))
        divisor = max(atom.right.evaluate(self.sizes), 1)
        return left // divisor if atom.op == "//" else left % divisor

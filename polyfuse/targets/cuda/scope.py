"""Values and index expressions as Triton text, and the tile dimensions that each one spans."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from polyfuse.sdk import (
    Argument,
    Compound,
    Const,
    DType,
    Index,
    Names,
    SourceWriter,
    Value,
    nonnegative,
)
from polyfuse.targets.cuda import scalars


@dataclass(frozen=True)
class Tile:
    """An expression. `shape` is empty for a scalar, and else has the nest's full rank."""

    text: str
    shape: tuple[int, ...] = ()

    def __str__(self) -> str:
        return self.text

    def spread(self, shape: tuple[int, ...]) -> Tile:
        """This value repeated to fill `shape`."""
        if shape == self.shape:
            return self
        return Tile(f"tl.broadcast_to({self.text}, {list(shape)})", shape)


def common_shape(tiles: Iterable[Tile | None]) -> tuple[int, ...]:
    shapes = [tile.shape for tile in tiles if tile is not None and tile.shape]
    return tuple(map(max, zip(*shapes, strict=True)))


def conjunction(masks: Iterable[Tile | None]) -> Tile | None:
    parts = list(dict.fromkeys(mask for mask in masks if mask is not None))
    return Tile(" & ".join(map(str, parts)), common_shape(parts)) if parts else None


class Scope:
    """The variables of a Triton function that can be seen from the line being written."""

    def __init__(
        self, out: SourceWriter, names: Names, index_type: DType, known: Mapping[Any, Tile]
    ) -> None:
        self.out, self.names, self.index_type = out, names, index_type
        self.known: dict[Any, Tile] = dict(known)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        outer = dict(self.known)
        with self.out.block(opening):
            yield
        self.known = outer

    def assign(self, wish: str, text: object, shape: tuple[int, ...] = ()) -> Tile:
        name = self.names.fresh(wish)
        self.out.line(f"{name} = {text}")
        return Tile(name, shape)

    def share(self, wish: str, text: object, shape: tuple[int, ...] = ()) -> Tile:
        """A variable for a pure expression. Stages that fit in registers often repeat one."""
        if str(text) not in self.known:
            self.known[str(text)] = self.assign(wish, text, shape)
        return self.known[str(text)]

    def value(self, value: Value) -> Tile:
        if isinstance(value, Const):
            return Tile(scalars.constant(value))
        return self.known[(value.name, value.dtype) if isinstance(value, Argument) else value]

    def steps(self, length: int, dimension: int, rank: int) -> str:
        """The numbers below `length` along one dimension of a tile, in the index type."""
        text = f"tl.arange(0, {length})" + ".to(tl.int64)" * (self.index_type is DType.I64)
        if rank > 1:
            text += f"[{', '.join(':' if d == dimension else 'None' for d in range(rank))}]"
        return text

    def typed(self, index: Index) -> Tile:
        """An index as a Triton value even if it is a constant."""
        if index.static is None:
            tile = self.index(index)
            return Tile(f"({tile})", tile.shape) if index.atom is None else tile
        return Tile(scalars.constant(Const(index.static, self.index_type)))

    def index(self, index: Index, wide: bool = False) -> Tile:
        """`wide` computes in 64 bits, whatever the kernel's index type."""
        terms = [self._term(monomial, factor, wide) for monomial, factor in index.terms]
        if index.constant or not terms:
            terms.append(Tile(str(index.constant)))
        # Scalars first, so that the fewest additions are made for each element.
        terms.sort(key=lambda term: (math.prod(term.shape), term.text[0] == "-"))
        return Tile(" + ".join(map(str, terms)).replace("+ -", "- "), common_shape(terms))

    def _term(self, atoms: Sequence[Any], factor: int, wide: bool) -> Tile:
        tiles = [self._atom(atom, wide) for atom in atoms]
        texts = [str(factor)] * (factor != 1) + [tile.text for tile in tiles]
        return Tile(" * ".join(texts).replace("-1 * ", "-"), common_shape(tiles))

    def _atom(self, atom: Any, wide: bool) -> Tile:
        if not isinstance(atom, Compound):
            tile = self.known[atom]
            return Tile(f"{tile}.to(tl.int64)", tile.shape) if wide else tile
        left, right = self.index(atom.left, wide), self.index(atom.right, wide)
        if atom.op in ("min", "max"):
            wish, text = atom.op + "imum", f"tl.{atom.op}imum({left}, {right})"
        else:
            wish = "quotient" if atom.op == "//" else "remainder"
            text = _division(atom, left, right)
        return self.share(wish, text, common_shape([left, right]))

    def test(self, index: Index) -> Tile:
        """`index >= 0`, in a form that shows Triton where a whole vector has one answer."""
        falling = Index(tuple((m, -factor) for m, factor in index.terms if factor < 0), 0)
        rest = index + falling
        if falling.varies:
            sides, sign = (falling, rest + 1), "<"
        else:
            sides, sign = (rest - rest.constant, falling - rest.constant), ">="
        left, right = (self.index(side) for side in sides)
        return Tile(f"{left} {sign} {right}", common_shape([left, right]))


def _division(atom: Compound, left: Tile, right: Tile) -> str:
    if not nonnegative(atom.left):
        return f"lib.floor_{'divide' if atom.op == '//' else 'modulo'}({left}, {right})"
    grouped = (f"({side})" if " " in side.text else side.text for side in (left, right))
    return f" {atom.op} ".join(grouped)

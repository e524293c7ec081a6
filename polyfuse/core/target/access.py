"""A nest's memory access patterns: which axes are contiguous, transposed or reduced across rows.

`step`, `distance` and everything built on them describe typical sizes, so use them for speed only.
For a promise that elements are adjacent, ask `Index.stride`; `divisor`, `dependence` and
`transposable` are exact too.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache

from polyfuse.core.ir.buffer import Role
from polyfuse.core.ir.index import Atom, Axis, Compound, Index, Size
from polyfuse.core.ir.kernel import Loop, Reduce, Scan, Store, indices, operands
from polyfuse.core.ir.scalar import Indirect, Load, Value

Access = Load | Store


def divisor(index: Index) -> int:
    """A number that `index` is always a multiple of. It is 0 if `index` is 0."""
    terms = (c * math.prod(map(_atom_divisor, monomial)) for monomial, c in index.terms)
    return math.gcd(index.constant, *terms)


def _atom_divisor(atom: Atom) -> int:
    if isinstance(atom, Compound) and atom.op != "//":
        return math.gcd(divisor(atom.left), divisor(atom.right))
    return 1


def dependence(nest: Loop) -> dict[Value | Indirect, frozenset[Axis]]:
    """The loop axes that each value and indirect index of a nest varies with."""
    found: dict[Value | Indirect, frozenset[Axis]] = {}

    def visit(loop: Loop) -> None:
        for statement in loop.body:
            if isinstance(statement, Loop):
                visit(statement)
                continue
            axes: set[Axis] = set()
            for value in operands(statement):
                axes.update(found.get(value, ()))
            for symbol in (s for index in indices(statement) for s in index.symbols):
                if isinstance(symbol, Axis):
                    axes.update(found[symbol] if isinstance(symbol, Indirect) else (symbol,))
            if isinstance(statement, Load) and statement.buffer.role is Role.LOCAL:
                axes.update(nest.axes)
            if isinstance(statement, Reduce):
                found.update(dict.fromkeys(statement.results, frozenset(axes) - set(loop.axes)))
            elif isinstance(statement, Scan):
                found.update(dict.fromkeys(statement.results, frozenset(axes) | set(loop.axes)))
            elif isinstance(statement, (Value, Indirect)):
                found[statement] = frozenset(axes)

    visit(nest)
    return found


def step(index: Index, axis: Axis) -> int | None:
    """The typical stride of `index` along `axis`, or None if it depends on data.

    It looks through wrap-arounds and clamps: `j % 64` and `min(j, 9)` move by 1, `j // 64` by 0.
    """
    total = 0
    for atom in index.atoms():
        if not atom.varies:
            continue
        if (moved := _atom_step(atom, axis)) == 0:
            continue
        factor, _ = index.split(atom)
        if moved is None or factor.varies:
            return None
        total += moved * factor.hint
    return total


def distance(index: Index, axis: Axis, steps: int) -> int:
    """How far `index` moves over the first steps of `axis`, with its other symbols at 0."""
    at = {s.name: s.hint if isinstance(s, Size) else 0 for s in index.symbols}
    return abs(index.evaluate({**at, axis.name: steps}) - index.evaluate(at))


def _atom_step(atom: Atom, axis: Axis) -> int | None:
    if isinstance(atom, Indirect):
        return None if _follows(atom, axis) else 0
    if not isinstance(atom, Compound):
        return int(atom is axis)
    left, right = step(atom.left, axis), step(atom.right, axis)
    if left is None or right is None:
        return None
    return int(left / max(atom.right.hint, 1)) if atom.op == "//" else left or right


def _follows(indirect: Indirect, axis: Axis) -> bool:
    @cache
    def follows(item: Value | Axis) -> bool:
        if isinstance(item, Axis) and not isinstance(item, Indirect):
            return item is axis
        symbols = [s for i in indices(item) for s in i.symbols if isinstance(s, Axis)]  # type: ignore[arg-type]
        return any(map(follows, (*symbols, *operands(item))))  # type: ignore[arg-type]

    return follows(indirect)


def contiguous_axis(access: Access, axes: Sequence[Axis]) -> Axis | None:
    """The fastest of `axes` along which the access typically has a stride of 1 or -1, if any."""
    return next((a for a in reversed(axes) if step(access.address, a) in (1, -1)), None)


def traffic(nest: Loop) -> Counter[Axis | None]:
    """The bytes that a nest typically touches, by the axis that they are contiguous along."""
    touched: Counter[Axis | None] = Counter()
    for loop in (nest, *nest.stages):
        axes = nest.axes if loop is nest else nest.axes + loop.axes
        for access in loop.body:
            if isinstance(access, (Load, Store)) and access.buffer.role is not Role.LOCAL:
                touched[contiguous_axis(access, axes)] += _bytes(access, axes)
    return touched


def _bytes(access: Access, axes: Iterable[Axis]) -> int:
    address = access.address
    moving = (a for a in axes if a in address.symbols or step(address, a) is None)
    return access.buffer.dtype.itemsize * math.prod(axis.extent.hint for axis in moving)


def dominant_axis(nest: Loop) -> Axis | None:
    """The axis, of the rows or of a stage, that the most bytes are contiguous along."""
    touched = traffic(nest)
    return max(filter(None, touched), key=touched.__getitem__, default=None)


def transposed_axis(nest: Loop) -> Axis | None:
    """A row axis other than the last that a good share of the data is contiguous along.

    A tile over that axis and the last one serves both kinds of access.
    """
    touched = traffic(nest)
    best = max(nest.axes[:-1], key=lambda axis: touched[axis], default=None)
    return best if best is not None and 16 * touched[best] > touched.total() else None


def transposable(nest: Loop, axis: Axis) -> list[Access]:
    """The accesses with stride 1 along a row axis that may pass through a transposing tile.

    A tile is loaded whole before the nest's statements run, or stored whole after them.
    """
    if nest.stages:
        return []
    return [a for a in nest.accesses if a.address.stride(axis) == 1 and _may_move(a, nest)]


def _may_move(access: Access, nest: Loop) -> bool:
    """Whether a load may run before all of the nest's statements, or a store after them."""
    if access.mask is not None or any(isinstance(s, Indirect) for s in access.address.symbols):
        return False
    same = [other for other in nest.accesses if other.buffer is access.buffer]
    if any(isinstance(earlier, Store) for earlier in same[: same.index(access)]):
        return False
    return isinstance(access, Load) or (access.mode == "set" and access is same[-1])


def is_column_reduction(nest: Loop) -> bool:
    """Whether more of a nest's data is contiguous along a row axis than along its stages."""
    touched = traffic(nest)
    along_stages = sum(touched[axis] for axis in {a for s in nest.stages for a in s.axes})
    return bool(nest.stages) and any(touched[axis] > along_stages for axis in nest.axes)


def column_axis(nest: Loop) -> Axis | None:
    """The row axis that a column reduction's data is most contiguous along; else None."""
    if not is_column_reduction(nest):
        return None
    return max(reversed(nest.axes), key=traffic(nest).__getitem__)

"""The data-race proof: no iteration of a kernel touches an element that another one writes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.index import (
    ZERO,
    Axis,
    Index,
    Size,
    dot,
    exact_quotient,
    nonnegative,
    row_major,
)
from polyfuse.core.ir.kernel import Kernel, Loop, Store
from polyfuse.core.ir.scalar import Load

Access = Load | Store
# A stride, and the least and the most that it is multiplied by.
_Term = tuple[Index, Index, Index]


def find_data_race(kernel: Kernel) -> str | None:
    """A description of an element that may be touched by two iterations, if one writes it."""
    for nest in kernel.nests:
        if (data_race := nest_data_race(nest)) is not None:
            return data_race
    if len(kernel.nests) > 1:
        for root in kernel.writes:
            uses = [[a for a in nest.accesses if a.buffer.root is root] for nest in kernel.nests]
            for first, second in itertools.combinations(filter(None, uses), 2):
                if any(_conflict(a, b) and not _apart(a, b) for a in first for b in second):
                    return f"two nests may touch the same element of {root.name}"
    return None


def nest_data_race(nest: Loop) -> str | None:
    written = dict.fromkeys(a.buffer.root for a in nest.accesses if isinstance(a, Store))
    uses: dict[Buffer, dict[Loop, list[Access]]] = {root: {} for root in written}
    for loop in (nest, *nest.stages):
        for access in loop.accesses:
            if (root := access.buffer.root) in uses:
                uses[root].setdefault(loop, []).append(access)
    for root, loops in uses.items():
        everywhere = loops.pop(nest)
        if root.role is not Role.LOCAL and not _owned(nest, everywhere, ()):
            return f"two rows may touch the same element of {root.name}"
        for stage, accesses in loops.items():
            if not _owned(stage, accesses, nest.axes):
                return f"two iterations of a stage may touch the same element of {root.name}"
    return None


def _conflict(a: Access, b: Access) -> bool:
    """Whether two accesses to one element are a data race. Stores of one colliding mode are not."""
    if isinstance(a, Store) and isinstance(b, Store):
        return a.mode == "set" or a.mode != b.mode
    return isinstance(a, Store) or isinstance(b, Store)


def _apart(a: Access, b: Access) -> bool:
    first, second = a.address.interval, b.address.interval
    return a.buffer.dtype.bits == b.buffer.dtype.bits and (
        first[1] < second[0] or second[1] < first[0]
    )


def _owned(loop: Loop, uses: Sequence[Access], fixed: tuple[Axis, ...]) -> bool:
    """Whether conflicting `uses` of one root meet only within one iteration of `loop`."""
    if not loop.axes:
        return True
    distinct = {(a.address, getattr(a, "mode", None), a.buffer.dtype): a for a in uses}.values()
    for a, b in itertools.combinations_with_replacement(distinct, 2):
        if not _conflict(a, b) or (a is not b and _apart(a, b)):
            continue
        if a.buffer.dtype.bits != b.buffer.dtype.bits:
            return False
        if _same_iteration(a.address, b.address, loop.axes, fixed):
            continue
        # Strides may be unknown, but distinct indices of a written buffer are distinct elements.
        layouts = [(x.buffer.shape, x.buffer.strides, x.buffer.offset) for x in (a, b)]
        if layouts[0] != layouts[1] or a.buffer.may_overlap:
            return False
        shared = [i for i, j in zip(a.index, b.index, strict=True) if i == j]
        if {axis for index in shared for axis in _fixed_by(index, loop, fixed)} == set(loop.axes):
            continue
        first, second = (dot(x.index, row_major(x.buffer.shape)) for x in (a, b))
        if not _same_iteration(first, second, loop.axes, fixed):
            return False
    return True


def _fixed_by(index: Index, loop: Loop, fixed: tuple[Axis, ...]) -> list[Axis]:
    """The loop's axes whose values follow from that of `index` alone."""
    axes = [axis for axis in loop.axes if axis in index.symbols]
    return axes if _same_iteration(index, index, tuple(axes), fixed) else []


@functools.lru_cache(1024)  # Fusion asks again about all of a kernel each time that it grows.
def _same_iteration(a: Index, b: Index, axes: tuple[Axis, ...], fixed: tuple[Axis, ...]) -> bool:
    """Whether `a == b` implies the same values of `axes`, given the same values of `fixed`.

    From the largest stride down: a step along an axis is more than all smaller terms can make up,
    and all its steps together are less than one step of any larger term.
    """
    owners: list[_Term] = []
    for axis in axes:
        stride = a.stride(axis)
        if stride is None or stride == 0 or stride != b.stride(axis):
            return False
        owners.append((_magnitude(stride), 1 - axis.extent, axis.extent - 1))
    at_zero = dict.fromkeys(axes, ZERO)
    rests = [index.substitute(at_zero) for index in (a, b)]
    free = _free_terms(rests[0], rests[1], fixed)
    if free is None:
        return False
    # Where an access happens at all, no loop around it is empty.
    extents = [s.extent for s in a.symbols | b.symbols if isinstance(s, Axis)]
    factors = {s for e in extents if len(e.terms) == 1 and not e.constant for s in e.atoms()}
    positive = {s: s.index + 1 for s in factors if isinstance(s, Size) and s.low == 0}

    def holds(index: Index) -> bool:
        return nonnegative(index) or nonnegative(index.substitute(positive))

    owners.sort(key=lambda term: -term[0].hint)
    for position, (stride, _, most) in enumerate(owners):
        smaller = owners[position + 1 :] + [t for t in free if abs(t[0].hint) < stride.hint]
        larger = [_magnitude(t[0]) for t in free if abs(t[0].hint) >= stride.hint]
        reach = _reach(smaller)
        if reach is None or not all(holds(stride - 1 - side) for side in reach):
            return False
        if larger:
            period = min(larger, key=lambda index: index.hint)
            if any(exact_quotient(other, period) is None for other in larger):
                return False
            if not all(holds(period - 1 - stride * most - side) for side in reach):
                return False
    return True


def _magnitude(stride: Index) -> Index:
    return -stride if stride.hint < 0 else stride


def _free_terms(a: Index, b: Index, fixed: Collection[Axis]) -> list[_Term] | None:
    """The terms of `a - b`, where the two sides agree on `fixed` and on nothing else."""
    terms: list[_Term] = []
    settled = []
    for index in (a, -b):
        for atom in index.atoms():
            if atom.varies and any(s.varies and s not in fixed for s in atom.symbols):
                factor, index = index.split(atom)
                if factor.varies or (bounds := atom.bounds) is None:
                    return None
                terms.append((factor, *bounds))
        settled.append(index)
    distance = settled[0] + settled[1]
    if distance.varies:
        return None
    return terms if distance == 0 else [*terms, (distance, ZERO + 1, ZERO + 1)]


def _reach(terms: Sequence[_Term]) -> tuple[Index, Index] | None:
    """How far the terms together can go below zero, and above it."""
    below = above = ZERO
    for stride, least, most in terms:
        if least != most and not nonnegative(stride):
            if not nonnegative(-stride):
                return None
            least, most = most, least
        below, above = below - stride * least, above + stride * most
    return below, above

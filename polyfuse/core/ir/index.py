"""Index arithmetic: integer polynomials over sizes, loop axes, floor division, modulo, min and max.

Every atom knows its own range, so an expression is simplified as it is made, with no context.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

Interval = tuple[float, float]
Monomial = tuple["Atom", ...]

# Atoms are hash-consed, so monomials hash and compare by identity. The table has no other effect.
_ATOMS: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_ATOMS_LOCK = threading.RLock()
_PROOF_DEPTH = 12


class Atom:
    """An indivisible factor of a polynomial: a symbol, or a division, modulo, min or max."""

    text: str
    interval: Interval
    symbols: frozenset[Symbol]
    varies: bool  # depends on an axis, not on sizes alone

    @property
    def index(self) -> Index:
        return Index((((self,), 1),), 0)

    @property
    def bounds(self) -> tuple[Index, Index] | None:
        """The least and the greatest value in terms of sizes, if they are known."""
        if isinstance(self, Axis):
            return ZERO, self.extent - 1
        if isinstance(self, Compound) and self.op == "%":
            return ZERO, self.right - 1
        low, high = self.interval
        return (ZERO + int(low), ZERO + int(high)) if math.isfinite(high - low) else None

    def __repr__(self) -> str:
        return self.text

    @classmethod
    def _interned(cls, key: tuple[Any, ...], fill: Callable[[Self], None]) -> Self:
        with _ATOMS_LOCK:
            atom: Self | None = _ATOMS.get((cls, *key))
            if atom is None:
                atom = object.__new__(cls)
                fill(atom)
                _ATOMS[(cls, *key)] = atom
            return atom


class Symbol(Atom):
    """A named integer."""

    name: str

    def _define(self, name: str, interval: Interval, varies: bool) -> None:
        self.name = self.text = name
        self.interval, self.varies = interval, varies
        self.symbols = frozenset((self,))


class Size(Symbol):
    """An integer that is fixed for one call: at least `low` (if not None), typically `hint`."""

    low: int | None
    hint: int

    def __new__(cls, name: str, low: int | None = 0, hint: int = 1024) -> Self:
        def fill(size: Self) -> None:
            size._define(name, (-math.inf if low is None else low, math.inf), varies=False)
            size.low, size.hint = low, hint

        return cls._interned((name, low, hint), fill)


class Axis(Symbol):
    """A loop's variable, in `0 <= axis < extent`. The extent depends on sizes alone."""

    extent: Index

    def __new__(cls, name: str, extent: Index | int) -> Self:
        return cls._interned((name, as_index(extent)), lambda axis: axis._span(name, extent))

    def _span(self, name: str, extent: Index | int) -> None:
        self.extent = as_index(extent)
        self._define(name, (0, max(self.extent.interval[1] - 1, 0)), varies=True)


class Compound(Atom):
    """`left // right`, `left % right`, `min(left, right)` or `max(left, right)`.

    Division floors, and its divisor is positive and depends on sizes alone. Make these with
    `Index`'s operators, `minimum` and `maximum`, which simplify.
    """

    op: str
    left: Index
    right: Index

    def __new__(cls, op: str, left: Index, right: Index) -> Self:
        def fill(atom: Self) -> None:
            atom.op, atom.left, atom.right = op, left, right
            atom.symbols, atom.varies = left.symbols | right.symbols, left.varies or right.varies
            atom.interval = _compound_interval(op, left.interval, right.interval)
            if op in ("min", "max"):
                atom.text = f"{op}({left}, {right})"
            else:
                atom.text = f"({left.grouped()} {op} {right.grouped()})"

        return cls._interned((op, left, right), fill)


def _compound_interval(op: str, left: Interval, right: Interval) -> Interval:
    if op == "min":
        return min(left[0], right[0]), min(left[1], right[1])
    if op == "max":
        return max(left[0], right[0]), max(left[1], right[1])
    if op == "%":
        return 0, min(right[1] - 1, left[1] if left[0] >= 0 else math.inf)
    quotients = [
        x if math.isinf(x) else (-(x < 0) if math.isinf(d) else x // d)
        for x in left
        for d in (max(right[0], 1), max(right[1], 1))
    ]
    return min(quotients), max(quotients)


class Index:
    """`constant + sum(coefficient * product(monomial))`, in a canonical order.

    It compares equal to an int when it is that constant. `==` is structural: False means
    "not known to be equal". For inequalities, ask `nonnegative`.
    """

    __slots__ = ("_hash", "_interval", "_symbols", "constant", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...], constant: int) -> None:
        self.terms, self.constant = terms, constant
        self._hash = hash((terms, constant)) if terms else hash(constant)
        self._interval: Interval | None = None
        self._symbols: frozenset[Symbol] | None = None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Index):
            return self.constant == other.constant and self.terms == other.terms
        return not self.terms and self.constant == other

    def __bool__(self) -> bool:
        raise TypeError(f"the index {self} has no truth value: compare it with 0")

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        if not isinstance(other, Index):
            return NotImplemented
        if not other.terms or not self.terms:
            return Index(self.terms or other.terms, self.constant + other.constant)
        return _collect((*self.terms, *other.terms), self.constant + other.constant)

    __radd__ = __add__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            if not self.terms:
                return other * self.constant
            if other.terms:
                pairs = ((a, b) for a in self._all_terms() for b in other._all_terms())
                return _collect((_monomial(m + n), c * d) for (m, c), (n, d) in pairs)
            other = other.constant
        elif not isinstance(other, int):
            return NotImplemented
        if other == 1:
            return self
        if other == 0:
            return ZERO
        return Index(tuple([(m, c * other) for m, c in self.terms]), self.constant * other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Index | int) -> Index:
        return _floor_divide(self, as_index(other))

    def __rfloordiv__(self, other: int) -> Index:
        return _floor_divide(as_index(other), self)

    def __mod__(self, other: Index | int) -> Index:
        return _modulo(self, as_index(other))

    def __rmod__(self, other: int) -> Index:
        return _modulo(as_index(other), self)

    def _all_terms(self) -> tuple[tuple[Monomial, int], ...]:
        return (*self.terms, ((), self.constant)) if self.constant else self.terms

    @property
    def static(self) -> int | None:
        """The value, if it is a constant."""
        return None if self.terms else self.constant

    @property
    def atom(self) -> Atom | None:
        """The atom, if the expression is a single atom."""
        if len(self.terms) == 1 and not self.constant:
            monomial, coefficient = self.terms[0]
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    @property
    def symbols(self) -> frozenset[Symbol]:
        """Every size, axis and indirect index that is named here, at any depth."""
        if self._symbols is None:
            self._symbols = frozenset().union(*[a.symbols for m, _ in self.terms for a in m])
        return self._symbols

    @property
    def varies(self) -> bool:
        return any(atom.varies for monomial, _ in self.terms for atom in monomial)

    @property
    def interval(self) -> Interval:
        """Bounds on the value, both included; either may be infinite."""
        if self._interval is None:
            low: float = self.constant
            high: float = self.constant
            for monomial, coefficient in self.terms:
                term: Interval = (coefficient, coefficient)
                for atom in monomial:
                    corners = [a * b if a and b else 0 for a in term for b in atom.interval]
                    term = min(corners), max(corners)
                low, high = low + term[0], high + term[1]
            self._interval = low, high
        return self._interval

    @property
    def hint(self) -> int:
        """The typical value of an expression of sizes. For heuristics, never for correctness."""
        if not self.terms:
            return self.constant
        return self.evaluate({s.name: s.hint for s in self.symbols if isinstance(s, Size)})

    def atoms(self) -> list[Atom]:
        """The factors of the terms, in order, without looking inside them."""
        return list(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    def compounds(self) -> Iterator[Compound]:
        """Every division, modulo, min and max, inner ones first."""
        for atom in self.atoms():
            if isinstance(atom, Compound):
                yield from atom.left.compounds()
                yield from atom.right.compounds()
                yield atom

    def split(self, atom: Atom) -> tuple[Index, Index]:
        """`(factor, rest)` such that this is `factor * atom + rest`."""
        factor, rest = [], []
        for monomial, coefficient in self.terms:
            if atom in monomial:
                at = monomial.index(atom)
                factor.append((monomial[:at] + monomial[at + 1 :], coefficient))
            else:
                rest.append((monomial, coefficient))
        return _collect(factor), Index(tuple(rest), self.constant)

    def stride(self, axis: Axis) -> Index | None:
        """How far this moves for a step of `axis`, or None if that is not one fixed amount."""
        if axis not in self.symbols:
            return ZERO
        factor, rest = self.split(axis)
        return None if factor.varies or axis in rest.symbols else factor

    def stride_over(self, axes: Sequence[Axis]) -> Index | None:
        """As `stride`, for a step of the row-major position among `axes`."""
        for slow, fast in itertools.pairwise(axes):
            step = self.stride(fast)
            if step is None or self.stride(slow) != step * fast.extent:
                return None
        return self.stride(axes[-1]) if axes else None

    def substitute(self, values: Mapping[Any, Index]) -> Index:
        """Replace symbols, all at once, and simplify."""
        if self.symbols.isdisjoint(values):
            return self
        if (only := self.atom) in values:
            return values[only]
        terms: list[tuple[Monomial, int]] = []
        for monomial, coefficient in self.terms:
            term = _substituted(monomial[0], values) * coefficient
            for atom in monomial[1:]:
                term = term * _substituted(atom, values)
            terms.extend(term._all_terms())
        return _collect(terms, self.constant)

    def evaluate(self, values: Mapping[str, int]) -> int:
        """The value, given that of each symbol by name."""
        total = self.constant
        for monomial, coefficient in self.terms:
            total += coefficient * math.prod(_evaluated(atom, values) for atom in monomial)
        return total

    def __repr__(self) -> str:
        """A Python expression, which is also the IR's spelling."""
        text = ""
        for monomial, coefficient in self._all_terms():
            factors = [atom.text for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
            text += sign + "*".join(factors)
        return text or "0"

    def grouped(self) -> str:
        """The text, in parentheses unless it is a single factor."""
        single = self.atom is not None or (not self.terms and self.constant >= 0)
        return str(self) if single else f"({self})"


ZERO = Index((), 0)
ONE = Index((), 1)


def as_index(value: Index | Atom | int) -> Index:
    if isinstance(value, Index):
        return value
    return value.index if isinstance(value, Atom) else Index((), int(value))


def as_indices(values: Iterable[Index | Atom | int]) -> tuple[Index, ...]:
    return tuple([as_index(value) for value in values])


def product(factors: Iterable[Index | int]) -> Index:
    result = ONE
    for factor in factors:
        result = result * factor
    return result


def dot(coordinates: Iterable[Index], strides: Iterable[Index], offset: Index = ZERO) -> Index:
    """`offset + sum(coordinate * stride)`, with quotients and remainders joined up again."""
    terms = list(offset._all_terms())
    for coordinate, stride in zip(coordinates, strides, strict=True):
        terms.extend((coordinate * stride)._all_terms())
    return recombine(_collect(terms))


def row_major(shape: Sequence[Index]) -> tuple[Index, ...]:
    """The strides of a dense array whose last dimension is contiguous."""
    strides, stride = [], ONE
    for extent in reversed(shape):
        strides.append(stride)
        stride = stride * extent
    return tuple(reversed(strides))


def ravel(axes: Sequence[Axis]) -> Index:
    """The row-major position among `axes`."""
    return dot([axis.index for axis in axes], row_major([axis.extent for axis in axes]))


def unravel(position: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The coordinates of the element at a row-major `position`."""
    if any(extent == 0 for extent in shape):
        return (ZERO,) * len(shape)
    coordinates = []
    for dimension, (extent, stride) in enumerate(zip(shape, row_major(shape), strict=True)):
        quotient = ZERO if extent == 1 else position // stride
        coordinates.append(quotient % extent if dimension else quotient)
    return tuple(coordinates)


def matched(coordinates: Sequence[Index], at: Sequence[Index]) -> dict[Any, Index]:
    """The substitution that takes `coordinates`, each an axis or 0, to `at`."""
    return {c.atom: i for c, i in zip(coordinates, at, strict=True) if c.terms}


def ceil_divide(dividend: Index | int, divisor: Index | int) -> Index:
    return (as_index(dividend) + divisor - 1) // divisor


def minimum(left: Index | int, right: Index | int) -> Index:
    a, b = sorted(as_indices((left, right)), key=str)
    return a if nonnegative(b - a) else b if nonnegative(a - b) else Compound("min", a, b).index


def maximum(left: Index | int, right: Index | int) -> Index:
    a, b = sorted(as_indices((left, right)), key=str)
    return b if nonnegative(b - a) else a if nonnegative(a - b) else Compound("max", a, b).index


def _monomial(atoms: Monomial) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.text)) if len(atoms) > 1 else atoms


def _collect(terms: Iterable[tuple[Monomial, int]], constant: int = 0) -> Index:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    constant += sums.pop((), 0)
    kept = [term for term in sums.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: [atom.text for atom in term[0]])
    return Index(tuple(kept), constant)


def _substituted(atom: Atom, values: Mapping[Any, Index]) -> Index:
    if isinstance(atom, Compound) and not atom.symbols.isdisjoint(values):
        return _COMPOUNDS[atom.op](atom.left.substitute(values), atom.right.substitute(values))
    return values[atom] if atom in values else atom.index


def _evaluated(atom: Atom, values: Mapping[str, int]) -> int:
    if not isinstance(atom, Compound):
        return values[atom.text]
    left, right = atom.left.evaluate(values), atom.right.evaluate(values)
    if atom.op in ("min", "max"):
        return min(left, right) if atom.op == "min" else max(left, right)
    return left // max(right, 1) if atom.op == "//" else left % max(right, 1)


def exact_quotient(dividend: Index, divisor: Index) -> Index | None:
    """`dividend / divisor`, if the polynomials divide with no remainder."""
    if not divisor.terms:
        d = divisor.constant
        if d == 0 or any(c % d for _, c in dividend._all_terms()):
            return None
        return Index(tuple([(m, c // d) for m, c in dividend.terms]), dividend.constant // d)

    def leading(index: Index) -> tuple[Monomial, int]:
        return max(index._all_terms(), key=lambda t: (len(t[0]), [a.text for a in t[0][::-1]]))

    (factors, scale), quotient = leading(divisor), ZERO
    while dividend != 0:
        monomial, coefficient = leading(dividend)
        left = list(monomial)
        for factor in factors:
            if factor not in left:
                return None
            left.remove(factor)
        if coefficient % scale:
            return None
        step = _collect([(tuple(left), coefficient // scale)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _coefficients(index: Index) -> dict[Monomial, Index]:
    """Each product of varying atoms, with the expression of sizes that multiplies it."""
    groups: dict[Monomial, list[tuple[Monomial, int]]] = {}
    for monomial, coefficient in index._all_terms():
        varying = tuple([atom for atom in monomial if atom.varies])
        fixed = tuple([atom for atom in monomial if not atom.varies])
        groups.setdefault(varying, []).append((fixed, coefficient))
    return {varying: _collect(terms) for varying, terms in groups.items()}


def _divide_terms(index: Index, divisor: Index) -> tuple[Index, Index]:
    """`(quotient, rest)` such that `index == quotient * divisor + rest`."""
    if not divisor.terms:
        d = divisor.constant
        whole = tuple([(m, c // d) for m, c in index.terms if c % d == 0])
        left = tuple([(m, c) for m, c in index.terms if c % d])
        return Index(whole, index.constant // d), Index(left, index.constant % d)
    quotient = ZERO
    for varying, coefficient in _coefficients(index).items():
        if (share := exact_quotient(coefficient, divisor)) is not None:
            quotient = quotient + share * _collect([(varying, 1)])
    return quotient, index - quotient * divisor


def _reduce(index: Index, divisor: Index) -> tuple[Index, Index, bool]:
    """As `_divide_terms`, and whether the rest is known to be the remainder."""
    quotient, rest = _divide_terms(index, divisor)
    for carry in (0, -1, 1):
        if within(rest - divisor * carry, divisor):
            return quotient + carry, rest - divisor * carry, True
    return quotient, rest, False


def _common_factor(index: Index, divisor: Index) -> tuple[Index, Index, Index, Index] | None:
    """`(factor, divisor / factor, high, low)`, with `index == factor * high + low`, low small."""
    for coefficient in _coefficients(index).values():
        factor = coefficient if nonnegative(coefficient) else -coefficient
        if not factor.terms and not divisor.terms:
            factor = as_index(math.gcd(factor.constant, divisor.constant))
        if factor == 1 or not nonnegative(factor):
            continue
        if (cofactor := exact_quotient(divisor, factor)) is not None:
            high, low, resolved = _reduce(index, factor)
            if resolved:
                return factor, cofactor, high, low
    return None


def _floor_divide(index: Index, divisor: Index) -> Index:
    if divisor == 1:
        return index
    if divisor == 0:
        return ZERO  # Only a loop that never runs divides by an empty extent.
    quotient, rest, resolved = _reduce(index, divisor)
    if resolved:
        return quotient
    if (common := _common_factor(rest, divisor)) is not None:
        return quotient + common[2] // common[1]
    for atom in rest.atoms():
        if isinstance(atom, Compound) and atom.op == "//":
            factor, others = rest.split(atom)
            if factor == 1:
                return quotient + (atom.left + others * atom.right) // (atom.right * divisor)
    inner = rest.atom
    if isinstance(inner, Compound) and inner.op == "%":
        if (cofactor := exact_quotient(inner.right, divisor)) is not None:
            return quotient + inner.left // divisor % cofactor
    return quotient + Compound("//", rest, divisor).index


def _modulo(index: Index, divisor: Index) -> Index:
    if divisor == 1 or divisor == 0:
        return ZERO
    _, rest, resolved = _reduce(index, divisor)
    if resolved:
        return rest
    if (common := _common_factor(rest, divisor)) is not None:
        factor, cofactor, high, low = common
        return high % cofactor * factor + low
    for atom in rest.atoms():
        if isinstance(atom, Compound) and atom.op == "%":
            factor, others = rest.split(atom)
            if exact_quotient(atom.right * factor, divisor) is not None:
                return (atom.left * factor + others) % divisor
    return Compound("%", rest, divisor).index


_COMPOUNDS: dict[str, Callable[[Index, Index], Index]] = {
    "//": _floor_divide,
    "%": _modulo,
    "min": minimum,
    "max": maximum,
}


def recombine(index: Index) -> Index:
    """Undo splits such as `n * (i // n) + i % n`, which reshapes of dense data leave behind."""
    remainders = [a for a in index.atoms() if isinstance(a, Compound) and a.op == "%"]
    if not remainders:
        return index

    def expanded(target: Index, atom: Compound) -> Index:
        factor, rest = target.split(atom)
        return rest + factor * (atom.left - atom.left // atom.right * atom.right)

    def cost(candidate: Index) -> int:
        return len(set(candidate.compounds()))

    best = everything = index
    for atom in remainders:
        everything = expanded(everything, atom)
        best = min(best, expanded(best, atom), key=cost)
    return min(best, everything, key=cost)


def within(index: Index, extent: Index) -> bool:
    """Whether `0 <= index < extent` is proved."""
    return nonnegative(index) and nonnegative(extent - 1 - index)


def nonnegative(index: Index, depth: int = _PROOF_DEPTH) -> bool:
    """Whether `index >= 0` is proved for all sizes and axes. False means "not proved"."""
    low, high = index.interval
    if low >= 0:
        return True
    if high < 0 or depth == 0:
        return False
    atoms = [atom for atom in index.atoms() if not isinstance(atom, Size)]
    if not atoms:
        return _nonnegative_in_sizes(index)
    if math.isfinite(low) and not any(isinstance(atom, Compound) for atom in atoms):
        if all(atom.interval[1] < math.inf for atom in index.atoms()):
            return False  # Static and affine, so the interval was exact.
    if len(atoms) > 1 and _has_counterexample(index):
        return False
    # Outermost first: what an atom is replaced by may cancel against the simpler ones.
    atom = max(atoms, key=lambda a: (a.varies, isinstance(a, Compound), len(a.text)))
    factor, rest = index.split(atom)
    rising = nonnegative(factor, depth - 1)
    if not rising and not nonnegative(-factor, depth - 1):
        return False

    def holds_at(bound: Index | int) -> bool:
        return nonnegative(factor * bound + rest, depth - 1)

    if isinstance(atom, Axis):
        return holds_at(0 if rising else atom.extent - 1)
    assert isinstance(atom, Compound)
    if atom.op in ("min", "max"):
        if rising == (atom.op == "min"):
            return holds_at(atom.left) and holds_at(atom.right)
        # Either side bounds it, and so does their mean, which is what proves a reflection.
        doubled = factor * (atom.left + atom.right) + rest * 2 + 1
        return holds_at(atom.left) or holds_at(atom.right) or nonnegative(doubled, depth - 1)
    if atom.op == "%":
        if rising:
            return holds_at(0)
        return holds_at(atom.right - 1) or (
            nonnegative(atom.left, depth - 1) and holds_at(atom.left)
        )
    # Multiplied through by the divisor; an integer above -1 is not negative.
    dividend = atom.left - atom.right + 1 if rising else atom.left
    if nonnegative(factor * dividend + (rest + 1) * atom.right - 1, depth - 1):
        return True
    if not rising and atom.varies and (top := _largest(atom.left)) is not None:
        return holds_at(top // atom.right)
    edge = atom.interval[0 if rising else 1]
    return math.isfinite(edge) and holds_at(int(edge))


def _has_counterexample(index: Index) -> bool:
    """Whether it is negative at the first or the last iteration, for the typical sizes.

    The search for a proof of what is false takes exponential time in nested divisions.
    """
    sizes = {x.name: x.hint for x in index.symbols if isinstance(x, Size)}
    lasts = {x.name: x.extent.hint - 1 for x in index.symbols if isinstance(x, Axis)}
    is_possible = all(x.hint >= x.interval[0] for x in index.symbols if isinstance(x, Size))
    if (
        not is_possible
        or len(sizes | lasts) < len(index.symbols)
        or min(lasts.values(), default=0) < 0
    ):
        return False
    return any(index.evaluate(sizes | axes) < 0 for axes in (dict.fromkeys(lasts, 0), lasts))


def _largest(index: Index) -> Index | None:
    """The largest value of an affine expression, in terms of sizes."""
    for atom in index.atoms():
        if atom.varies:
            if not isinstance(atom, Axis) or (stride := index.stride(atom)) is None:
                return None
            rising = nonnegative(stride)
            if not rising and not nonnegative(-stride):
                return None
            index = index.substitute({atom: atom.extent - 1 if rising else ZERO})
    return index


def _nonnegative_in_sizes(index: Index) -> bool:
    """Count each size from its lower bound; then no coefficient may be negative."""
    shifts = {}
    for size in index.symbols:
        if not isinstance(size, Size) or size.low is None:
            return False
        shifts[size] = size.index + size.low
    return all(coefficient >= 0 for _, coefficient in index.substitute(shifts)._all_terms())

"""Random index expressions, against plain integer arithmetic at every point."""

import itertools
import operator
import random

import pytest

from polyfuse.core.ir.index import (
    Axis,
    Size,
    as_index,
    dot,
    exact_quotient,
    maximum,
    minimum,
    nonnegative,
    recombine,
    row_major,
    unravel,
)

ON_INDICES = {"+": operator.add, "-": operator.sub, "*": operator.mul, "min": minimum}
ON_INDICES |= {"max": maximum, "//": operator.floordiv, "%": operator.mod}
ON_NUMBERS = ON_INDICES | {"min": min, "max": max}
SEEDS = [range(400), pytest.param(range(400, 8000), marks=pytest.mark.slow)]


class World:
    """Sizes and axes, and trees of operations on them."""

    def __init__(self, seed):
        self.random = chooser = random.Random(seed)
        self.symbolic = seed % 2
        sizes = [Size("n", 1), Size("m", 2), Size("z", 0), Size("d", None)] * self.symbolic
        self.symbols = {size.name: size.index for size in sizes}
        self.extents = {name: self.positive() for name in "ij"}
        if self.symbolic and chooser.random() < 0.2:
            self.extents["j"] = "z"
        for name, extent in self.extents.items():
            self.symbols[name] = Axis(name, self.index(extent)).index
        self.points = []
        for _ in range(6 if self.symbolic else 1):
            values = {
                s.name: (s.low or -3 * (s.low is None)) + chooser.choice((0, 0, 1, 2, 5))
                for s in sizes
            }
            spans = [range(number(extent, values)) for extent in self.extents.values()]
            grid = list(itertools.product(*spans))
            picked = grid if len(grid) < 60 else [grid[0], grid[-1], *chooser.sample(grid, 58)]
            self.points += [values | {"i": i, "j": j} for i, j in picked]

    def positive(self):
        static = self.random.choice((1, 2, 3, 4, 6, 8, 12))
        if not self.symbolic:
            return static
        products = [("*", "n", "m"), ("*", "n", 2), ("+", "n", 1), ("//", "m", 2), ("-", "m", 1)]
        return self.random.choice([static, static, "n", "n", "m", *products])

    def tree(self, depth):
        if depth == 0:
            return self.random.choice(["i", "j", "i", *self.symbols, self.random.randint(-7, 7)])
        op = self.random.choice(["+", "+", "-", "*", "*", "//", "//", "%", "%", "min", "max"])
        if op in ("//", "%") or (op == "*" and self.random.random() < 0.85):
            right = self.random.choice([self.positive(), *self.extents.values()])
            return op, self.tree(depth - 1), 3 if right == "z" else right
        return op, self.tree(depth - 1), self.tree(self.random.randrange(depth))

    def index(self, tree):
        if isinstance(tree, tuple):
            return ON_INDICES[tree[0]](self.index(tree[1]), self.index(tree[2]))
        return self.symbols[tree] if isinstance(tree, str) else as_index(tree)


def number(tree, values):
    if isinstance(tree, tuple):
        return ON_NUMBERS[tree[0]](number(tree[1], values), number(tree[2], values))
    return values[tree] if isinstance(tree, str) else tree


@pytest.mark.parametrize("seeds", SEEDS)
def test_simplifying_keeps_the_value_and_proofs_are_sound(seeds):
    proved = 0
    for seed in seeds:
        world = World(seed)
        for depth in (2, 3, 4):
            tree = world.tree(depth)
            index, wanted = world.index(tree), [number(tree, at) for at in world.points]
            about = f"seed {seed}: {tree} over {world.extents} became {index}"
            for form in (index, recombine(index)):
                assert [form.evaluate(at) for at in world.points] == wanted, about
            if wanted:
                low, high = min(wanted), max(wanted)
                assert index.interval[0] <= low and high <= index.interval[1], about
                assert not nonnegative(index - low - 1) and not nonnegative(high - 1 - index), about
                proved += nonnegative(index - low)
            limit = world.tree(1)
            if nonnegative(world.index(limit) - index):
                assert all(number(("-", limit, tree), at) >= 0 for at in world.points), (
                    about,
                    limit,
                )
    assert proved > len(seeds)


@pytest.mark.parametrize("seeds", SEEDS)
def test_a_quotient_is_exact(seeds):
    for seed in seeds:
        world = World(seed)
        a, b = world.index(world.tree(2)), world.index(world.positive())
        assert exact_quotient(a * b, b) == a, f"seed {seed}"
        if (quotient := exact_quotient(a, b)) is not None:
            assert quotient * b == a, f"seed {seed}"


@pytest.mark.parametrize("seeds", SEEDS)
def test_a_reshape_keeps_each_position(seeds):
    for seed in seeds:
        world = World(seed)
        i, j = world.symbols["i"], world.symbols["j"]
        position = i * j.atom.extent + j
        shape = [i.atom.extent * j.atom.extent, *(world.index(world.positive()) for _ in range(2))]
        again = dot(unravel(position, shape), row_major(shape))
        assert all(again.evaluate(at) == position.evaluate(at) for at in world.points), seed

"""The data-race proof accepts what is safe, and nothing that brute force finds a data race in."""

import itertools
import random

import pytest

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import NestBuilder
from polyfuse.core.ir.data_races import nest_data_race
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Size, as_indices
from polyfuse.core.ir.kernel import Store
from polyfuse.core.ir.scalar import load

N, M = Size("n", 2, 8).index, Size("m", 2, 6).index


def update(buffer, rows, read, write):
    builder = NestBuilder(rows)
    builder.store(buffer, write(*builder.at), load(buffer, read(*builder.at)) + 1)
    return builder.finish()


@pytest.mark.parametrize(
    ("read", "safe"),
    [
        (lambda i, j: (i, j), True),
        (lambda i, j: (i, M - 1 - j), False),
        (lambda i, j: (0, j), False),
        (lambda i, j: (i, j // 2), False),
    ],
)
def test_an_update_in_place_must_read_the_element_that_it_writes(read, safe):
    strided = as_indices([Size("a", 0, 20), Size("b", 0, 2)])
    for strides in (as_indices([M, 1]), strided):
        x = Buffer("x", DType.F32, (N, M), strides, Role.INPUT)
        assert (nest_data_race(update(x, [N, M], read, lambda i, j: (i, j))) is None) == safe


def test_a_later_stage_may_read_any_element_of_its_own_row():
    x = Buffer.dense("x", DType.F32, [N, M], Role.INPUT)
    y = Buffer.dense("y", DType.F32, [N, M])
    for other_row, safe in ((0, True), (1, False)):
        builder = NestBuilder([N - 1])
        (i,) = builder.at
        with builder.stage([M]) as (j,):
            builder.store(y, [i, j], load(x, [i, j]))
        with builder.stage([M]) as (j,):
            builder.store(x, [i, j], load(y, [i + other_row, M - 1 - j]))
        assert (nest_data_race(builder.finish()) is None) == safe


def has_data_race(nest):
    names = [axis.name for axis in nest.axes]
    stage = nest.stages[0]
    touches = {}
    for row in itertools.product(*(range(axis.extent.constant) for axis in nest.axes)):
        for j, access in itertools.product(range(stage.extent.constant), stage.accesses):
            address = access.address.evaluate({**dict(zip(names, row, strict=True)), "j0": j})
            touches.setdefault(address, set()).add(((row, j), isinstance(access, Store)))
    return any(len({who for who, _ in t}) > 1 and any(w for _, w in t) for t in touches.values())


def test_no_data_race_is_missed_in_random_nests():
    rng, proved = random.Random(0), 0
    x = Buffer.dense("x", DType.F32, [4000], Role.INPUT)
    for _ in range(3000):
        builder = NestBuilder([rng.randint(2, 4), rng.randint(2, 3)])
        with builder.stage([rng.randint(2, 4)]) as (j,):
            axes = [*builder.at, j]
            strides = [rng.choice([1, 2, 3, 4, 6, 8, 12, 16, 24, 48, -1, -4, -12]) for _ in axes]
            write = sum(axis * stride for axis, stride in zip(axes, strides, strict=True)) + 999
            read = (
                write + rng.choice([0, 0, 1, 2, 5, 12, 48, 500]) + j * rng.choice([0, 0, 0, 1, -2])
            )
            builder.store(x, [write], load(x, [read]) + 1)
        nest = builder.finish()
        if nest_data_race(nest) is None:
            proved += 1
            assert not has_data_race(nest), (read, write)
    assert proved > 200

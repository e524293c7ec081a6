"""Waits move behind independent work; nothing else about collectives changes."""

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.program import Call, CallKind, Program
from polyfuse.core.passes.overlap_collectives import overlap_collectives
from polyfuse.core.target.interface import Capabilities

OPERATORS = {
    "reduce": "_c10d_functional.all_reduce.default",
    "wait": "_c10d_functional.wait_tensor.default",
    "mm": "aten.mm.default",
}


def scheduled(*lines):
    """Lines are "result = operator arguments"; "x = mm y" for an input x overwrites it."""
    buffers = {name: Buffer.dense(name, DType.F32, [4, 4], Role.INPUT) for name in "xy"}
    steps = {}
    for line in lines:
        name, _, kind, *given = line.split()
        out = buffers.setdefault(name, Buffer.dense(name, DType.F32, [4, 4], Role.RESULT))
        written = {"mutates" if out.role is Role.INPUT else "results": (out,)}
        args = tuple(buffers[argument] for argument in given)
        steps[Call(OPERATORS[kind], CallKind.LIBRARY, args, ordered=kind != "mm", **written)] = name
    program = Program((buffers["x"], buffers["y"]), tuple(steps), ())
    return "".join(steps[step] for step in overlap_collectives(program, Capabilities()).steps)


def test_one_independent_product_runs_while_a_collective_does():
    lines = "a = reduce x", "A = wait a", "b = mm A", "c = mm y", "d = mm c"
    assert scheduled(*lines) == "acAbd"


def test_a_wait_that_nothing_needs_comes_last_and_collectives_keep_their_order():
    lines = "a = reduce x", "A = wait a", "b = reduce y", "B = wait b", "c = mm y", "d = mm B"
    assert scheduled(*lines) == "abcBdA"


def test_a_collective_never_overtakes_one_that_has_to_wait():
    lines = "a = reduce x", "A = wait a", "b = reduce A", "B = wait b", "c = reduce y", "C = wait c"
    assert scheduled(*lines) == "aAbBcC"


def test_what_a_collective_reads_is_not_overwritten_before_its_wait():
    assert scheduled("a = reduce x", "A = wait a", "x = mm y", "c = mm y") == "acAx"

"""Waits move behind independent work; nothing else about collectives changes."""

from support import after, ir

from polyfuse.core.passes.overlap_collectives import overlap_collectives

CALLS = {
    "reduce": '"_c10d_functional.all_reduce.default"({given}) -> ({name}) ordered',
    "wait": '"_c10d_functional.wait_tensor.default"({given}) -> ({name}) ordered',
    "mm": '"aten.mm.default"({given}, {given}) -> ({name})',
    "mm_into": '"aten.mm.out"({given}, {given}, out={name}) mutates({name})',
}


def program(steps):
    """The text for steps such as "a = reduce x; A = wait a". It returns every result."""
    parts = [step.split() for step in steps.split(";")]
    results = sorted({name for name, *_ in parts} - {"x", "y"})
    lines = [f"result {name}: f32[4, 4]" for name in results]
    lines += ["call library " + CALLS[op].format(name=name, given=x) for name, _, op, x in parts]
    header = "program main(x: f32[4, 4], y: f32[4, 4]):"
    return "\n  ".join([header, *lines, f"return {', '.join(results)}"])


def test_one_independent_matmul_runs_while_a_collective_does():
    before = program("a = reduce x; A = wait a; b = mm A; c = mm y; d = mm c")
    expected = program("a = reduce x; c = mm y; A = wait a; b = mm A; d = mm c")
    assert after(overlap_collectives, before) == ir(expected)


def test_a_wait_that_no_step_needs_comes_last_and_collectives_keep_their_order():
    before = program("a = reduce x; A = wait a; b = reduce y; B = wait b; c = mm y; d = mm B")
    expected = program("a = reduce x; b = reduce y; c = mm y; B = wait b; d = mm B; A = wait a")
    assert after(overlap_collectives, before) == ir(expected)


def test_a_collective_never_overtakes_one_that_has_to_wait():
    before = program("a = reduce x; A = wait a; b = reduce A; B = wait b; c = reduce y; C = wait c")
    assert after(overlap_collectives, before) == ir(before)


def test_what_a_collective_reads_is_not_overwritten_before_its_wait():
    before = program("a = reduce x; A = wait a; x = mm_into y; c = mm y")
    expected = program("a = reduce x; c = mm y; A = wait a; x = mm_into y")
    assert after(overlap_collectives, before) == ir(expected)

"""The passes, in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.program import Program
from polyfuse.core.ir.verifier import verify
from polyfuse.core.passes.batch_kernels import batch_kernels
from polyfuse.core.passes.chunk_rows import chunk_rows
from polyfuse.core.passes.context import Context, Pass
from polyfuse.core.passes.freeze import freeze
from polyfuse.core.passes.fuse import fuse
from polyfuse.core.passes.inline_operands import inline_operands
from polyfuse.core.passes.inline_producers import inline_producers
from polyfuse.core.passes.inline_reductions import inline_reductions
from polyfuse.core.passes.join_attention import join_attention
from polyfuse.core.passes.join_matmuls import join_matmuls
from polyfuse.core.passes.keep_rows import keep_rows
from polyfuse.core.passes.order_loops import order_loops
from polyfuse.core.passes.order_steps import order_steps
from polyfuse.core.passes.overlap_collectives import overlap_collectives
from polyfuse.core.passes.prove_bounds import prove_bounds
from polyfuse.core.passes.race_library import race_library
from polyfuse.core.passes.raise_attention import raise_attention
from polyfuse.core.passes.remove_copies import remove_copies
from polyfuse.core.passes.remove_dead import remove_dead
from polyfuse.core.passes.reuse_in_place import reuse_in_place
from polyfuse.core.passes.route_nodes import route_nodes
from polyfuse.core.passes.skip_masked_keys import skip_masked_keys
from polyfuse.core.passes.split_interleaved import split_interleaved
from polyfuse.core.passes.sum_across_rows import sum_across_rows
from polyfuse.core.passes.unroll_pieces import unroll_pieces
from polyfuse.core.target.interface import Point

# At each `Point`, the target's own passes run.
PIPELINE: tuple[Pass | Point, ...] = (
    remove_dead,
    raise_attention,
    join_attention,
    inline_operands,
    route_nodes,
    Point.ROUTED,
    remove_dead,
    inline_producers,
    inline_reductions,
    freeze,
    chunk_rows,
    skip_masked_keys,
    order_loops,
    join_matmuls,
    split_interleaved,
    remove_copies,
    sum_across_rows,
    fuse,
    keep_rows,
    remove_dead,
    remove_copies,
    unroll_pieces,
    race_library,
    Point.FUSED,
    order_steps,
    overlap_collectives,
    batch_kernels,
    reuse_in_place,
    prove_bounds,
)


def each_pass(program: Program, context: Context) -> Iterator[tuple[str, Program]]:
    """The program as lowered and then after each pass, with the name of what produced it."""
    yield "lowering", program
    for entry in PIPELINE:
        for run in context.target.passes(entry) if isinstance(entry, Point) else [entry]:
            program = run(program, context)
            yield getattr(run, "__name__", repr(run)), program


def optimise(program: Program, context: Context) -> Program:
    """Run every pass. The result is verified; if it is invalid, the error names the pass."""
    if not context.options.checked:
        _, result = deque(each_pass(program, context), 1).pop()
        try:
            verify(result)
        except InvalidIR:
            pass  # Going through again finds the first pass that is wrong.
        else:
            return result
    for name, result in each_pass(program, context):
        try:
            verify(result)
        except InvalidIR as error:
            raise InvalidIR(f"after {name}: {error}") from None
    return result

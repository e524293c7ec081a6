"""The passes, in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import partial

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.program import Program
from polyfuse.core.ir.verifier import verify
from polyfuse.core.options import Options
from polyfuse.core.passes.batch_kernels import batch_kernels
from polyfuse.core.passes.freeze import freeze
from polyfuse.core.passes.fuse import fuse
from polyfuse.core.passes.inline_producers import inline_producers
from polyfuse.core.passes.keep_rows import keep_rows
from polyfuse.core.passes.order_loops import order_loops
from polyfuse.core.passes.overlap_collectives import overlap_collectives
from polyfuse.core.passes.pack_weights import pack_weights
from polyfuse.core.passes.prove_bounds import check_every_access, prove_bounds
from polyfuse.core.passes.race_library import Judge, race_library
from polyfuse.core.passes.raise_attention import raise_attention
from polyfuse.core.passes.remove_copies import remove_copies
from polyfuse.core.passes.remove_dead import remove_dead
from polyfuse.core.passes.reuse_in_place import reuse_in_place
from polyfuse.core.passes.skip_masked_keys import skip_masked_keys
from polyfuse.core.passes.split_interleaved import split_interleaved
from polyfuse.core.passes.sum_across_rows import sum_across_rows
from polyfuse.core.passes.unroll_pieces import unroll_pieces
from polyfuse.core.target.interface import Capabilities

Pass = Callable[[Program, Capabilities], Program]

PIPELINE: tuple[Pass, ...] = (
    remove_dead,
    raise_attention,
    inline_producers,
    skip_masked_keys,
    order_loops,
    split_interleaved,
    remove_copies,
    sum_across_rows,
    fuse,
    keep_rows,
    remove_dead,
    remove_copies,
    unroll_pieces,
    race_library,
    pack_weights,
    overlap_collectives,
    batch_kernels,
    reuse_in_place,
    prove_bounds,
)


def stages(
    program: Program,
    capabilities: Capabilities,
    options: Options,
    frozen: Collection[int] = (),
    judge: Judge | None = None,
) -> Iterator[tuple[str, Program]]:
    """The program as lowered and then after each pass, with the name of what produced it.

    `frozen` are the positions of the inputs that `freezing` takes for constants. `judge` says which
    of the library's products are to become kernels.
    """
    yield "lowering", program
    if frozen:
        program = freeze(program, capabilities, frozen)
        yield freeze.__name__, program
    variants: dict[Pass, Pass] = {
        race_library: partial(race_library, accepts=judge),
        pack_weights: partial(pack_weights, weights=frozen),
        prove_bounds: check_every_access if options.checked else prove_bounds,
    }
    for run in PIPELINE:
        if options.checked and run is raise_attention:
            continue  # Its operands cannot be checked one element at a time.
        program = variants.get(run, run)(program, capabilities)
        yield run.__name__, program


def optimise(
    program: Program,
    capabilities: Capabilities,
    options: Options,
    frozen: Collection[int] = (),
    judge: Judge | None = None,
) -> Program:
    """Run every pass. The result is verified; if it is invalid, the error names the pass."""
    if not options.checked:
        _, result = deque(stages(program, capabilities, options, frozen, judge), 1).pop()
        try:
            verify(result)
        except InvalidIR:
            pass  # Going through again finds the first stage that is wrong.
        else:
            return result
    for name, result in stages(program, capabilities, options, frozen, judge):
        try:
            verify(result)
        except InvalidIR as error:
            raise InvalidIR(f"after {name}: {error}") from None
    return result

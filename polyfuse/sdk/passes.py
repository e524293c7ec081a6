"""For `Target.passes`. Import it there: running a compiled program needs none of it."""

from polyfuse.core.ir.builder import rewrite
from polyfuse.core.ir.program import ONCE, Call, Program, Step
from polyfuse.core.passes.add_prologues import add_prologues
from polyfuse.core.passes.analysis.dataflow import Usage, swap_buffers
from polyfuse.core.passes.context import Context, Pass
from polyfuse.core.passes.freeze import once_call, unwritten_weights
from polyfuse.core.passes.join_matmuls import join_matmuls

__all__ = [
    "ONCE",
    "Call",
    "Context",
    "Pass",
    "Program",
    "Step",
    "Usage",
    "add_prologues",
    "join_matmuls",
    "once_call",
    "rewrite",
    "swap_buffers",
    "unwritten_weights",
]

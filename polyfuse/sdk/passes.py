"""For `Target.passes`. Import it there: running a compiled program needs none of it."""

from polyfuse.core.ir.builder import rewrite
from polyfuse.core.ir.program import ONCE, Call, Program, Step
from polyfuse.core.passes.analysis.dataflow import Usage
from polyfuse.core.passes.context import Context, Pass
from polyfuse.core.passes.freeze import once_call, unwritten_weights

__all__ = [
    "ONCE",
    "Call",
    "Context",
    "Pass",
    "Program",
    "Step",
    "Usage",
    "once_call",
    "rewrite",
    "unwritten_weights",
]

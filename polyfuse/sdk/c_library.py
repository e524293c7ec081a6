"""For `Target.library_writer`. Import it there: running a compiled program needs none of it."""

from polyfuse.core.c_library.conditions import Condition, Extent, Formula, Term
from polyfuse.core.c_library.interface import (
    Builder,
    HostProgram,
    Library,
    LibraryWriter,
    Port,
    State,
    Variant,
    Weight,
)
from polyfuse.core.ir.faults import FaultSite
from polyfuse.core.ir.program import ONCE, Call, Host, Program, leaves
from polyfuse.core.runtime.arena import last_uses
from polyfuse.core.runtime.executable import Executable, KernelCall

__all__ = [
    "ONCE",
    "Builder",
    "Call",
    "Condition",
    "Executable",
    "Extent",
    "FaultSite",
    "Formula",
    "Host",
    "HostProgram",
    "KernelCall",
    "Library",
    "LibraryWriter",
    "Port",
    "Program",
    "State",
    "Term",
    "Variant",
    "Weight",
    "last_uses",
    "leaves",
]

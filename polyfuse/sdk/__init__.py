"""All that a target may import. See docs/sdk.md."""

from polyfuse.core.errors import BuildError, PolyfuseWarning, TargetError
from polyfuse.core.ir import combiners
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.combiners import Combiner
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import Axis, Compound, Index, Indirect, Size, nonnegative
from polyfuse.core.ir.kernel import Kernel, Loop, Reduce, Scan, Statement, Store
from polyfuse.core.ir.operations import OPERATIONS
from polyfuse.core.ir.scalar import (
    Argument,
    Const,
    IndexTest,
    IndexValue,
    Load,
    Op,
    Origin,
    Slot,
    Value,
)
from polyfuse.core.target import access
from polyfuse.core.target.expansions import bf16_bits_to_f32, expand, f32_to_bf16_bits
from polyfuse.core.target.interface import (
    SDK_VERSION,
    Availability,
    Capabilities,
    Launch,
    Launcher,
    ReplayFacts,
    Runner,
    Schedule,
    Source,
    Status,
    Target,
    Workshop,
)
from polyfuse.core.target.reductions import split_reduction
from polyfuse.core.target.writer import Names, SourceWriter, plain

__all__ = [
    "OPERATIONS",
    "SDK_VERSION",
    "Argument",
    "Availability",
    "Axis",
    "Buffer",
    "BuildError",
    "Capabilities",
    "Combiner",
    "Compound",
    "Const",
    "Copier",
    "DType",
    "Index",
    "IndexTest",
    "IndexValue",
    "Indirect",
    "Kernel",
    "Launch",
    "Launcher",
    "Load",
    "Loop",
    "Names",
    "NestBuilder",
    "Op",
    "Origin",
    "PolyfuseWarning",
    "Reduce",
    "ReplayFacts",
    "Role",
    "Runner",
    "Scan",
    "Schedule",
    "Size",
    "Slot",
    "Source",
    "SourceWriter",
    "Statement",
    "Status",
    "Store",
    "Target",
    "TargetError",
    "Value",
    "Workshop",
    "access",
    "bf16_bits_to_f32",
    "combiners",
    "expand",
    "f32_to_bf16_bits",
    "nonnegative",
    "plain",
    "split_reduction",
]

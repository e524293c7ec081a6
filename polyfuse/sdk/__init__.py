"""All that a target may import. See docs/sdk.md."""

from polyfuse.core.errors import BuildError, PolyfuseWarning, TargetError
from polyfuse.core.ir import combiners
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import Copier, NestBuilder
from polyfuse.core.ir.combiners import Combiner
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.index import (
    Axis,
    Compound,
    Index,
    Size,
    as_index,
    ceil_divide,
    dot,
    maximum,
    minimum,
    nonnegative,
    product,
    ravel,
    row_major,
    unravel,
)
from polyfuse.core.ir.kernel import (
    Attend,
    Attention,
    Bounds,
    Contraction,
    Dot,
    Kernel,
    Loop,
    Reduce,
    Scan,
    Statement,
    Store,
    dependencies,
    indices,
    loaded,
    needed_for,
    operands,
)
from polyfuse.core.ir.operations import OPERATIONS
from polyfuse.core.ir.ranges import holds_all, value_range
from polyfuse.core.ir.scalar import (
    Argument,
    Const,
    IndexTest,
    IndexValue,
    Indirect,
    Load,
    Op,
    Origin,
    Slot,
    Value,
    apply,
    at_least,
    conjuncts,
    const,
    index_value,
    load,
    select,
)
from polyfuse.core.plugins.discovery import pip_command
from polyfuse.core.target import access, idioms
from polyfuse.core.target.attention import BlockAttention, Product, WeightedSum
from polyfuse.core.target.expansions import bf16_bits_to_f32, expand, f32_to_bf16_bits
from polyfuse.core.target.interface import (
    SDK_VERSION,
    Availability,
    Capabilities,
    Launch,
    Launcher,
    Point,
    ReplayFacts,
    Route,
    Runner,
    Schedule,
    Source,
    Status,
    Target,
    Workshop,
)
from polyfuse.core.target.key_blocks import BlockStates, split_keys, unmasked
from polyfuse.core.target.loops import collapse_rows, collapse_stages, copy_masked, repeated
from polyfuse.core.target.matmul import Matmul
from polyfuse.core.target.reductions import split_reduction
from polyfuse.core.target.row_sums import is_sum_across_rows, split_sums, sums_across_rows
from polyfuse.core.target.scans import split_scan
from polyfuse.core.target.split_k import split_contraction
from polyfuse.core.target.unrolling import unroll_residues, unroll_stages
from polyfuse.core.target.writer import Names, SourceWriter, plain, unused_names

__all__ = [
    "OPERATIONS",
    "SDK_VERSION",
    "Argument",
    "Attend",
    "Attention",
    "Availability",
    "Axis",
    "BlockAttention",
    "BlockStates",
    "Bounds",
    "Buffer",
    "BuildError",
    "Capabilities",
    "Combiner",
    "Compound",
    "Const",
    "Contraction",
    "Copier",
    "DType",
    "Dot",
    "Index",
    "IndexTest",
    "IndexValue",
    "Indirect",
    "Kernel",
    "Launch",
    "Launcher",
    "Load",
    "Loop",
    "Matmul",
    "Names",
    "NestBuilder",
    "Op",
    "Origin",
    "Point",
    "PolyfuseWarning",
    "Product",
    "Reduce",
    "ReplayFacts",
    "Role",
    "Route",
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
    "WeightedSum",
    "Workshop",
    "access",
    "apply",
    "as_index",
    "at_least",
    "bf16_bits_to_f32",
    "ceil_divide",
    "collapse_rows",
    "collapse_stages",
    "combiners",
    "conjuncts",
    "const",
    "copy_masked",
    "dependencies",
    "dot",
    "expand",
    "f32_to_bf16_bits",
    "holds_all",
    "idioms",
    "index_value",
    "indices",
    "is_sum_across_rows",
    "load",
    "loaded",
    "maximum",
    "minimum",
    "needed_for",
    "nonnegative",
    "operands",
    "pip_command",
    "plain",
    "product",
    "ravel",
    "repeated",
    "row_major",
    "select",
    "split_contraction",
    "split_keys",
    "split_reduction",
    "split_scan",
    "split_sums",
    "sums_across_rows",
    "unmasked",
    "unravel",
    "unroll_residues",
    "unroll_stages",
    "unused_names",
    "value_range",
]


def __getattr__(name: str) -> None:
    if name == "as_attention":
        raise TargetError("a plugin uses as_attention, which SDK 2 replaces by BlockAttention.of")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

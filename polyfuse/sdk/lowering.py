"""For `Target.lowerings`. Import it there: running a compiled program needs none of it."""

from polyfuse.core.ir.scalar import as_position, const, in_range
from polyfuse.core.lowering.channels_last import (
    FEW_CHANNELS,
    ChannelsLastConvolutions,
    channels_last,
)
from polyfuse.core.lowering.common import all_of, cast, result, widened
from polyfuse.core.lowering.convolutions import Convolutions, Settings
from polyfuse.core.lowering.elementwise import map_elements
from polyfuse.core.lowering.graph import Graph, Scalar
from polyfuse.core.lowering.grouped_matmuls import depth_in_groups, integer_matmul, rows_in_groups
from polyfuse.core.lowering.matmuls import matmul, multiply_into
from polyfuse.core.lowering.reduction_loops import Reduction, short_window, simple
from polyfuse.core.lowering.registry import Unsupported, lowering_of
from polyfuse.core.lowering.sorts import is_permutation, sort_permutation
from polyfuse.core.lowering.tensor import Point as Coordinates
from polyfuse.core.lowering.tensor import Tensor
from polyfuse.core.lowering.views import narrowed
from polyfuse.core.lowering.wide_depthwise import WideDepthwise, filters_by_tap, pinned
from polyfuse.core.lowering.windows import Sliding, reading, sliding, tapped

__all__ = [
    "FEW_CHANNELS",
    "ChannelsLastConvolutions",
    "Convolutions",
    "Coordinates",
    "Graph",
    "Reduction",
    "Scalar",
    "Settings",
    "Sliding",
    "Tensor",
    "Unsupported",
    "WideDepthwise",
    "all_of",
    "as_position",
    "cast",
    "channels_last",
    "const",
    "depth_in_groups",
    "filters_by_tap",
    "in_range",
    "integer_matmul",
    "is_permutation",
    "lowering_of",
    "map_elements",
    "matmul",
    "multiply_into",
    "narrowed",
    "pinned",
    "reading",
    "result",
    "rows_in_groups",
    "short_window",
    "simple",
    "sliding",
    "sort_permutation",
    "tapped",
    "widened",
]

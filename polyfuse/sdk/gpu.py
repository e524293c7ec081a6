"""For the cost model of a GPU's schedules."""

from polyfuse.core.target.gpu import (
    LINE,
    SECTOR,
    Array,
    Footprint,
    division_cost,
    join_cost,
    operation_cost,
    power_above,
    power_below,
    share_of,
    splits,
    strides_of,
    typical,
    waves,
    words,
)

__all__ = [
    "LINE",
    "SECTOR",
    "Array",
    "Footprint",
    "division_cost",
    "join_cost",
    "operation_cost",
    "power_above",
    "power_below",
    "share_of",
    "splits",
    "strides_of",
    "typical",
    "waves",
    "words",
]

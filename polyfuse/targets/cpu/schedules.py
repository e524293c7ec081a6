"""The launches of a kernel. Only attention has several: for its mask, and to share out its keys."""

from __future__ import annotations

from dataclasses import replace

from polyfuse.sdk import (
    BlockAttention,
    BlockStates,
    Kernel,
    Launch,
    Load,
    Loop,
    Schedule,
    Store,
    load,
    product,
    split_keys,
    unused_names,
)
from polyfuse.targets.cpu.attention import FEW_QUERIES

_KEY_BLOCK = 64  # as in attention.h
# Both divide the blocks of `flex_attention`. Long keys come from memory, so more rows share them.
_ROWS, _ROWS_FOR_LONG_KEYS, _LONG_KEYS = 64, 128, 4096
# Decoding is split into about this many tasks, whatever the number of threads, to keep its bits.
_TASKS, _KEYS_IN_TURN = 32, 256


def schedule(kernel: Kernel) -> Schedule:
    attention = BlockAttention.of(kernel.nests[0]) if kernel.nodes else None
    if attention is None or any(isinstance(s, Store) for s in attention.stage.body):
        return [Launch(kernel)]
    names, after = unused_names(kernel), []

    def launch(suffix: str, nest: Loop, **settings: object) -> Launch:
        return Launch(replace(kernel, name=kernel.name + suffix, nests=(nest,)), settings)

    if (parts := _parts(attention)) > 1:
        partial, final = split_keys(attention, parts, _KEYS_IN_TURN, names)
        attention, after = BlockAttention.of(partial), [launch("_final", final)]
        assert attention is not None
    if not attention.conditions:
        return [Launch(kernel)]
    rows = _ROWS_FOR_LONG_KEYS if attention.key.extent.hint >= _LONG_KEYS else _ROWS
    states, nest = BlockStates(attention, rows, _KEY_BLOCK), attention.nest
    finding, table = states.table(names)
    first = load(table, [states.line({axis: axis.index for axis in nest.axes}) * states.length])
    assert isinstance(first, Load)
    main = launch("", Loop(nest.axes, (first, *nest.body)), states=table.name, rows=rows)
    return [launch("_states", finding), main, *after]


def _parts(attention: BlockAttention) -> int:
    if attention.attend is None or attention.queries.interval[1] > FEW_QUERIES:
        return 1
    batches = max(product(axis.extent for axis in attention.batches).hint, 1)
    return min(_TASKS // batches, attention.key.extent.hint // (2 * _KEYS_IN_TURN))

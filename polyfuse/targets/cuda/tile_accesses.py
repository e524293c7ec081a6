"""Loads and stores of one nest, and the barriers that keep a row's accesses in order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from polyfuse.sdk import Buffer, Const, DType, Load, Loop, Op, Slot, Store
from polyfuse.sdk.gpu import power_above
from polyfuse.targets.cuda import scalars
from polyfuse.targets.cuda.scope import Scope, Tile, common_shape, conjunction
from polyfuse.targets.cuda.traffic import side_by_side


@dataclass(frozen=True)
class Lanes:
    """The tile of the loop being written: its shape, and its masks for ragged ends."""

    shape: tuple[int, ...] = ()
    masks: tuple[Tile, ...] = ()

    def masks_for(self, shape: tuple[int, ...]) -> list[Tile]:
        """The masks of the dimensions that a value of this shape spans."""
        return [mask for mask in self.masks if common_shape([mask, Tile("", shape)]) == shape]


class TileAccesses:
    """Stores are delayed for as long as possible, so that all loads are in flight together."""

    def __init__(self, nest: Loop, scope: Scope) -> None:
        self._written = {x.buffer for x in nest.accesses if isinstance(x, Store)}
        self._scope = scope
        self._waiting: list[tuple[Store, Lanes]] = []
        self._unordered: set[tuple[Buffer, str]] = set()  # accesses since the last barrier

    def _order(self, buffer: Buffer, mode: str) -> None:
        """Write a barrier before a conflicting access, which may map elements to other threads."""
        commutes = mode not in ("set", "last")
        if any(b is buffer and not (commutes and m == mode) for b, m in self._unordered):
            self._scope.out.line("tl.debug_barrier()")
            self._unordered.clear()
        self._unordered.add((buffer, mode))

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        """A loop or a branch, whose barriers may never be reached."""
        self.flush()
        before = set(self._unordered)
        with self._scope.block(opening):
            yield
            self.flush()
        self._unordered |= before

    def _pointer(self, access: Load | Store) -> Tile:
        base = self._scope.known[access.buffer]
        if access.address == 0:
            return base
        # A constant that comes last goes into the instruction, so neighbours share the rest.
        constant = access.address.constant * access.address.varies
        offset = self._scope.index(access.address - constant)
        text = f"{base} + ({offset})" if " " in offset.text else f"{base} + {offset}"
        return Tile(f"{text} + {constant}".replace("+ -", "- ") if constant else text, offset.shape)

    def load(self, load: Load, lanes: Lanes, contiguous: bool, policy: str) -> Tile:
        """`contiguous` says that the load moves along the tile's contiguous dimension."""
        if any(store.buffer is load.buffer for store, _ in self._waiting):
            self.flush()
        self._order(load.buffer, "load")
        pointer = self._pointer(load)
        own = None if load.mask is None else self._scope.value(load.mask)
        shape = common_shape([pointer, own])
        # Triton would broadcast a row that was loaded in its own shape through shared memory.
        if shape and contiguous:
            shape = lanes.shape
        mask = conjunction([*lanes.masks_for(shape), own])
        arguments = [pointer.spread(shape), *[mask] * (mask is not None)]
        extras = f', eviction_policy="{policy}"' if policy else ""
        if own is not None:
            zero = Const(0, DType.I8) if load.dtype.is_bool else Const(0, load.dtype)
            extras = f", {scalars.constant(zero)}{extras}"
        text = f"tl.load({', '.join(map(str, arguments))}{extras})" + " != 0" * load.dtype.is_bool
        define = self._scope.assign if load.buffer in self._written else self._scope.share
        return define(f"{self._scope.known[load.buffer]}_at", text, shape)

    def store(self, store: Store, lanes: Lanes) -> None:
        self._waiting.append((store, lanes))

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        lanes = dict(waiting)
        stores = [store for store, _ in waiting]
        is_plain = len({*lanes.values()}) == 1 and all(x.mode == "set" for x in stores)
        # Stores that may meet keep their order.
        can_move = is_plain and _are_apart(stores) and all(x.shape for x in lanes.values())
        if not can_move:
            for store, own in waiting:
                self._order(store.buffer, store.mode)
                self._write(store, own)
            return
        for buffer in dict.fromkeys(store.buffer for store in stores):
            self._order(buffer, "set")
        for first, *others in side_by_side(stores):
            if others:
                self._write_row([first, *others], lanes[first])
            else:
                self._write(first, lanes[first])

    def _write_row(self, stores: list[Store], lanes: Lanes) -> None:
        """Join them along a new last dimension, which Triton then gives to neighbouring lanes."""
        scope, width = self._scope, power_above(len(stores))
        values = [scope.value(x.value).spread(lanes.shape).text for x in stores]
        values += values[-1:] * (width - len(stores))
        while half := len(values) // 2:
            values = [
                f"tl.join({a}, {b})" for a, b in zip(values[:half], values[half:], strict=True)
            ]
        text = f"tl.reshape({values[0]}, {[*lanes.shape, width]})"
        row = scope.assign("row", text + ".to(tl.int8)" * stores[0].buffer.dtype.is_bool)
        column = scope.share("column", f"tl.arange(0, {width})")
        masks = [f"tl.expand_dims({mask}, -1)" for mask in lanes.masks]
        masks += [f"({column} < {len(stores)})"] * (width > len(stores))
        pointer = f"tl.expand_dims({self._pointer(stores[0]).spread(lanes.shape)}, -1) + {column}"
        scope.out.line(f"tl.store({pointer}, {row}{', ' * bool(masks)}{' & '.join(masks)})")

    def _write(self, store: Store, lanes: Lanes) -> None:
        scope, dtype = self._scope, store.buffer.dtype
        pointer, value = self._pointer(store), scope.value(store.value)
        own = None if store.mask is None else scope.value(store.mask)
        shape = common_shape([pointer, value, own]) if store.mode == "any" else lanes.shape
        mask = conjunction([*lanes.masks_for(shape), own])
        if store.mode == "any" and mask is not None and not pointer.shape and dtype is DType.I64:
            scope.out.line(f"gpu.store_any({pointer}, {value}, {mask})")
            return
        text = f"{value}.to(tl.int8)" if dtype.is_bool else value.text
        arguments = f"{pointer.spread(shape)}, {text}" + (f", {mask}" if mask else "")
        if store.mode in ("set", "last", "any"):
            scope.out.line(f"tl.store({arguments})")
        elif store.mode == "add" or (store.mode != "mul" and dtype.is_integer):
            scope.out.line(f'tl.atomic_{store.mode}({arguments}, sem="relaxed")')
        else:
            self._exchange(store, value, mask, shape)

    def _exchange(
        self, store: Store, value: Tile, mask: Tile | None, shape: tuple[int, ...]
    ) -> None:
        """Accumulate by compare-and-swap, retrying until every lane has succeeded.

        Triton's swap has no mask, so a lane with nothing to do swaps element 0 for itself.
        """
        scope, dtype = self._scope, store.buffer.dtype
        bits = scalars.same_width_integer(dtype)
        join = Op(store.mode, (Slot(dtype), Slot(dtype)), dtype)
        everyone = f"tl.full({list(shape)}, True, tl.int1)"
        todo = scope.assign("todo", f"{everyone} & {mask}" if mask else everyone, shape)
        base = scope.known[store.buffer]
        offset = f"tl.where({todo}, {scope.typed(store.address)}, 0)"
        target = scope.assign(
            "target", f"({base} + {offset}).to(tl.pointer_type({scalars.type_name(bits)}))"
        )
        seen = scope.assign("seen", f"tl.load({target}, {todo})")
        with scope.block(f"while {_count(todo)} > 0:"):
            joined = scope.assign(
                "joined", scalars.expression(join, [scalars.bitcast(seen.text, dtype), value.text])
            )
            wanted = scope.assign(
                "wanted", f"tl.where({todo}, {scalars.bitcast(joined.text, bits)}, {seen})"
            )
            found = scope.assign(
                "found", f'tl.atomic_cas({target}, {seen}, {wanted}, sem="relaxed")'
            )
            scope.out.line(f"{todo} = {todo} & ({found} != {seen}) & ({wanted} != {seen})")
            scope.out.line(f"{seen} = {found}")


def _are_apart(stores: list[Store]) -> bool:
    """Whether those of each buffer differ by constants. No two rows store to one element."""
    starts = {(x.buffer, x.address - x.address.constant) for x in stores}
    is_distinct = len({(x.buffer, x.address) for x in stores}) == len(stores)
    return is_distinct and len(starts) == len({x.buffer for x in stores})


def _count(flags: Tile) -> str:
    text = f"{flags}.to(tl.int32)"
    for _ in flags.shape:
        text = f"gpu.reduce({text}, 0, lib.add, keep_dims=False)"
    return text

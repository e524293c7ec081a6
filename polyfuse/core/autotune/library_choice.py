"""`max-autotune`: time a generated node against its library call, and remember which won."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from polyfuse.core.autotune import tuner
from polyfuse.core.build.cache import Cache, key_of
from polyfuse.core.build.emitting import emit
from polyfuse.core.errors import BuildError, PolyfuseWarning, TargetError
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.index import Size
from polyfuse.core.ir.program import Call, Host, Program, Step, map_leaves
from polyfuse.core.options import Options
from polyfuse.core.passes.analysis.dataflow import numbers_used, with_role
from polyfuse.core.passes.context import Context, Offer
from polyfuse.core.passes.flatten import fingerprint, flatten
from polyfuse.core.passes.prove_bounds import prove_bounds
from polyfuse.core.plugins.registry import Selected
from polyfuse.core.target.interface import Runner
from polyfuse.core.target.plain_loops import schedules_of

# Compiles a program as it stands, with no passes.
Linker = Callable[[Program, Options], Runner]


class LibraryChoice:
    """Times a generated kernel against the library calls and kernels that it would replace."""

    def __init__(self, selected: Selected, options: Options, link: Linker) -> None:
        self._selected, self._target, self._link = selected, selected.target, link
        self._options = replace(
            options, mode="max-autotune-no-cudagraphs", strict=True, checked=False
        )
        self._cache = Cache(options.cache_dir)
        self._known: dict[Hashable, bool] = {}

    def __call__(self, offer: Offer) -> bool:
        flat = flatten(offer.kernel, self._target.capabilities(), specialise=True).kernel
        if (likeness := fingerprint(flat)) not in self._known:
            sources = emit(self._target, schedules_of(self._target, flat)[0])
            texts = [key_of(s.text, s.binary, s.facts) for s in sources]
            hints = [size.hint for size in flat.sizes]
            calls = [_described(step) for step in offer.steps if isinstance(step, Call)]
            key = key_of(tuner.machine(self._selected), torch.__version__, texts, hints, calls)
            self._known[likeness] = self._remembered(key, offer)
        return self._known[likeness]

    def _remembered(self, key: str, offer: Offer) -> bool:
        match self._cache.get(key):
            case {"generated": bool(known)}:
                return known
        try:
            wins = self._race(offer)
        except (BuildError, TargetError, torch.OutOfMemoryError):
            return False
        self._cache.put(key, {"generated": wins})
        return wins

    def _race(self, offer: Offer) -> bool:
        kernel, results = offer.kernel, tuple(offer.results)
        roots = [r for r in dict.fromkeys(b.root for b in kernel.buffers) if r not in results]
        numbers = sorted({n for step in offer.steps for n in numbers_used(step)}, key=str)
        sizes = {size.name: size.hint for size in numbers if isinstance(size, Size)}
        hosts = [host for host in numbers if isinstance(host, Host)]
        lengths = [size.index for size in numbers if isinstance(size, Size)]

        def linked(steps: tuple[Step, ...], own: tuple[Buffer, ...], mode: str) -> Runner:
            program = with_role(
                Program((*roots, *hosts, *lengths), steps, results), roots, Role.INPUT
            )
            program = with_role(program, own, Role.TEMPORARY)
            program = prove_bounds(program, Context(self._target))
            return self._link(program, replace(self._options, mode=mode))

        def outcome(run: Runner) -> tuple[Callable[[], object], list[Tensor]]:
            generator = torch.Generator(self._target.device).manual_seed(0)
            tensors = {root: self._made_up(root, offer, sizes, generator) for root in roots}
            arguments: list[Any] = [*tensors.values(), *[1] * len(hosts), *sizes.values()]
            made = [*run(list(arguments)), *(tensors[r] for r in roots if r in kernel.writes)]
            self._target.synchronize()
            return lambda: run(list(arguments)), [tensor.flatten() for tensor in made]

        library, wanted = outcome(linked(offer.steps, (), "default"))
        generated, got = outcome(linked((kernel,), results, self._options.mode))
        if not tuner.agree(kernel, got, wanted):
            message = f"tuning {kernel.name}: rejected the generated kernel, whose results"
            warnings.warn(f"{message} disagree with the library's", PolyfuseWarning, stacklevel=1)
            return False
        return tuner.fastest(self._target, [library, generated]) == 1

    def _made_up(
        self, root: Buffer, offer: Offer, sizes: dict[str, int], generator: torch.Generator
    ) -> Tensor:
        """Synthetic data. Floats are multiples of 1/8, so that sums are exact in any order."""
        views = [b for step in offer.steps for b in step.buffers if b.root is root]
        reach = max(b.span.evaluate(sizes) * b.dtype.itemsize for b in (root, *views))
        memory = self._target.allocator()(
            (-(-reach // root.dtype.itemsize),), (1,), root.dtype.torch
        )
        if root.dtype.is_float:
            tuner.draw_eighths(memory, -4, 4, generator)
        else:
            memory.random_(2, generator=generator)
        layout = map_leaves((root.shape, root.strides, root.offset), lambda x: x.evaluate(sizes))
        return memory.as_strided(*layout)


def _described(call: Call) -> str:
    """A description of all that a library call's speed depends on, for the cache key."""
    layouts = [(x.dtype, x.shape, x.strides) for x in call.buffers]
    return f"{call.op} {map_leaves(tuple(layouts), str)}"

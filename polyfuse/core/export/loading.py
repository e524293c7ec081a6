"""Running an exported file. On like hardware this imports neither Dynamo nor the compiler."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from polyfuse.core.build import builds, forks
from polyfuse.core.driver import serialise
from polyfuse.core.errors import BuildError, TargetError
from polyfuse.core.export import structure
from polyfuse.core.export.manifest import read, state_of, use_of, weights_of
from polyfuse.core.export.signature import Shapes, Signature
from polyfuse.core.ir.parser import parse
from polyfuse.core.options import Options
from polyfuse.core.plugins import registry, resets
from polyfuse.core.plugins.registry import Selected
from polyfuse.core.runtime import serialised
from polyfuse.core.runtime.executable import Use
from polyfuse.core.target.interface import Runner

_SHAPES_REMEMBERED = 256


def built_for(selected: Selected) -> list[str]:
    """What the built kernels depend on. They are used only where all of it is the same."""
    target = selected.target
    return [selected.name, target.device.type, target.hardware(), serialised.code_digest(target)]


@forks.held_off()
def load(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    target: str | None = None,
    **options: Any,
) -> Exported:
    """The program in a file from `polyfuse.export`. Trust the file as you would any program.

    It runs on the device and the target that it was exported for, unless others are named. The
    other options are those of `compile`.
    """
    stored = read(path)
    manifest = stored.manifest
    chosen = Options.resolve({**manifest["options"], "target": target, **options})
    place, name = _place(device, chosen.target, manifest)
    selected = registry.select_to_load(name, place)
    state, variants = state_of(manifest), []
    for facts in manifest["variants"]:
        use = use_of(facts["inputs"], state)
        run = _restored(facts["built"], stored.artifacts, selected, chosen, use)
        rebuilt = run is None
        run = run or _rebuilt(facts["ir"], registry.select(name, place), place, chosen, use)
        signature = Signature(facts["signature"], place)
        variants.append(_Variant(run, signature, facts["inputs"], facts["result"], rebuilt))
    with torch.inference_mode(False):
        weights = weights_of(stored, place)
        initial = {name: None if name in manifest["zeros"] else weights[name] for name in state}
        weights |= {name: _copy(x) for name, x in initial.items() if x is not None}
    return Exported(variants, weights, initial, place, selected)


def _place(
    device: str | torch.device | None, target: str | None, manifest: Mapping[str, Any]
) -> tuple[torch.device, str | None]:
    asked = manifest["device"] if device is None else device
    if target is None and str(asked).partition(":")[0] == manifest["device"]:
        target = manifest["target"]
    try:
        return registry.place(asked, target)
    except TargetError as error:
        if device is not None:
            raise
        advice = "pass device= to run it on another"
        raise TargetError(f"the program was exported for {asked}; {advice} ({error})") from None


def _restored(
    built: Any, stored: Sequence[bytes], selected: Selected, options: Options, use: Use
) -> Runner | None:
    same = built and built["for"] == built_for(selected)
    if not same or options.checked or (options.tunes and not built["tuned"]):
        return None
    # Calls in the serialised program name the very device that it was built on.
    if built["device"] != str(selected.target.device):
        return None
    sources = serialised.sources_of(built["image"])
    artifacts = [stored[number] for number in built["artifacts"]]
    try:
        launchers = builds.load_all(selected.target, sources, artifacts, options)
    except (BuildError, TargetError):  # such as for an older C library, or an older driver
        return None
    return serialise.restore(built["image"], iter(launchers), selected, options, use).run


def _rebuilt(
    ir: str, selected: Selected, place: torch.device, options: Options, use: Use
) -> Runner:
    # These are slow to import.
    from polyfuse.core.driver.compiler import compile_program
    from polyfuse.core.export.relowering import for_target

    program = for_target(parse(ir), selected, place, options)
    return compile_program(program, selected, options, use).run


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


@dataclass(frozen=True, eq=False)
class _Variant:
    """The program for some of the shapes. Each of `slots` is an argument's number, or a weight."""

    run: Runner
    signature: Signature
    slots: Sequence[Any]
    result: structure.Node
    rebuilt: bool

    @functools.cached_property
    def arguments(self) -> list[tuple[int, int]]:
        return [(at, slot) for at, slot in enumerate(self.slots) if isinstance(slot, int)]


def _chosen(variants: Sequence[_Variant], shapes: Shapes) -> _Variant:
    """The first that takes these shapes. Failing that, the nearest one says what is wrong."""
    for variant in variants:
        if variant.signature.misfit(shapes) is None:
            return variant
    nearest = next((x for x in variants if x.signature.has_fixed_sizes(shapes)), variants[-1])
    raise ValueError(nearest.signature.misfit(shapes))


class Exported:
    """A loaded program. Call it as the model was called; it records no gradients.

    `rebuilt` says whether it had to be compiled from its IR.
    """

    def __init__(
        self,
        variants: Sequence[_Variant],
        weights: Mapping[str, torch.Tensor],
        initial: Mapping[str, torch.Tensor | None],
        device: torch.device,
        selected: Selected,
    ) -> None:
        """`initial` has the first values of the weights that are state, with None for zeros."""
        self.device, self.target = device, selected.name
        self.rebuilt = any(variant.rebuilt for variant in variants)
        self._variants, self._weights, self._initial = variants, weights, initial
        self._selected, self._signature = selected, variants[-1].signature
        self._choose = functools.lru_cache(_SHAPES_REMEMBERED)(functools.partial(_chosen, variants))
        self._inputs = {
            variant: [weights[x["name"]] if isinstance(x, dict) else None for x in variant.slots]
            for variant in variants
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self._signature.tensors(args, kwargs)
        variant = self._choose(tuple([tensor.shape for tensor in given]))
        variant.signature.check_memory(given)
        resets.release_at_next_reset(self._selected.target)
        with torch.no_grad(), self._without_autocast():
            tensors = variant.signature.laid_out(given)
            inputs = list(self._inputs[variant])
            for place, number in variant.arguments:
                inputs[place] = tensors[number]
            outputs = variant.run(inputs)
            for number in variant.signature.written:
                if tensors[number] is not given[number]:
                    given[number].copy_(tensors[number])
                torch.autograd.graph.increment_version(given[number])
        return structure.build(variant.result, outputs)

    def reset(self) -> None:
        """Give the state, such as a KV cache, the values that it was exported with."""
        for name, first in self._initial.items():
            if first is None:
                self._weights[name].zero_()
            else:
                self._weights[name].copy_(first)

    def clone(self) -> Exported:
        """A program that shares the weights and the kernels, and has a copy of the state."""
        with torch.inference_mode(False):
            weights = {**self._weights, **{x: _copy(self._weights[x]) for x in self._initial}}
        return Exported(self._variants, weights, self._initial, self.device, self._selected)

    def __deepcopy__(self, memo: dict[int, Any]) -> Exported:
        return self.clone()

    def _without_autocast(self) -> contextlib.AbstractContextManager[object]:
        """Turn autocast off, since the export fixed the dtypes."""
        if torch.is_autocast_enabled(self.device.type):
            return torch.autocast(self.device.type, enabled=False)
        return contextlib.nullcontext()

    def __repr__(self) -> str:
        return f"<exported program ({self._signature}) on the {self.target!r} target>"

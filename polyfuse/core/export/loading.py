"""Running an exported file. On like hardware this imports neither Dynamo nor the compiler."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from polyfuse.core.build import builds, forks
from polyfuse.core.driver import serialise
from polyfuse.core.errors import BuildError, TargetError
from polyfuse.core.export import archive, neutral, structure
from polyfuse.core.export.signature import Signature
from polyfuse.core.ir.parser import parse
from polyfuse.core.options import Options
from polyfuse.core.plugins import registry, resets
from polyfuse.core.plugins.registry import Selected
from polyfuse.core.runtime import operators, serialised
from polyfuse.core.runtime.executable import Use
from polyfuse.core.target.interface import Runner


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
    stored = archive.read(path)
    manifest = stored.manifest
    chosen = Options.resolve({**manifest["options"], "target": target, **options})
    place, name = _place(device, chosen.target, manifest)
    selected = registry.select_to_load(name, place)
    slots = manifest["inputs"]
    use = Use(stable=frozenset(n for n, slot in enumerate(slots) if isinstance(slot, dict)))
    run = _restored(stored, selected, chosen, use)
    rebuilt = run is None
    run = run or _rebuilt(manifest, registry.select(name, place), place, chosen, use)
    with torch.inference_mode(False):
        weights = _weights(slots, stored.weights, place)
    return Exported(run, manifest, weights, place, selected, rebuilt)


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
    stored: archive.Archive, selected: Selected, options: Options, use: Use
) -> Runner | None:
    built = stored.manifest["built"]
    same = built and built["for"] == built_for(selected)
    if not same or options.checked or (options.tunes and not built["tuned"]):
        return None
    # Calls in the serialised program name the very device that it was built on.
    if built["device"] != str(selected.target.device):
        return None
    sources = serialised.sources_of(built["image"])
    artifacts = [stored.artifacts[number] for number in built["artifacts"]]
    try:
        launchers = builds.load_all(selected.target, sources, artifacts, options)
    except (BuildError, TargetError):  # such as for an older C library, or an older driver
        return None
    return serialise.restore(built["image"], iter(launchers), selected, options, use).run


def _rebuilt(
    manifest: Mapping[str, Any], selected: Selected, place: torch.device, options: Options, use: Use
) -> Runner:
    from polyfuse.core.driver.compiler import compile_program  # It is slow to import.

    program = neutral.placed(parse(manifest["ir"]), selected, place)
    return compile_program(program, selected, options, use).run


def _weights(
    slots: Sequence[Any], stored: Mapping[str, torch.Tensor], place: torch.device
) -> list[Any]:
    """The program's inputs, with None for each argument."""
    tensors: dict[str, torch.Tensor] = {}
    for slot in (slot for slot in slots if isinstance(slot, dict)):
        if (name := slot["name"]) not in tensors:
            tensor = stored[name].to(slot["device"] or place)
            layout = tensor.shape, slot["strides"], tensor.dtype
            tensors[name] = operators.conform(tensor, *layout, 1, name)
    return [tensors[slot["name"]] if isinstance(slot, dict) else None for slot in slots]


class Exported:
    """A loaded program. Call it as the model was called; it records no gradients.

    `rebuilt` says whether it had to be compiled from its IR.
    """

    def __init__(
        self,
        run: Runner,
        manifest: Mapping[str, Any],
        weights: list[Any],
        device: torch.device,
        selected: Selected,
        rebuilt: bool,
    ) -> None:
        self.device, self.target, self.rebuilt = device, selected.name, rebuilt
        self._selected = selected
        self._run, self._weights, self._result = run, weights, manifest["result"]
        self._signature = Signature(manifest["signature"], device)
        self._places = [(n, s) for n, s in enumerate(manifest["inputs"]) if isinstance(s, int)]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self._signature.tensors(args, kwargs)
        resets.release_at_next_reset(self._selected.target)
        with torch.no_grad(), self._without_autocast():
            tensors = self._signature.laid_out(given)
            inputs = list(self._weights)
            for place, number in self._places:
                inputs[place] = tensors[number]
            outputs = self._run(inputs)
            for number in self._signature.written:
                if tensors[number] is not given[number]:
                    given[number].copy_(tensors[number])
                torch.autograd.graph.increment_version(given[number])
        return structure.build(self._result, outputs)

    def _without_autocast(self) -> contextlib.AbstractContextManager[object]:
        """Turn autocast off, since the export fixed the dtypes."""
        if torch.is_autocast_enabled(self.device.type):
            return torch.autocast(self.device.type, enabled=False)
        return contextlib.nullcontext()

    def __repr__(self) -> str:
        return f"<exported program ({self._signature}) on the {self.target!r} target>"

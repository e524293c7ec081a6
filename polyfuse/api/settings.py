"""The keywords of `compile`, checked and completed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import torch

from polyfuse.core.options import Options, suggestion
from polyfuse.core.plugins import registry

KEYWORDS = ("device", "dynamic", "fullgraph", *(field.name for field in fields(Options)))


@dataclass(frozen=True)
class Settings:
    options: Options
    device: torch.device | None
    dynamic: bool | None
    fullgraph: bool

    @staticmethod
    def resolve(keywords: Mapping[str, Any]) -> Settings:
        """Check the keywords now, so that a mistake does not wait for the first call."""
        for name in keywords:
            if name not in KEYWORDS:
                raise TypeError(f"there is no option {name!r}{suggestion(name, KEYWORDS)}")
        rest = dict(keywords)
        device = rest.pop("device", None)
        dynamic, fullgraph = _flag(rest, "dynamic"), _flag(rest, "fullgraph")
        options = Options.resolve(rest)
        if device is not None:
            device, target = registry.place(device, options.target)
            options = replace(options, target=target)
            registry.select(target, device)
        elif options.target:
            registry.plugin(options.target)
        return Settings(options, device, dynamic, bool(fullgraph))

    def keywords(self) -> dict[str, Any]:
        own = {"device": self.device, "dynamic": self.dynamic, "fullgraph": self.fullgraph}
        return own | asdict(self.options)


def _flag(keywords: dict[str, Any], name: str) -> bool | None:
    value = keywords.pop(name, None)
    if value is None or isinstance(value, bool):
        return value
    raise TypeError(f"{name} must be True or False, not {value!r}")

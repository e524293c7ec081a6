"""Inductor's options and modes, which libraries pass to whatever compiles for them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from polyfuse.core.errors import PolyfuseWarning
from polyfuse.core.options import MODES, Options
from polyfuse.core.torch_internals import inductor

_RENAMED = {"fallback_random": "eager_random"}
_REPLAYS, _TUNES = "triton.cudagraphs", "max_autotune"
_MODE_OF = {
    (False, False): "default",
    (True, False): "reduce-overhead",
    (True, True): "max-autotune",
    (False, True): "max-autotune-no-cudagraphs",
}


def translated(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Our options, with the mode. Inductor's others are dropped with a warning; wrong ones stay."""
    given = {str(name).replace("-", "_"): value for name, value in (options or {}).items()}
    given = {_RENAMED.get(name, name): value for name, value in given.items()}
    mode, ignored = mode or given.pop("mode", None), []
    if mode is not None and mode not in MODES and mode in inductor.modes():
        mode, ignored = "default", [f"mode={mode!r}"]
    if _REPLAYS in given or _TUNES in given:
        usual = Options.resolve({"mode": mode, "checked": False})
        replays, tunes = given.pop(_REPLAYS, usual.replays), given.pop(_TUNES, usual.tunes)
        mode = _MODE_OF[bool(replays), bool(tunes)]
    if others := given.keys() - {field.name for field in fields(Options)}:
        ignored += sorted(others & inductor.options())
    if ignored:
        message = f"Polyfuse has nothing like Inductor's {', '.join(ignored)}, and ignores that"
        warnings.warn(message, PolyfuseWarning, stacklevel=1)
    kept = {name: value for name, value in given.items() if name not in ignored}
    return kept | ({"mode": mode} if mode else {})

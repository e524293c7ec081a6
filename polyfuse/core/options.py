"""The compiler's options."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_TRUTH = {"1": True, "true": True, "yes": True, "on": True}
_TRUTH |= {"0": False, "false": False, "no": False, "off": False}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is also a keyword of `polyfuse.compile`, and the variable `POLYFUSE_<NAME>`."""

    target: str | None = None
    mode: str = "default"
    strict: bool = False
    checked: bool = False
    freezing: bool = False
    eager_random: bool = False
    higher_order: bool = False
    memory_budget: int | float | None = None
    cache_dir: str | None = None
    build_jobs: int | None = None
    build_timeout: float = 300.0

    @property
    def tunes(self) -> bool:
        return self.mode.startswith("max-autotune")

    @property
    def replays(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune") and not self.checked

    @staticmethod
    def resolve(given: Mapping[str, Any] | None = None) -> Options:
        """The options that are `given` and not None, then the environment's, then the defaults."""
        given = given or {}
        kinds = {field.name: str(field.type).removesuffix(" | None") for field in fields(Options)}
        for name in given:
            if name not in kinds:
                raise TypeError(f"there is no option {name!r}{suggestion(str(name), kinds)}")
        values = {}
        for name, kind in kinds.items():
            variable = f"POLYFUSE_{name.upper()}"
            if given.get(name) is not None:
                values[name] = _converted(name, given[name], kind)
            elif text := os.environ.get(variable, "").strip():
                values[name] = _converted(variable, text, kind)
        if (mode := values.get("mode", "default")) not in MODES:
            raise ValueError(f"there is no mode {mode!r}{suggestion(mode, MODES)}")
        return Options(**values)


def suggestion(wrong: str, names: Iterable[str]) -> str:
    """The end of a message about a misspelt name."""
    names = list(names)
    nearest = difflib.get_close_matches(wrong, names, n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else f"; choose from {', '.join(names)}"


def _converted(name: str, value: Any, kind: str) -> Any:
    if kind == "bool":
        if (truth := _TRUTH.get(str(value).lower())) is None:
            raise ValueError(f"{name} must be true or false (1 or 0), not {value!r}")
        return truth
    if kind == "int | float":
        return _budget(name, value)
    if kind == "str":
        if not isinstance(value, (str, os.PathLike)):
            raise TypeError(f"{name} must be a string, not {value!r}")
        return os.fspath(value)
    try:
        number = int(str(value)) if kind == "int" else float(value)
    except (TypeError, ValueError):
        number = 0
    if not number > 0:
        whole = "whole " if kind == "int" else ""
        raise ValueError(f"{name} must be a positive {whole}number, not {value!r}")
    return number


def _budget(name: str, value: Any) -> int | float:
    """A share as a float, or a number of bytes as an int."""
    found = re.fullmatch(
        r"\s*([\d.]+(?:e[+-]?\d+)?)\s*(?:([KMGT]?)(i?)B)?\s*", str(value), re.IGNORECASE
    )
    with contextlib.suppress(ValueError, OverflowError):
        if found is not None:
            number, prefix, binary = float(found[1]), found[2], found[3]
            if prefix is not None:
                power = " KMGT".index(prefix.upper() or " ")
                return int(number * (1024 if binary else 1000) ** power)
            if number <= 1 or number.is_integer():
                return number if number <= 1 else int(number)
    raise ValueError(f"{name} must be a share from 0 to 1, or bytes such as '2 GiB', not {value!r}")

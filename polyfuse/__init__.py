"""Polyfuse: a compiler for PyTorch models. See docs/usage.md."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from polyfuse.api.default import make_default
from polyfuse.core.build import cache as _cache
from polyfuse.core.build import forks as _forks  # noqa: F401  Its hooks must precede any compile.
from polyfuse.core.errors import (
    BuildError,
    FallbackError,
    InvalidIR,
    PolyfuseError,
    PolyfuseWarning,
    TargetError,
)

__all__ = [
    "BuildError",
    "FallbackError",
    "InvalidIR",
    "PolyfuseError",
    "PolyfuseWarning",
    "TargetError",
    "compile",
    "decomposition",
    "device",
    "explain",
    "export",
    "load",
    "make_default",
    "synchronize",
    "verify",
]

_cache.accept_artifacts()

# These need torch, so each is imported when it is first used.
_HOMES = {
    "compile": "polyfuse.api.compiling",
    "decomposition": "polyfuse.core.capture.aot.extensions",
    "device": "polyfuse.api.devices",
    "explain": "polyfuse.api.diagnosing",
    "export": "polyfuse.api.exporting",
    "load": "polyfuse.core.export.loading",
    "synchronize": "polyfuse.core.runtime.faults",
    "verify": "polyfuse.api.diagnosing",
}

if TYPE_CHECKING:
    __version__: str

    from polyfuse.api.compiling import compile
    from polyfuse.api.devices import device
    from polyfuse.api.diagnosing import explain, verify
    from polyfuse.api.exporting import export
    from polyfuse.core.capture.aot.extensions import decomposition
    from polyfuse.core.export.loading import load
    from polyfuse.core.runtime.faults import synchronize
else:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return _import_module("importlib.metadata").version(__name__)
        if name not in _HOMES:
            raise AttributeError(f"module 'polyfuse' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(_HOMES[name]), name)
        return value


def __dir__() -> list[str]:
    return __all__

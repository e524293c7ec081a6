"""Having `torch.compile` use Polyfuse wherever it would use Inductor.

`import torch` may import this, so this imports torch only when called.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

VARIABLE = "POLYFUSE_AS_DEFAULT"

# Given a model and the keywords of `torch.compile`, which now name Polyfuse.
Compiler = Callable[..., Any]


def make_default() -> None:
    """From now on `torch.compile` uses Polyfuse in place of Inductor, in child processes too."""
    import torch

    os.environ[VARIABLE] = "1"
    if not hasattr(torch.compile, "_polyfuse_redirected"):
        torch.compile = redirected(torch.compile)


def redirected(compiler: Compiler) -> Callable[..., Any]:
    """A stand-in for `torch.compile`, which hands to `compiler` the calls that are ours."""
    import torch

    original = inspect.unwrap(torch.compile)

    @functools.wraps(original)
    def compile(model: Any = None, **keywords: Any) -> Any:
        if model is None:
            return functools.partial(compile, **keywords)
        if not _is_ours(keywords):
            return original(model, **keywords)
        from polyfuse.core.inductor_options import translated
        from polyfuse.core.options import Options

        options = dict(keywords.get("options") or {})
        for_dynamo = {x: options.pop(x) for x in ("guard_filter_fn",) if x in options}
        options = translated(keywords.get("mode"), options)
        Options.resolve(options)  # A mistake should not wait for the first call.
        ours = {"backend": "polyfuse", "mode": None, "options": options | for_dynamo or None}
        return compiler(model, **keywords | ours)

    compile._polyfuse_redirected = True  # type: ignore[attr-defined]
    return compile


def _is_ours(keywords: dict[str, Any]) -> bool:
    import torch

    usual = getattr(torch.compiler, "get_default_backend", lambda: "inductor")()
    exports = (keywords.get("options") or {}).get("use_aoti")
    is_named = (keywords.get("backend") or usual) in ("inductor", "polyfuse")
    return is_named and not (exports or keywords.get("disable") or torch.compiler.is_exporting())

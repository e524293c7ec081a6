"""What `import torch` calls. It stands apart, so that other programs import nothing more."""

import os
import sys


def autoload() -> None:
    if os.environ.get("POLYFUSE_AS_DEFAULT") == "1":
        from polyfuse.api.default import make_default

        make_default()
    # An error here would break `import torch`, so this imports nothing of its own accord.
    cache = sys.modules.get("polyfuse.core.build.cache")
    if accept_artifacts := getattr(cache, "accept_artifacts", None):
        accept_artifacts()

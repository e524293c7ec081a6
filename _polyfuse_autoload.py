"""What `import torch` calls. It stands apart, so that other programs import nothing more."""

import os
import sys


def autoload() -> None:
    if os.environ.get("POLYFUSE_AS_DEFAULT") == "1":
        from polyfuse.api.default import make_default

        make_default()
    if "polyfuse" in sys.modules:
        from polyfuse.core.build.cache import accept_artifacts

        accept_artifacts()

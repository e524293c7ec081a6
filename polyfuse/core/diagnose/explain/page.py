"""A report as one HTML page. The page's script draws it from JSON, as text and never as markup."""

from __future__ import annotations

import json
import re
from importlib import resources
from typing import Any


def render(data: dict[str, Any]) -> str:
    files = resources.files(__package__)
    parts = {
        "STYLE": files.joinpath("page.css").read_text(encoding="utf-8"),
        "SCRIPT": files.joinpath("page.js").read_text(encoding="utf-8"),
        "DATA": json.dumps(data).replace("<", "\\u003c"),
    }
    template = files.joinpath("page.html").read_text(encoding="utf-8")
    return re.sub(r"/\*(STYLE|SCRIPT|DATA)\*/", lambda found: parts[found[1]], template)

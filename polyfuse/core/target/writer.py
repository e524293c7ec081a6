"""Helpers for generating source: indentation, unique identifiers, safe comments, constants."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from polyfuse.core.ir.kernel import Kernel

_LISTED_ORIGINS = 12


def plain(text: object, limit: int = 160) -> str:
    """`text` as one line of ASCII that is inert inside a comment of C, Python or an assembler."""
    line = re.sub(r"[^ -~]|\\", "_", str(text))
    # These would end a block comment, form a trigraph, or declare a Python file's encoding.
    line = re.sub(r"(\*(?=/)|/(?=\*)|\?(?=\?)|coding(?=[:=]))", r"\1 ", line)
    return line if len(line) <= limit else line[: limit - 3] + "..."


class Names:
    """Hands out identifiers that differ from each other and from the `reserved` words."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._counts: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        """`wish` itself if it is a free identifier, else something close to it."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_")
        name = stem = stem if stem[:1].isalpha() else f"v{stem}"
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}{'_' * stem[-1].isdigit()}{self._counts[stem]}"
        self._taken.add(name)
        return name


def unused_names(kernel: Kernel) -> Names:
    """Names for scratch buffers, which differ from those of the kernel's buffers and sizes."""
    buffers = *kernel.buffers, *kernel.locals
    return Names([x.name for x in buffers] + [x.name for x in kernel.sizes])


class SourceWriter:
    """Collects indented lines. `comment` is the language's mark for a comment to the line's end."""

    def __init__(self, comment: str = "//", indent: str = "    ") -> None:
        self._mark, self._indent = comment, indent
        self._lines: list[str] = []
        self._depth = 0

    def line(self, text: str = "") -> None:
        """Add code; each of its lines is indented."""
        margin = self._indent * self._depth
        self._lines.extend(margin + part if part else "" for part in text.split("\n"))

    def comment(self, text: object) -> None:
        """Add a comment. The text may be untrusted: it is sanitised."""
        self.line(f"{self._mark} {plain(text)}".rstrip())

    def origins(self, kernel: Kernel) -> None:
        """Add comments that say which operators a kernel came from."""
        for origin in kernel.origins[:_LISTED_ORIGINS]:
            self.comment(origin)
        if len(kernel.origins) > _LISTED_ORIGINS:
            self.comment(f"and {len(kernel.origins) - _LISTED_ORIGINS} more")

    @contextmanager
    def block(self, opening: str, closing: str | None = None) -> Iterator[None]:
        """Indent what is written inside, as in `with writer.block("if (x) {", "}"):`."""
        self.line(opening)
        self._depth += 1
        yield
        self._depth -= 1
        if closing is not None:
            self.line(closing)

    def text(self) -> str:
        return "".join(line + "\n" for line in self._lines)

"""`torch.compiler.save_cache_artifacts`, which carries cache entries to another machine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

_KIND = "polyfuse"


def record(key: str, read: Callable[[], bytes]) -> None:
    """The entry is read only if it is saved, so that no process holds all its builds in memory."""
    CacheArtifactManager.record_artifact(_KIND, key, read)


def register(store: Callable[[str, bytes], None]) -> None:
    """`store` is given each of our entries that `load_cache_artifacts` finds."""

    class Entry(CacheArtifact):
        def __init__(self, key: str, content: bytes | Callable[[], bytes]) -> None:
            vars(self).update(key=key, source=content)

        @property
        def content(self) -> Any:
            source = vars(self)["source"]
            return source() if callable(source) else source

        def __eq__(self, other: object) -> bool:
            return isinstance(other, Entry) and other.key == self.key

        def __hash__(self) -> int:
            return hash(self.key)

        def populate_cache(self) -> None:
            store(self.key, self.content)

        @staticmethod
        def encode(content: Any) -> Any:
            return content

        @staticmethod
        def type() -> str:
            return _KIND

    CacheArtifactFactory.register(Entry)

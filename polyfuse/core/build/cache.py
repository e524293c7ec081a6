"""The disk cache. Whatever happens to its files, a read gives what was written or nothing.

An entry is a file named by its key, holding a checksum of key and content, then the content. It
appears by a rename, so processes need no lock. Entries are spread over 256 folders, each kept to
its share of the limit, so that a write looks at only a small part of the cache.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import stat
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from polyfuse.core.errors import PolyfuseWarning
from polyfuse.core.options import Options

FORMAT = 1
LIMIT_BYTES = 2 << 30
_SHARDS = 256
_MOST_BUNDLES = 50
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096


def key_of(*parts: Any) -> str:
    """A key made of bytes and JSON data."""
    digest = hashlib.sha256()
    for part in parts:
        data = b"b" + part if isinstance(part, bytes) else b"j" + _encoded(part)
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()


@dataclass(frozen=True)
class Usage:
    entries: int
    bytes: int


class Cache:
    """Records (JSON data) and blobs (bytes, by default keyed by content)."""

    def __init__(self, folder: str | os.PathLike[str] | None, limit: int = LIMIT_BYTES) -> None:
        self.folder = Path(os.path.abspath(os.path.expanduser(folder or _default_folder())))
        self.limit = limit
        # The folder may be shared with other programs, so everything is in one of our own.
        self._root = self.folder / f"polyfuse-v{FORMAT}"

    def get(self, key: str) -> Any:
        """The record, or None."""
        content = self._read(key)
        return None if content is None else json.loads(content)

    def put(self, key: str, record: Any) -> None:
        self._write(key, _encoded(record))

    def get_blob(self, key: str) -> bytes | None:
        return self._read(key)

    def put_blob(self, content: bytes, key: str | None = None) -> str:
        key = key or key_of(content)
        if self._read(key) != content:
            self._write(key, content)
        return key

    def bundle_folder(self, key: str) -> Path:
        """A private place for a failure's bundle. Only the latest few are kept."""
        if not self._is_private:
            raise OSError(f"{self.folder} cannot be used")
        for _, _, old in sorted(_entries(self._root / "bundles"), reverse=True)[_MOST_BUNDLES:]:
            shutil.rmtree(old, ignore_errors=True)
        return self._root / "bundles" / key[:16]

    def private_folder(self) -> Path | None:
        """A folder in the cache that only this user can write to, if there is one."""
        return self._root if self._is_private and os.access(self._root, os.W_OK) else None

    def usage(self) -> Usage:
        sizes = [size for shard in self._root.glob("??") for _, size, _ in _entries(shard)]
        return Usage(len(sizes), sum(sizes))

    def clear(self) -> str | None:
        """Remove the entries of every format and nothing else, and say what got in the way."""
        problem = None
        for root in self.folder.glob("polyfuse-v[0-9]*"):
            shutil.rmtree(root, ignore_errors=True)
            try:
                if root.exists():  # The first pass ignored errors; this one reports them.
                    shutil.rmtree(root)
            except OSError as error:
                problem = error.strerror
        return problem

    @functools.cached_property
    def _is_private(self) -> bool:
        """Entries hold native code, so a folder that others can write to is not used."""
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            facts = self._root.lstat()
        except OSError as error:
            self._warn(error.strerror)
            return False
        if facts.st_uid != os.geteuid() or facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            self._warn(f"other users can write to {self._root.name}")
            return False
        return True

    def _path(self, key: str) -> Path:
        return self._root / key[:2] / key[2:]

    def _read(self, key: str) -> bytes | None:
        if (content := self._stored(key)) is not None:
            self._offer(key)
        return content

    def _offer(self, key: str) -> None:
        """Have `torch.compiler.save_cache_artifacts` include it."""
        if "torch" in sys.modules and (artifacts := _artifacts()):
            artifacts.record(key, lambda: self._stored(key) or b"")

    def _stored(self, key: str) -> bytes | None:
        if not self._is_private:
            return None
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        content = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] != _checksum(key, content):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return content

    def _write(self, key: str, content: bytes) -> None:
        if not self._is_private:
            return
        path = self._path(key)
        try:
            # Again, because the cache may have been cleared meanwhile.
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            _replace(path, _checksum(key, content) + content)
            self._offer(key)
        except OSError as error:
            self._warn(error.strerror)
        self._trim(path.parent)

    def _trim(self, shard: Path) -> None:
        """Evict the least recently used files, and so in time those that killed writers left."""
        total = 0
        for _, size, path in sorted(_entries(shard), reverse=True):
            if total + size <= self.limit // _SHARDS:
                total += size
            else:
                with contextlib.suppress(OSError):
                    os.unlink(path)

    def _warn(self, reason: str | None) -> None:
        message = f"builds are not being saved in {self.folder}: {reason} (see cache_dir)"
        warnings.warn(message, PolyfuseWarning, stacklevel=1)


def accept_artifacts() -> None:
    """Have `torch.compiler.load_cache_artifacts` know our entries, if torch has been imported."""
    if "torch" in sys.modules:
        _artifacts()


@functools.cache
def _artifacts() -> ModuleType | None:
    try:
        from polyfuse.core.torch_internals import cache_artifacts
    except ImportError:  # Compiling works without torch's private names for this.
        return None
    cache_artifacts.register(_store_carried)
    return cache_artifacts


def _store_carried(key: str, content: bytes) -> None:
    if content and re.fullmatch("[0-9a-f]{64}", key):  # It becomes a file's name.
        Cache(Options.resolve().cache_dir).put_blob(content, key)


def _default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "polyfuse")


def _encoded(data: Any) -> bytes:
    return json.dumps(data, sort_keys=True, default=dict).encode()


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _replace(path: Path, content: bytes) -> None:
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix="partial-")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def _entries(shard: Path) -> list[tuple[int, int, str]]:
    """The time of last use, the bytes on disk and the path of each file."""
    found = []
    with contextlib.suppress(OSError), os.scandir(shard) as files:
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                facts = file.stat()
                size = -(-facts.st_size // _BLOCK_BYTES) * _BLOCK_BYTES
                found.append((facts.st_mtime_ns, size, file.path))
    return found

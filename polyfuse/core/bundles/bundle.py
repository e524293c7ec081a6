"""Bundles: folders that hold one kernel or one program, with all that is needed to run it again."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import platform
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from polyfuse.core.build.cache import Cache, key_of
from polyfuse.core.errors import InvalidIR, PolyfuseError
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.printer import to_text
from polyfuse.core.ir.program import Program
from polyfuse.core.ir.verifier import verify, verify_kernel
from polyfuse.core.options import Options
from polyfuse.core.plugins.registry import Selected
from polyfuse.core.target.interface import Schedule, Source

FORMAT = 1
MANIFEST, IR_FILE, DATA_FILE, SCRIPT = "bundle.json", "code.ir", "data.safetensors", "repro.py"
SHRUNK = "shrunk"
_SOURCE_FILE = re.compile(r"source-\d+\.(txt|bin)")
_KEYS = frozenset({"format", "kind", "target", "inputs"})
_LARGEST_TEXT = 1 << 26


class BadBundle(PolyfuseError):
    """A bundle that cannot be written or read."""


@dataclass(frozen=True)
class Bundle:
    """`code` is a flat kernel or a lowered program, and `inputs` are what it is called with.

    A tensor that was left out is a meta tensor, and `inputs` may be empty if none was known.
    `expected` has, for each result of a program, None or `(tensor, the error allowed)`.
    `settings` are those of each launch in the kernel's schedule. Of its `sources`, a loaded bundle
    has only the names and facts.
    """

    code: Kernel | Program
    inputs: Sequence[Any]
    message: str
    facts: dict[str, Any]
    expected: Sequence[tuple[torch.Tensor, float] | None] = ()
    settings: Sequence[Any] = ()
    sources: Sequence[Source] = field(default=(), repr=False)

    @property
    def has_data(self) -> bool:
        return any(isinstance(x, torch.Tensor) and not x.is_meta for x in self.inputs)

    def save(self, folder: str | os.PathLike[str], data: bool = True) -> Path:
        folder = Path(folder)
        try:
            remove(folder)
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._write(folder, data)
        except (OSError, SafetensorError) as error:
            raise BadBundle(f"cannot write a bundle in {folder}: {error}") from None
        return folder

    def keep(self, options: Options) -> str:
        """Save the bundle in the cache's folder, and give a line about it for the error message."""
        key = key_of(self.facts["target"], to_text(self.code))
        try:
            folder = self.save(Cache(options.cache_dir).bundle_folder(key))
        except (BadBundle, OSError) as problem:
            return f"No bundle was saved: {problem}"
        what = "A bundle that holds your data" if self.has_data else "A bundle"
        return f"{what} was saved. To run it alone: polyfuse replay {shlex.quote(str(folder))}"

    def _write(self, folder: Path, data: bool) -> None:
        packer = _Packer(data)
        manifest = {
            "format": FORMAT,
            "kind": "kernel" if isinstance(self.code, Kernel) else "program",
            "message": self.message,
            **self.facts,
            "settings": list(self.settings),
            "sources": [{"name": source.name, "facts": source.facts} for source in self.sources],
            "inputs": [packer.pack(item) for item in self.inputs],
            "expected": [pair and [packer.pack(pair[0]), pair[1]] for pair in self.expected],
        }
        (folder / MANIFEST).touch()  # So that a folder left half written is known for a bundle.
        (folder / IR_FILE).write_text(to_text(self.code), encoding="utf-8")
        for number, source in enumerate(self.sources):
            (folder / f"source-{number}.txt").write_bytes(source.text.encode(errors="replace"))
            if source.binary:
                (folder / f"source-{number}.bin").write_bytes(source.binary)
        script = resources.files(__package__).joinpath("repro.py.txt").read_bytes()
        (folder / SCRIPT).write_bytes(script)
        if packer.storages:
            save_file(packer.storages, folder / DATA_FILE)
            manifest["data_sha256"] = _digest(folder / DATA_FILE)
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=1, default=dict))


def environment_facts(
    selected: Selected, options: Options, frozen: Collection[int] = ()
) -> dict[str, Any]:
    """The `facts` of a bundle that is made here and now."""
    return {
        "target": selected.name,
        "device": selected.target.device.type,
        "hardware": selected.status.detail,
        "toolchain": selected.target.toolchain(),
        "threads": torch.get_num_threads(),
        "options": {**asdict(options), "cache_dir": None},
        "frozen": sorted(frozen),
        "versions": _versions(),
    }


@functools.cache
def _versions() -> dict[str, str]:
    own = metadata.version("polyfuse")
    return {"polyfuse": own, "torch": str(torch.__version__), "python": platform.python_version()}


def settings_of(schedule: Schedule) -> list[Any]:
    """A schedule's settings after a JSON round trip, which identify it among its kernel's."""
    settings: list[Any] = json.loads(json.dumps([x.settings for x in schedule], default=dict))
    return settings


def is_replaceable(folder: Path) -> bool:
    """Whether the folder is absent, empty or a bundle, if only a half-written one."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return True
    try:
        text = _text(folder / MANIFEST)
        return not text or _KEYS.issubset(dict(json.loads(text)))
    except (BadBundle, ValueError, TypeError, RecursionError):
        return False


def remove(folder: Path) -> None:
    """Remove a bundle's own files, and those of its shrunk form. Any other folder is refused."""
    if not is_replaceable(folder):
        raise BadBundle(f"{folder} is not empty, and is not a bundle; choose another folder")
    if (shrunk := folder / SHRUNK).is_dir() and is_replaceable(shrunk):
        remove(shrunk)
        with contextlib.suppress(OSError):
            shrunk.rmdir()
    sources = [x.name for x in folder.glob("source-*") if _SOURCE_FILE.fullmatch(x.name)]
    for name in IR_FILE, DATA_FILE, SCRIPT, *sources, MANIFEST:
        (folder / name).unlink(missing_ok=True)


def load(folder: Path) -> Bundle:
    path = folder / MANIFEST
    try:
        manifest = json.loads(_text(path))
        if (found := manifest["format"]) != FORMAT:
            raise BadBundle(f"{path}: this Polyfuse reads bundles of format {FORMAT}, not {found}")
        storages = _storages(folder / DATA_FILE, manifest.get("data_sha256"))
        return Bundle(
            _code(folder / IR_FILE, manifest["kind"]),
            [_unpack(item, storages) for item in manifest["inputs"]],
            str(manifest["message"]),
            {
                "target": str(manifest["target"]),
                "device": torch.device(manifest["device"]).type,
                "threads": max(int(manifest["threads"]), 1),
                "options": dict(manifest["options"]),
                "frozen": list(map(int, manifest.get("frozen", ()))),
            },
            [x and (_unpack(x[0], storages), float(x[1])) for x in manifest["expected"]],
            list(manifest["settings"]),
            [
                Source(str(x["name"]), "", facts=dict(x["facts"]))
                for x in manifest.get("sources", ())
            ],
        )
    except BadBundle:
        raise
    except RecursionError:
        raise BadBundle(f"{path} is damaged: it is nested too deeply") from None
    except KeyError as error:
        raise BadBundle(f"{path} is damaged: {error} is missing") from None
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError) as error:
        raise BadBundle(f"{path} is damaged: {error}") from None


class _Packer:
    """Tensors are stored as whole storages and layouts, so strides and aliasing are kept."""

    def __init__(self, data: bool) -> None:
        self.storages: dict[str, torch.Tensor] = {}
        self._names: dict[int, str] | None = {} if data else None

    def pack(self, item: Any) -> Any:
        if item is None or isinstance(item, (bool, int, float)):
            return item
        if not isinstance(item, torch.Tensor) or item.layout is not torch.strided:
            raise BadBundle(f"a bundle cannot hold an input of the type {type(item).__name__}")
        return {
            "dtype": str(item.dtype).removeprefix("torch."),
            "shape": list(item.shape),
            "strides": list(item.stride()),
            "offset": item.storage_offset(),
            "storage": None if item.is_meta else self._name(item.untyped_storage()),
        }

    def _name(self, storage: torch.UntypedStorage) -> str | None:
        if self._names is None or not storage.nbytes():
            return None
        name = self._names.setdefault(storage.data_ptr(), f"storage{len(self._names)}")
        if name not in self.storages:
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            self.storages[name] = whole.cpu()
        return name


def _unpack(item: Any, storages: dict[str, torch.Tensor]) -> Any:
    if item is None or isinstance(item, (bool, int, float)):
        return item
    dtype = vars(torch).get(item["dtype"])
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"there is no dtype {item['dtype']!r}")
    if item["storage"] is None:
        nothing = torch.empty(0, dtype=dtype, device="meta")
        return nothing.as_strided(item["shape"], item["strides"], item["offset"])
    stored = storages[item["storage"]]
    elements = stored[: len(stored) - len(stored) % dtype.itemsize].view(dtype)
    return elements.as_strided(item["shape"], item["strides"], item["offset"])


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > _LARGEST_TEXT:
            raise BadBundle(f"{path} is larger than the limit of {_LARGEST_TEXT >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BadBundle(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _code(path: Path, kind: str) -> Kernel | Program:
    try:
        program = parse(_text(path))
        if kind == "program":
            verify(program)
            return program
        match program.steps:
            case (Kernel() as kernel,):
                verify_kernel(kernel)
                return kernel
        raise InvalidIR("it must hold one kernel")
    except InvalidIR as error:
        raise BadBundle(f"{path}: {error}") from None


def _storages(path: Path, digest: str | None) -> dict[str, torch.Tensor]:
    if digest is None:
        return {}
    if not path.exists():
        raise BadBundle(f"{path} is missing; `verify --no-data` makes a bundle that needs none")
    try:
        if _digest(path) != digest:
            raise BadBundle(f"{path} is truncated or altered: its checksum is not {MANIFEST}'s")
        # Copies, because kernels may assume the alignment of a new tensor.
        return {name: tensor.clone() for name, tensor in load_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise BadBundle(f"cannot read {path}: {error}") from None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

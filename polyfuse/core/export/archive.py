"""The exported file. It is a safetensors file, in which the manifest and the code are bytes."""

from __future__ import annotations

import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch

from polyfuse.core.errors import PolyfuseError

FORMAT = 1
_OWN = "polyfuse/"
_ALIGNMENT = 64
_DTYPES = {
    getattr(torch, name): code
    for name, code in map(
        str.split,
        """bool BOOL, uint8 U8, uint16 U16, uint32 U32, uint64 U64, int8 I8, int16 I16, int32 I32,
        int64 I64, float16 F16, bfloat16 BF16, float32 F32, float64 F64, complex64 C64,
        float8_e4m3fn F8_E4M3, float8_e5m2 F8_E5M2""".split(","),
    )
}


@dataclass(frozen=True)
class Archive:
    manifest: dict[str, Any]
    artifacts: Sequence[bytes]
    weights: Mapping[str, torch.Tensor]


def write(archive: Archive, path: str | os.PathLike[str]) -> None:
    """The file appears whole or not at all, and a program loaded from an older one runs on."""
    parts = [json.dumps(archive.manifest).encode(), *archive.artifacts]
    tensors = dict(archive.weights)
    for number, part in enumerate(parts):
        own = torch.frombuffer(bytearray(b"\0" + part), dtype=torch.uint8)[1:]
        tensors[f"{_OWN}{number}"] = own
    facts = {"format": "pt", "polyfuse": str(FORMAT), "checksum": _checksum(parts)}
    path = Path(path)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb") as file:
            file.writelines(_safetensors(tensors, facts))
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def _safetensors(tensors: Mapping[str, torch.Tensor], facts: dict[str, str]) -> Iterable[Any]:
    """Weights are used where they lie, and the library's writer aligns them to 8 bytes only."""
    header: dict[str, Any] = {"__metadata__": facts}
    # With the roundest lengths first, each tensor starts at an offset as round as its length.
    names = sorted(tensors, key=lambda name: -_roundness(tensors[name].nbytes))
    end = 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _DTYPES:
            raise PolyfuseError(f"cannot export {name}: safetensors has no {tensor.dtype}")
        span = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        flat = torch.empty(tensors[name].numel(), dtype=tensors[name].dtype, device="cpu")
        flat.view(tensors[name].shape).copy_(tensors[name].detach())
        yield flat.view(torch.uint8).numpy().data


def _roundness(length: int) -> int:
    return min(length & -length, _ALIGNMENT)


def read(path: str | os.PathLike[str]) -> Archive:
    """The weights are mapped into memory, privately, and read when they are first used."""
    open(path, "rb").close()  # For Python's own errors, which name the path.
    try:
        with safetensors.safe_open(path, "pt") as file:
            facts = file.metadata() or {}
            if "polyfuse" not in facts:
                raise PolyfuseError(f"{path} holds tensors, but no exported program")
            if facts["polyfuse"] != str(FORMAT):
                raise PolyfuseError(
                    f"{path} has format {facts['polyfuse']}, and this Polyfuse reads format "
                    f"{FORMAT}; upgrade Polyfuse"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}
    except safetensors.SafetensorError as error:
        raise PolyfuseError(f"{path} is damaged, or is no exported program: {error}") from None
    parts: list[bytes] = []
    while (part := tensors.pop(f"{_OWN}{len(parts)}", None)) is not None:
        parts.append(part.numpy().tobytes())
    if facts.get("checksum") != _checksum(parts):
        raise PolyfuseError(f"{path} is damaged: its code does not match its checksum")
    return Archive(json.loads(parts[0]), parts[1:], tensors)


def _checksum(parts: Sequence[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()

"""The exported file. It is a safetensors file, in which the manifest and the code are bytes."""

from __future__ import annotations

import hashlib
import json
import math
import os
import uuid
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from polyfuse.core.errors import PolyfuseError
from polyfuse.core.export.contents import CHUNK_BYTES, Contents

FORMAT = 3
_OWN = "polyfuse/"
_ALIGNMENT = 64
_LONGEST_HEADER = 100_000_000  # safetensors' own limit
_BLANK = "0" * 64  # stands for the checksum while that is computed
_DTYPES = {
    getattr(torch, name): code
    for name, code in map(
        str.split,
        """bool BOOL, uint8 U8, uint16 U16, uint32 U32, uint64 U64, int8 I8, int16 I16, int32 I32,
        int64 I64, float16 F16, bfloat16 BF16, float32 F32, float64 F64, complex64 C64,
        float8_e4m3fn F8_E4M3, float8_e5m2 F8_E5M2""".split(","),
    )
}
_DTYPES_BY_CODE = {code: dtype for dtype, code in _DTYPES.items()}


@dataclass(frozen=True)
class Archive:
    manifest: dict[str, Any]
    artifacts: Sequence[bytes]
    weights: Mapping[str, torch.Tensor]


def write(archive: Archive, path: str | os.PathLike[str]) -> None:
    """Write the file atomically."""
    parts = [json.dumps(archive.manifest).encode(), *archive.artifacts]
    tensors = dict(archive.weights)
    for number, part in enumerate(parts):
        own = torch.frombuffer(bytearray(b"\0" + part), dtype=torch.uint8)[1:]
        tensors[f"{_OWN}{number}"] = own
    facts = {"format": "pt", "polyfuse": str(FORMAT), "checksum": _BLANK}
    path = Path(path)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "x+b") as file:
            file.writelines(safetensors(tensors, facts))
            _sign(file)
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def safetensors(tensors: Mapping[str, torch.Tensor], facts: dict[str, str]) -> Iterable[Any]:
    """Lay the file out here: weights are used in place, and safetensors aligns to only 8 bytes."""
    header: dict[str, Any] = {"__metadata__": facts}
    # With the most aligned lengths first, each tensor's offset is as aligned as its length.
    names = sorted(tensors, key=lambda name: -_alignment_of(tensors[name].nbytes))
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


def _alignment_of(length: int) -> int:
    return min(length & -length, _ALIGNMENT)


def _sign(file: BinaryIO) -> None:
    """Fill in the checksum of a file that is otherwise complete."""
    file.seek(0)
    header = file.read(int.from_bytes(file.read(8), "little"))
    checksums = [zlib.crc32(chunk) for chunk in iter(lambda: file.read(CHUNK_BYTES), b"")]
    file.seek(8 + header.index(_BLANK.encode()))
    file.write(_checksum(header, checksums).encode())


def read(path: str | os.PathLike[str]) -> Archive:
    """Read a private copy: safetensors maps the file, so overwriting it would kill the process."""
    with open(path, "rb") as file:
        try:
            return _read(file, path)
        except (ValueError, TypeError, LookupError, EOFError, RecursionError) as error:
            raise PolyfuseError(f"{path} is damaged, or is no exported program: {error}") from None


def _read(file: BinaryIO, path: str | os.PathLike[str]) -> Archive:
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    if length > min(size - 8, _LONGEST_HEADER):
        raise ValueError("it has no whole header")
    header = file.read(length)
    entries = dict(json.loads(header))
    facts = dict(entries.pop("__metadata__", None) or {})
    if "polyfuse" not in facts:
        raise PolyfuseError(f"{path} holds tensors, but no exported program")
    if not 1 <= (version := int(facts["polyfuse"])) <= FORMAT:
        raise PolyfuseError(
            f"{path} has format {version}, and this Polyfuse reads formats up to {FORMAT}; "
            "upgrade Polyfuse"
        )
    _check_layout(entries, size - 8 - length)
    contents, checksum = Contents(file.fileno(), 8 + length, size - 8 - length), facts["checksum"]
    parts: list[bytes] = []
    while (entry := entries.pop(f"{_OWN}{len(parts)}", None)) is not None:
        parts.append(bytes(contents.part(*entry["data_offsets"])))
    if version == 1:
        found = _checksum_of_code(parts)
    else:
        blanked = header.replace(str(checksum).encode(), _BLANK.encode(), 1)
        found = _checksum(blanked, contents.checksums)
    if found != checksum:
        raise PolyfuseError(f"{path} is damaged: it does not match its checksum")
    weights = {name: _tensor(entry, contents) for name, entry in entries.items()}
    return Archive(json.loads(parts[0]), parts[1:], weights)


def _check_layout(entries: Mapping[str, Any], length: int) -> None:
    """The tensors must lie end to end, and fill the rest of the file."""
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        shape, itemsize = entry["shape"], _DTYPES_BY_CODE[entry["dtype"]].itemsize
        if not all(type(extent) is int and extent >= 0 for extent in shape):
            raise ValueError(f"{name} has the shape {shape}")
        if entry["data_offsets"] != [end, end := end + math.prod(shape) * itemsize]:
            raise ValueError(f"{name} is not where its size puts it")
    if end != length:
        raise ValueError(f"its tensors take {end} bytes, and it has {length} for them")


def _tensor(entry: Mapping[str, Any], contents: Contents) -> torch.Tensor:
    dtype, shape = _DTYPES_BY_CODE[entry["dtype"]], entry["shape"]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(contents.part(*entry["data_offsets"]), dtype=dtype).view(shape)


def _checksum(header: bytes, checksums: Sequence[int]) -> str:
    """SHA-256 of the header and the chunks' CRCs. Hashing the weights would dominate a load."""
    return hashlib.sha256(header + b"".join(x.to_bytes(4, "little") for x in checksums)).hexdigest()


def _checksum_of_code(parts: Sequence[bytes]) -> str:
    """The checksum of format 1, which leaves out the weights."""
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()

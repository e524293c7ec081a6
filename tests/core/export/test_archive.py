"""The exported file's bytes."""

import os

import pytest
import safetensors.torch
import torch
from processes import resident_mib

from polyfuse import PolyfuseError
from polyfuse.core.export import archive, contents


def written(folder, **weights):
    archive.write(archive.Archive({"a": 1}, [b"code", b""], weights), folder / "model.pf")
    return folder / "model.pf"


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist()


def test_every_dtype_and_shape_is_read_back_here_and_by_safetensors(tmp_path):
    weights = {
        f"{dtype}{shape}": torch.randint(2, shape).to(dtype)
        for dtype in archive._DTYPES
        for shape in [(), (0, 3), (3, 5), (64,)]
    }
    path = written(tmp_path, **weights)
    stored, theirs = archive.read(path), safetensors.torch.load_file(path)
    assert (stored.manifest, stored.artifacts) == ({"a": 1}, [b"code", b""])
    for name, tensor in weights.items():
        assert bits(stored.weights[name]) == bits(theirs[name]) == bits(tensor)


def test_a_flipped_bit_is_noticed_in_every_byte(tmp_path):
    path = written(tmp_path, w=torch.randn(3, 5), empty=torch.ones(0, 2))
    whole = path.read_bytes()
    for at in range(len(whole)):
        for bit in 1, 8, 128:
            path.write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
            with pytest.raises(PolyfuseError, match=path.name):
                archive.read(path)


def test_damage_is_noticed_in_every_chunk(tmp_path):
    weight = torch.randn(3 * contents.CHUNK_BYTES // 4 + 7)
    path = written(tmp_path, w=weight)
    assert torch.equal(archive.read(path).weights["w"], weight)
    with path.open("r+b", buffering=0) as file:
        for at in range(path.stat().st_size - 20, 4096, -contents.CHUNK_BYTES):
            right = os.pread(file.fileno(), 8, at)
            os.pwrite(file.fileno(), bytes(8), at)
            with pytest.raises(PolyfuseError, match="checksum"):
                archive.read(path)
            os.pwrite(file.fileno(), right, at)


def test_a_file_that_shrinks_while_it_is_read_is_an_error(tmp_path):
    with written(tmp_path).open("rb") as file, pytest.raises(EOFError, match="cut short"):
        contents.Contents(file.fileno(), 0, 1 << 20)


def test_a_weight_that_is_dropped_frees_its_memory_and_no_other(tmp_path):
    weights = {name: torch.randn(8_000_001) for name in "abc"}
    read = archive.read(written(tmp_path, **weights)).weights
    before, end = resident_mib(), read.pop("c")[-5000:]
    del read["b"]
    assert before - resident_mib() >= 25
    assert torch.equal(read["a"], weights["a"]) and torch.equal(end, weights["c"][-5000:])

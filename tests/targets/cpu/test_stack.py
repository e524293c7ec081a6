"""No kernel needs much stack, since the caller's thread may have only 64 KiB."""

import subprocess
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import compiled

from polyfuse.targets.cpu import toolchain, tuning

LOOPS = (Path(__file__).parent / "loops.ir").read_text().split("\n\n")[1:]
LARGEST_FRAME = {"-O2": 8 << 10, "-O0": 24 << 10}  # Unoptimised, each value has a slot.


def large_arrays(x, w, grad):
    """Rows, tiles, accumulators and private sums, each too large for a stack."""
    normed = F.layer_norm(x.exp(), x.shape[1:])
    turned = x.t().contiguous() + w.t().contiguous().t().contiguous().t()
    moments = [torch.var_mean(x * n + grad) for n in range(8)]
    columns = x.softmax(0), w.cumsum(0), w.argmax(0), torch.var_mean(grad, 0)
    sums = (grad * x).sum(0), (grad * x).sum(1)
    return normed.softmax(-1), turned, moments, columns, sums


@pytest.fixture(scope="module")
def large():
    """The inputs, and the source of the kernels."""
    torch.manual_seed(0)
    inputs = [torch.randn(300, 8000) for _ in range(3)]
    fast, programs = compiled(large_arrays, "cpu")
    fast(*inputs)
    return inputs, {s.text for step in programs[0].kernels for s in step.sources}


@pytest.mark.parametrize("level", ["-O2", pytest.param("-O0", marks=pytest.mark.slow)])
def test_every_frame_is_small(bench, large, tmp_path, level):
    texts = [source.text for source in bench.emit(LOOPS)[1]]
    (tmp_path / "kernels.cpp").write_text("\n".join([*texts, *large[1]]))
    flags = [*toolchain.KERNEL_FLAGS, *bench.target.isa.flags, level, f"-I{toolchain.INCLUDE}"]
    files = "-DPF_UNIT=fma", "kernels.cpp", toolchain.ROUTINES
    command = [*toolchain.find_compiler(), *flags, "-fstack-usage", "-c", *files]
    subprocess.run(command, cwd=tmp_path, check=True)
    lines = [line for file in tmp_path.glob("*.su") for line in file.read_text().splitlines()]
    frames = [line.split("\t") for line in lines]
    assert len(frames) > len(LOOPS)
    assert [x for x in frames if int(x[1]) > LARGEST_FRAME[level] or x[2] == "dynamic"] == []


def test_kernels_run_on_a_small_stack(large):
    (inputs, _), results = large, []
    fast, _ = compiled(large_arrays, "cpu")
    fast(*inputs)
    before = threading.stack_size(64 << 10)
    try:
        thread = threading.Thread(target=lambda: results.append(fast(*inputs)))
        thread.start()
    finally:
        threading.stack_size(before)
    thread.join()
    torch.testing.assert_close(results, [large_arrays(*inputs)], rtol=1e-3, atol=1e-3)


def test_arrays_in_scratch_give_the_same_bits(any_bench, monkeypatch, threads):
    threads(3)
    monkeypatch.setattr(tuning, "STACK_BYTES", 0)
    sources = any_bench.emit(LOOPS)[1]
    texts = [x for x, source in zip(LOOPS, sources, strict=True) if "arrays.take" in source.text]
    in_scratch = any_bench.build(texts)
    monkeypatch.setattr(tuning, "STACK_BYTES", 1 << 20)
    assert len(in_scratch) > 5
    for name, on_stack in any_bench.build(texts).items():
        for n, m in (3, 0), (37, 131), (2, 20011), (4099, 19):
            given = {"n": n, "m": m, "gain": 1.5, "step": 2**40}
            given |= {buffer.name: x for buffer, x in on_stack.memory(given).items()}
            on_stack.compare(in_scratch[name].run(**given), on_stack.run(**given), exact=True)

"""Matmuls on `tl.dot`. Which side wins a race is for the GPU to say, so here the kernel does."""

import pytest
import support
import torch
import torch.nn.functional as F

from polyfuse.core.autotune import tuner
from polyfuse.core.ir.program import Call
from polyfuse.sdk import NestBuilder, PolyfuseWarning
from polyfuse.targets.cuda import builder
from polyfuse.targets.cuda.matmuls import tiles

pytestmark = pytest.mark.filterwarnings("error:tuning")


@pytest.fixture
def check(device, monkeypatch, tmp_path):
    """Compare with eager, and give the programs. The last candidate wins every race."""
    monkeypatch.setattr(tuner, "fastest", lambda target, runs: len(runs) - 1)
    if device.type == "cpu":
        monkeypatch.setattr(tiles, "shapes", lambda *_: [tiles.Shape(32, 32, 32, 4, 2)])

    def run(function, *shapes, dtype=torch.bfloat16, **options):
        inputs = [torch.randint(-4, 5, shape, device=device).to(dtype) / 8 for shape in shapes]
        inputs = [x.requires_grad_(options.get("grad", False)) for x in inputs]
        options |= {"mode": "max-autotune-no-cudagraphs", "cache_dir": str(tmp_path)}
        return support.check(function, *inputs, target="cuda", **options)

    return run


def calls(programs):
    return [s.op for p in programs for s in p.program.steps if isinstance(s, Call)]


def dots(programs):
    """How many matmuls each kernel has."""
    return [k.sources[0].text.count("gpu.dot(") for p in programs for k in p.kernels]


def test_a_ragged_matmul_takes_its_bias_and_what_follows(check):
    def block(x, w, b, skip):
        return F.gelu(F.linear(x, w, b)) + skip

    programs = check(block, (3, 13, 70), (45, 70), (45,), (3, 13, 45))
    assert (calls(programs), dots(programs)) == ([], [1])


def test_matmuls_of_one_operand_share_a_launch(check):
    def project(x, q, k, v):
        return x @ q, x @ k.t(), x @ v

    programs = check(project, (40, 64), (64, 48), (24, 64), (64, 24), dtype=torch.float16)
    assert (calls(programs), dots(programs)) == ([], [3])


def test_a_convolution_takes_its_padding_and_what_follows(check):
    def block(x, w, b):
        x, w = (t.contiguous(memory_format=torch.channels_last) for t in (x, w))
        y = F.conv2d(x, w, None, (2, 1), (1, 2), (1, 2))
        return y, (y + b[:, None, None]).relu()

    programs = check(block, (2, 32, 7, 6), (24, 32, 3, 3), (24,))
    assert calls(programs) == [] and sum(dots(programs)) == 1


def scaled(c, a, b):
    return torch.baddbmm(c, a, b, beta=0.5, alpha=-2)


def ignores_its_bias(c, a, b):
    return torch.addmm(c / 0, a, b, beta=0)


def gated(x, gate, up):
    return F.silu(x @ gate) * (x @ up)


def changes_an_operand(x, w):
    y = x @ w
    x.add_(1)
    return y.relu()


def feeds_its_sibling(x, w):
    y = x @ w
    return x @ y


def feeds_a_sibling_late(x, w):
    y, first = w @ w, x @ w
    return first, y.relu(), x @ y


def few_channels(x, w):
    x = x.contiguous(memory_format=torch.channels_last)
    return F.conv2d(x, w, stride=2, padding=2)


def patches(x, w):
    return F.conv2d(x, w, stride=4).flatten(2).transpose(1, 2) + 1


CASES = {
    scaled: [(3, 1, 20), (3, 33, 40), (3, 40, 20)],
    ignores_its_bias: [(20,), (33, 40), (40, 20)],
    gated: [(33, 32), (32, 48), (32, 48)],
    changes_an_operand: [(33, 32), (32, 48)],
    feeds_its_sibling: [(32, 32), (32, 32)],
    feeds_a_sibling_late: [(32, 32), (32, 32)],
    few_channels: [(2, 3, 9, 11), (20, 3, 5, 5)],
    patches: [(2, 3, 17, 20), (20, 3, 4, 4)],
}


@pytest.mark.slow
@pytest.mark.parametrize("function", CASES)
def test_gives_eagers_results(check, function):
    programs = check(function, *CASES[function])
    assert calls(programs) == [] and sum(dots(programs))


@pytest.mark.slow
def test_a_vector_times_a_matrix_is_an_ordinary_sum(check):
    programs = check(lambda x, w: F.linear(x, w).relu(), (1, 70), (45, 70))
    assert (calls(programs), dots(programs)) == ([], [0])


@pytest.mark.slow
def test_symbolic_sizes_and_gradients(check):
    programs = check(lambda x, w: (x @ w).relu(), (37, 40), (40, 24), dynamic=True, grad=True)
    assert "aten.mm.out" not in calls(programs) and sum(dots(programs)) == 3


def test_a_kernel_that_disagrees_with_the_library_is_rejected(check, monkeypatch):
    dot = NestBuilder.dot
    monkeypatch.setattr(NestBuilder, "dot", lambda *given, **named: dot(*given, **named) + 1.0)
    with pytest.warns(PolyfuseWarning, match="disagree with the library's"):
        programs = check(lambda x, w: x @ w, (32, 32), (32, 32))
    assert calls(programs) == ["aten.mm.out"]


def test_a_race_is_run_once(check, monkeypatch):
    check(torch.mm, (32, 32), (32, 32))
    monkeypatch.delattr(tuner, "fastest")
    assert dots(check(torch.mm, (32, 32), (32, 32))) == [1]


@pytest.mark.slow
def test_tiles_of_any_depth_agree_on_integer_results(check, monkeypatch):
    monkeypatch.setattr(
        tiles, "shapes", lambda *_: [tiles.Shape(64, 64, depth, 4, 2) for depth in (16, 64, 256)]
    )
    programs = check(lambda x, w: (x @ w * 8).int(), (192, 256), (256, 192), dtype=torch.float16)
    assert dots(programs) == [1]


def test_the_library_stays_where_it_wins(check, monkeypatch):
    monkeypatch.setattr(tuner, "fastest", lambda target, runs: 0)
    programs = check(lambda x, w: x @ w, (32, 32), (32, 32))
    assert (calls(programs), dots(programs)) == (["aten.mm.out"], [])


def test_aligned_operands_are_copied_ahead_and_multiplied_by_warp_groups(
    check, monkeypatch, tmp_path
):
    monkeypatch.setattr(tiles, "shapes", lambda *_: [tiles.Shape(64, 64, 64, 4, 3)])
    (program,) = check(lambda x, w: F.linear(x, w).relu(), (70, 256), (64, 256))
    source = program.kernels[0].sources[0]
    monkeypatch.chdir(tmp_path)
    ptx = builder.compile_kernel(source.name, source.text, source.facts, 90)[0].asm["ptx"]
    assert "wgmma.mma_async" in ptx and "cp.async.cg" in ptx
    assert "ld.global" not in ptx and "ld.shared" not in ptx

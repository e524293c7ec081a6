"""Kernels on the reference interpreter, against eager PyTorch."""

import pytest
import torch

from polyfuse.core.ir.parser import parse
from polyfuse.core.reference import interpreter
from polyfuse.core.reference.accesses import WildAccess


@pytest.fixture(autouse=True, params=[7, 64, 1 << 18])
def any_size_of_box(request, monkeypatch):
    monkeypatch.setattr(interpreter, "POINTS_IN_A_BOX", request.param)


def run(text, *inputs, wide=False, **numbers):
    """The outputs, and then the faults."""
    program = parse(text)
    outputs = [
        torch.zeros([n.evaluate(numbers) for n in y.shape], dtype=y.dtype.torch)
        for y in program.outputs
    ]
    tensors = dict(zip(program.outputs + program.inputs, [*outputs, *inputs], strict=False))
    return *outputs, interpreter.run_kernel(program.steps[0], tensors, numbers, wide=wide)


def test_stages_share_a_local_array():
    text = """
    kernel k(x: f16[n, 5, 6], $scale) -> (y: f32[n, 5, 6]):
      local kept: f32[30]
      parallel i < n:
        for j < 5, k < 6:
          v = f32(x[i, j, k]) * f32($scale)
          kept[6 * j + k] = v
          top, total = reduce online_softmax(v, 1)
        for j < 5, k < 6:
          y[i, j, k] = exp(kept[6 * j + k] - top) / total
    """
    x = torch.randn(5, 5, 6).half()
    y, _ = run(text, x, n=5, scale=0.5)
    torch.testing.assert_close(y.flatten(1), (x.float() * 0.5).flatten(1).softmax(1))


def test_reductions_over_columns():
    text = """
    kernel k(x: f32[77, 2, 3]) -> (at: i64[2, 3], var: f32[2, 3], some: bool[2, 3]):
      parallel a < 2, b < 3:
        for j < 77:
          top, where = reduce argmax(x[j, a, b], j)
          mean, spread, count = reduce moments(x[j, a, b], 0, 1)
          found = reduce or(x[j, a, b] > 98)
        at[a, b] = where
        var[a, b] = spread / count
        some[a, b] = found
    """
    x = torch.randint(90, 99, (77, 2, 3)).float()
    x[76, 1, 1] = 99
    at, var, some, _ = run(text, x)
    assert at.equal(x.argmax(0)) and some.equal((x > 98).any(0))
    torch.testing.assert_close(var, x.var(0, correction=0))


def test_an_empty_stage_gives_the_identity():
    text = """
    kernel k(x: f32[2, n]) -> (y: f32[2]):
      parallel i < 2:
        for j < n:
          top = reduce max(x[i, j])
        y[i] = top
    """
    assert run(text, torch.empty(2, 0), n=0)[0].tolist() == [-torch.inf] * 2


def test_a_scan_keeps_its_operands_in_order():
    text = """
    combiner compose(a: i64 = 1, b: i64 = 0)(c, d):
      yield a * c, b * c + d
    kernel k(x: i64[2, 30]) -> (y: i64[2, 30]):
      parallel i < 2:
        for j < 30:
          gain, state = scan compose(2, x[i, j])
          y[i, j] = state
    """
    x = torch.randint(9, (2, 30))
    want = x.clone()
    for j in range(1, 30):
        want[:, j] += 2 * want[:, j - 1]
    assert run(text, x)[0].equal(want)


@pytest.mark.parametrize("mode", ["last", "add", "mul", "min", "max"])
def test_colliding_stores(mode):
    text = f"""
    kernel k(x: i64[6, 9], at: i64[6, 9], y: i64[4], columns: i64[9]):
      parallel i < 6, j < 9:
        y[position(at[i, j], 4) if j < 8] {mode}= x[i, j]
        columns[j] {mode}= x[i, j]
    """
    join = {"last": lambda a, b: b, "add": int.__add__, "mul": int.__mul__, "min": min, "max": max}
    x, at = torch.randint(1, 4, (6, 9)), torch.randint(-1, 6, (6, 9))
    y, columns, want, want_columns = torch.full((4,), 2), torch.full((9,), 2), [2] * 4, [2] * 9
    run(text, x, at, y, columns)
    for i, j in torch.ones(6, 9).nonzero().tolist():
        want_columns[j] = join[mode](want_columns[j], int(x[i, j]))
        if j < 8:
            k = int(at[i, j].clamp(0, 3))
            want[k] = join[mode](want[k], int(x[i, j]))
    assert (y.tolist(), columns.tolist()) == (want, want_columns)


def test_a_load_keeps_the_value_from_before_a_store():
    text = """
    kernel k(x: f32[20]) -> (y: f32[20]):
      parallel i < 20:
        old = x[i]
        x[i] = 0
        y[i] = old
    """
    x = torch.arange(20.0)
    assert run(text, x)[0].equal(torch.arange(20.0)) and not x.any()


def test_views_offsets_and_masks():
    text = """
    kernel k(x: f32[8], z: f32[4] offset start) -> (y: i16[18], w: f32[4]):
      view halves: i16[16] of x
      parallel i < 18:
        y[i] = halves[16 - i if (i >= 1) & (i < 17)]
      parallel i < 4:
        w[i] = z[i]
    """
    memory = torch.randn(12)
    y, w, _ = run(text, memory[3:11], memory[5:9], start=5)
    assert y.tolist() == [0, *memory[3:11].view(torch.int16).flip(0).tolist(), 0]
    assert w.equal(memory[5:9])


@pytest.mark.parametrize(
    "statement",
    ["y[i] = x[0, i - 1]", "y[i] = x[0, i + 1]", "y[i + 1] = 1", "y[i] = x[i % 3, 0 if i >= 1]"],
)
def test_an_access_out_of_range_is_an_error(statement):
    with pytest.raises(WildAccess, match="out of range"):
        run(
            f"kernel k(x: f32[2, 9]) -> (y: f32[9]):\n parallel i < 9:\n  {statement}",
            torch.ones(99),
        )


def test_a_failed_check_is_reported_and_the_run_goes_on():
    text = """
    kernel k(at: i64[4]) -> (y: i64[4]):
      parallel i < 4:
        check(at[i], -5, 5, "rows" if i >= 1)
        y[i] = at[i]
    """
    y, faults = run(text, torch.tensor([9, -5, 5, 4]))
    assert y.tolist() == [9, -5, 5, 4]
    assert [(fault.check.subject, fault.value) for fault in faults] == [("rows", 5)]


def test_wide_floats_round_only_where_told():
    text = """
    kernel k(x: f32[1]) -> (y: f32[2]):
      parallel:
        y[0] = (x[0] + 1e8) - 1e8
        y[1] = f32(f16(x[0] + 4096)) - 4096
    """
    assert run(text, torch.ones(1))[0].tolist() == [0, 0]
    assert run(text, torch.ones(1), wide=True)[0].tolist() == [1, 0]

import pytest
import torch

import polyfuse


def test_transposes_use_a_two_dimensional_tile(agrees, device):
    text = """
kernel k(a: bf16[3, 130, 70], b: bf16[3, 70, 130]) -> (y: bf16[3, 130, 70]):
  parallel n < 3, i < 130, j < 70:
    y[n, i, j] = bf16(f32(a[n, i, j]) + f32(b[n, j, i]))
"""
    inputs = torch.randn(3, 130, 70).bfloat16(), torch.randn(3, 70, 130).bfloat16()
    (tiling,) = agrees(text, device, inputs).kernels[0].built.schedule[0].settings["nests"]
    assert min(tiling["rows"][1:]) >= 16


def test_masked_loads_broadcasts_and_bools(agrees, device):
    text = """
kernel k(x: bf16[n, m], b: f32[m], keep: bool[n]) -> (y: f32[n, m], z: bool[n, m]):
  parallel i < n, j < m:
    v = f32(x[i, j - 2 if j >= 2]) + b[(j + 3) % m]
    y[i, j] = select(keep[i], v, f32(x[n - 1 - i, min(j + 1, m - 1)]))
    z[i, j] = keep[i if j < 5] ^ (v < 0.0)
"""
    shapes = [(5, 1024), (3, 7), (0, 4), (2, 1032), (4, 0)]
    calls = [(torch.randn(n, m).bfloat16(), torch.randn(m), torch.rand(n) < 0.5) for n, m in shapes]
    agrees(text, device, *calls)


def test_a_ragged_end_does_not_cost_the_rest_its_vectors(agrees, device):
    text = """
size n hint 1000001
kernel k(x: f16[n]) -> (y: f16[n]):
  parallel i < n:
    y[i] = f16(f32(x[i]) * 2.0)
"""
    calls = [(torch.randn(n).half(),) for n in (1, 1023, 1024, 1025, 5000)]
    assert "else:" in agrees(text, device, *calls).kernels[0].sources[0].text


def test_many_small_nests_share_one_launch(agrees, device):
    sizes = [1, 5, "n", 1024, 1500, "n"]
    parameters = ", ".join(f"p{at}: f32[{size}]" for at, size in enumerate(sizes))
    nests = "".join(
        f"  parallel i < {size}:\n    p{at}[i] = p{at}[i] * 0.5 + f32(i)\n"
        for at, size in enumerate(sizes)
    )
    text = f"kernel k({parameters}) -> (y: f32[]):\n{nests}  parallel:\n    y[] = f32(3.0)\n"
    calls = [[torch.randn(n if size == "n" else size) for size in sizes] for n in (0, 777)]
    assert len(agrees(text, device, *calls).kernels[0].sources) == 1


def scatter(agrees, device, dtype, count):
    modes = ("add", "mul", "min", "max")
    name = {torch.float32: "f32", torch.float64: "f64", torch.int32: "i32", torch.int64: "i64"}[
        dtype
    ]
    parameters = ", ".join(f"{mode}_into: {name}[9]" for mode in modes)
    stores = "".join(f"    {mode}_into[k if at[i] < 8] {mode}= x[i]\n" for mode in modes)
    text = (
        f"kernel k(x: {name}[{count}], at: i64[{count}], {parameters}) -> (y: {name}[{count}]):\n"
        f"  parallel i < {count}:\n    k = position(at[i], 9)\n    y[i] = x[k]\n{stores}"
    )
    x = torch.tensor([1, -1, 2, 1, 1, 1] * count)[torch.randperm(6 * count)[:count]].to(dtype)
    if dtype.is_floating_point:
        x[3] = torch.nan
    agrees(text, device, (x, torch.randint(9, (count,)), *[torch.ones(9, dtype=dtype)] * 4))


def test_scatters_accumulate_every_value(agrees, device):
    scatter(agrees, device, torch.float32, 300)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32, torch.int64])
@pytest.mark.parametrize("count", [12, 300])
def test_scatters_of_other_types_and_of_tiles_smaller_than_a_program(
    agrees, slow_device, dtype, count
):
    scatter(agrees, slow_device, dtype, count)


def test_a_bad_index_is_raised_and_the_next_call_works(agrees, device):
    text = """
kernel k(table: f32[12, 96], ids: i64[50]) -> (y: f32[50, 96]):
  parallel i < 50, j < 96:
    check(ids[i], 0, 12, "dimension 0")
    k = position(ids[i], 12)
    y[i, j] = table[k, j]
"""
    table, ids = torch.randn(12, 96), torch.randint(12, (50,))
    program = agrees(text, device, (table, ids))
    bad = ids.index_fill(0, torch.tensor(49), 992)
    with pytest.raises(IndexError, match=r"992 .* 12"):
        program([table.to(device), bad.to(device)])
        polyfuse.synchronize()
    assert torch.equal(program([table.to(device), ids.to(device)])[0].cpu(), table[ids])
    polyfuse.synchronize()


def test_misaligned_inputs_get_kernels_that_assume_nothing(agrees, device, never_realigned):
    text = """
kernel k(x: f16[4096]) -> (y: f16[4096]):
  parallel i < 4096:
    y[i] = f16(f32(x[i]) * 2.0)
"""
    x = torch.randn(4097).half()
    program = agrees(text, device, (x[:-1],))
    assert torch.equal(program([x.to(device)[1:]])[0].cpu(), x[1:] * 2)


def test_indices_that_may_be_huge_are_64_bits(agrees, device):
    text = """
size n hint 3000000000
kernel k(x: u8[n]) -> (y: u8[n], total: i64[]):
  parallel i < n:
    y[i] = x[n - 1 - i]
  parallel:
    for j < n:
      s = reduce add(i64(x[j]))
    total[] = s
"""
    program = agrees(text, device, (torch.randint(255, (5000,), dtype=torch.uint8),))
    assert not program.kernels[0].kernel.narrow


def test_a_tensor_of_over_two_billion_elements(gpu):
    count = 2**31 + 4099
    x = torch.zeros(count, dtype=torch.int8, device=gpu)
    x[count - 2] = 5
    fast = polyfuse.compile(lambda x: (x.flip(0) + 1, x.argmax()), strict=True)
    flipped, where = fast(x)
    assert where.item() == count - 2
    assert flipped[:3].tolist() == [1, 6, 1]
    assert flipped[3:].min().item() == flipped[3:].max().item() == 1


def test_names_and_origins_stay_text(agrees, device):
    text = r"""
origin 1 "aten.neg" "a\nimport os # coding: rot13 \\" "f.py:1"
kernel tl(lambda: f32[range], gpu: f32[range]) -> (triton: f32[range]):
  parallel i < range:
    triton[i] = lambda[i] - gpu[i]  @1
"""
    source = agrees(text, device, (torch.randn(5), torch.randn(5))).kernels[0].sources[0]
    assert "# aten.neg, from a_import os" in source.text

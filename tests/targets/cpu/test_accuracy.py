"""Error bounds of the vector functions, and of long reductions and scans."""

import math

import numpy
import pytest
import torch

ULPS = {"exp": 1.5, "log": 1.5, "tanh": 3, "erf": 2.5, "sin": 2, "cos": 2, "rsqrt": 1.5}
DTYPES = {"f32": torch.float32, "f64": torch.float64}
INF = float("inf")

FUNCTION = """kernel {name}_{dtype}(x: {dtype}[n]) -> (y: {dtype}[n], first: {dtype}[1]):
  parallel i < n:
    y[i] = {name}(x[i])
  parallel:
    first[0] = {name}(x[0])
"""
REDUCTIONS = [
    """kernel rows(x: f32[n, m]) -> (total: f32[n], mean: f32[n], squares: f32[n], at: i64[n]):
  parallel i < n:
    for j < m:
      s = reduce add(x[i, j])
      a, b, c = reduce moments(x[i, j], f32(0), f32(1))
      v, p = reduce argmax(x[i, j], index(j, i64))
    total[i] = s
    mean[i] = a
    squares[i] = b
    at[i] = p
""",
    """kernel columns(x: f32[m, n]) -> (total: f32[n], mean: f32[n], squares: f32[n], at: i64[n]):
  parallel i < n:
    for j < m:
      s = reduce add(x[j, i])
      a, b, c = reduce moments(x[j, i], f32(0), f32(1))
      v, p = reduce argmax(x[j, i], index(j, i64))
    total[i] = s
    mean[i] = a
    squares[i] = b
    at[i] = p
""",
    """kernel running(x: f32[m]) -> (y: f32[m]):
  parallel:
    for j < m:
      c = scan add(x[j])
      y[j] = c
""",
    """kernel across(x: f32[m, 20], total: f32[20]):
  parallel i < m:
    for j < 20:
      total[j] add= x[i, j]
""",
]


@pytest.fixture(scope="module")
def functions(any_bench):
    return any_bench.build([FUNCTION.format(name=f, dtype=d) for f in ULPS for d in DTYPES])


@pytest.fixture(scope="module")
def reductions(bench):
    return bench.build(REDUCTIONS)


def exactly(name, x):
    """In the C library's long double where NumPy has it, else in torch's float64."""
    if name == "erf":
        return x.double().erf().numpy().astype(numpy.longdouble)
    with numpy.errstate(all="ignore"):
        wide = x.numpy().astype(numpy.longdouble if x.dtype is torch.float64 else numpy.float64)
        return 1 / numpy.sqrt(wide) if name == "rsqrt" else getattr(numpy, name)(wide)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ULPS)
def test_function_is_within_its_bound(functions, name, dtype):
    kind, count = DTYPES[dtype], 50_000
    info = torch.finfo(kind)
    anything = torch.randint(0, 256, (count * kind.itemsize,), dtype=torch.uint8).view(kind)
    spreads = [
        (torch.rand(count, dtype=kind) * 2 - 1) * top for top in (0.3, 1.5, 5, 110, 760, 2e5)
    ]
    quarters = (torch.arange(1, count, dtype=torch.float64) * (math.pi / 2)).to(kind)
    special = torch.tensor(
        [0.7, 0.0, -0.0, INF, -INF, math.nan, 1, info.max, info.tiny], dtype=kind
    )
    x = torch.cat([special, anything, *spreads, quarters])
    results = functions[f"{name}_{dtype}"].run(x=x, n=len(x))
    got, want = results["y"].numpy(), exactly(name, x)
    with numpy.errstate(all="ignore"):
        rounded = want.astype(got.dtype)
        finite = numpy.isfinite(rounded)
        ulps = abs(got - want)[finite] / numpy.spacing(abs(rounded[finite]))
    assert ulps.max() <= ULPS[name], f"at {x.numpy()[finite][ulps.argmax()]!r}"
    numpy.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert (numpy.signbit(got) == numpy.signbit(rounded))[finite].all()
    assert results["first"][0] == results["y"][0]


def test_erf_and_tanh_saturate_exactly(functions):
    x = torch.linspace(10, 50, 999)
    for name in ("erf_f32", "tanh_f32"):
        assert (functions[name].run(x=torch.cat([x, -x]), n=1998)["y"].abs() == 1).all()


def relative_error(got, want):
    return float(((got.double() - want) / want).abs().max())


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("name", "n", "m"), [("rows", 1, 3_000_017), ("columns", 19, 200_003)])
def test_long_sums_keep_their_digits_and_their_bits(reductions, threads, count, name, n, m):
    threads(count)
    x = 250 + torch.rand(n, m)
    given = {"x": x if name == "rows" else x.t().contiguous(), "n": n, "m": m}
    results = reductions[name].run(**given)
    assert relative_error(results["total"], x.double().sum(1)) < 3e-7
    assert relative_error(results["mean"], x.double().mean(1)) < 3e-7
    assert relative_error(results["squares"], x.double().var(1) * (m - 1)) < 1e-5
    assert results["at"].tolist() == x.argmax(1).tolist()
    reductions[name].compare(reductions[name].run(**given), results, exact=True)


@pytest.mark.parametrize("name", ["rows", "columns"])
def test_argmax_takes_the_first_nan_or_tie(reductions, threads, name):
    threads(3)
    x = torch.full((4, 70_001), -INF)
    x[1, [33_000, 33_016, 70_000]] = 1
    x[2, [5, 60_000, 60_001, 69_999]] = torch.tensor([INF, math.nan, math.nan, math.nan])
    x[3, -1] = -1e38
    results = reductions[name].run(x=x if name == "rows" else x.t().contiguous(), n=4, m=70_001)
    assert results["at"].tolist() == [0, 33_000, 60_000, 70_000]


def test_running_sums_are_as_accurate_as_eagers(reductions):
    x = torch.randn(300_007)
    got = reductions["running"].run(x=x, m=len(x))["y"]
    torch.testing.assert_close(got, x.cumsum(0), rtol=1.2e-7, atol=1e-9)


def test_sums_across_rows_keep_their_digits_and_their_bits(reductions, threads):
    threads(3)
    given = {"x": 0.3 + 1e-3 * torch.rand(100_003, 20), "total": torch.ones(20), "m": 100_003}
    total = reductions["across"].run(**given)["total"]
    assert relative_error(total, given["x"].double().sum(0) + 1) < 3e-7
    assert torch.equal(reductions["across"].run(**given)["total"], total)


def test_remainders_are_exact(any_bench):
    text = """kernel rem_{0}(x: {0}[n], y: {0}[n]) -> (z: {0}[n]):
  parallel i < n:
    z[i] = rem(x[i], y[i])
"""
    built = any_bench.build([text.format(name) for name in DTYPES])
    for name, dtype in DTYPES.items():
        info, count = torch.finfo(dtype), 1 << 16
        scales = torch.tensor([1, 1e-3, 1e7, info.tiny / 8], dtype=dtype)
        y = torch.randn(count, dtype=dtype) * scales[torch.arange(count) % 4]
        # Near multiples, the rounded quotient is one too many. The longest need the C library.
        times = torch.logspace(-1, 2 - math.log10(info.eps), count, dtype=torch.float64).round()
        x = (y * times.to(dtype)).nextafter(torch.randn_like(y) * info.max).copysign(y.flip(0))
        x[::7] = (y * times.to(dtype))[::7]
        got = built[f"rem_{name}"].run(x=x, y=y, n=count)["z"]
        want = torch.from_numpy(numpy.fmod(x.numpy(), y.numpy()))
        assert torch.equal(got, want) and torch.equal(got.signbit(), want.signbit())

"""Every exact scalar operation, on every type, as a vector and as a scalar."""

import pytest
import torch
from polyfuse_conformance.ir import data

from polyfuse.sdk import OPERATIONS, DType

INEXACT = {"exp", "log", "sin", "cos"}
INFIX = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
INF = float("inf")
# An i64 halves the lanes, and two stores that collide leave none.
FORMS = {
    "full": [],
    "half": ["    w[i] = w[i] + 1"],
    "scalar": ["    w[0] add= i64(c)", "    w[0] add= i64(2)"],
}


def edge_values(dtype):
    if dtype.is_bool:
        return torch.tensor([False, True, True])
    if dtype.is_float:
        info = torch.finfo(dtype.torch)
        values = [0.0, -0.0, 1, -1, 0.5, -2.5, 3.5, 100.75, 1.00390625, 65520, 3e-8, 6e-5, 0.1]
        values += [info.max, info.tiny, info.tiny / 4, INF, -INF, float("nan")]
        return torch.tensor(values, dtype=torch.float64).to(dtype.torch)
    values = [0, 1, -1, 2, -3, 7, 77, -100, dtype.bits - 1, dtype.bits, dtype.lowest, dtype.highest]
    return torch.tensor(
        [dtype.convert(x) for x in (*values, dtype.highest // 3)], dtype=dtype.torch
    )


def expressions(dtype):
    """The result type and the text of each operation on `a` and `b`."""
    for name, operation in OPERATIONS.items():
        if dtype not in operation.accepts or name in INEXACT:
            continue
        if operation.derived and name != "mulhi":
            continue
        if name == "cast":
            for other in DType:
                if other is dtype or not dtype.casts_directly_to(other):
                    continue
                in_range = dtype.is_float and other.is_integer
                yield other, f"{other}({'select(abs(a) < 128, abs(a), 0)' if in_range else 'a'})"
        elif name == "bitcast":
            others = (x for x in DType if x.bits == dtype.bits and x not in (dtype, DType.BOOL))
            yield from ((other, f"bitcast(a, {other})") for other in others)
        elif name == "select":
            yield dtype, "select(c, a, b)"
        elif name in INFIX:
            yield DType.BOOL, f"a {INFIX[name]} b"
        else:
            spelling = {"and": "a & b", "or": "a | b", "not": "~a"}.get(name)
            yield dtype, spelling or f"{name}({', '.join('aba'[: operation.arity])})"


def kernel_text(dtype, form):
    """Vectors of as many lanes as the type allows, of half as many, or scalars."""
    results = list(expressions(dtype))
    if form == "full" and dtype.bits < 64:
        results = [(other, text) for other, text in results if other.bits < 64]
    outputs = ", ".join(f"y{k}: {other}[n]" for k, (other, _) in enumerate(results))
    lines = [f"kernel {form}_{dtype}(x: {dtype}[n], z: {dtype}[n], m: bool[n], w: i64[n])"]
    lines[0] += f" -> ({outputs}):"
    lines += ["  parallel i < n:", "    a = x[i]", "    b = z[i]", "    c = m[i]"]
    lines += [f"    y{k}[i] = {text}" for k, (_, text) in enumerate(results)]
    lines += FORMS[form]
    return "\n".join(lines) + "\n"


@pytest.fixture(scope="module")
def kernels(any_bench):
    return any_bench.build([kernel_text(dtype, form) for dtype in DType for form in FORMS])


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_operations_give_the_interpreters_values(kernels, dtype):
    values = edge_values(dtype)
    n = len(values) ** 2
    pairs = torch.arange(n)
    given = {
        "x": torch.stack([values[i] for i in pairs // len(values)]),
        "z": torch.stack([values[i] for i in pairs % len(values)]),
        "m": pairs % 3 == 0,
        "n": n,
    }
    for form in FORMS:
        built = kernels[f"{form}_{dtype}"]
        assert ("sweep" in built.text) == (form != "scalar")
        built.check(exact=True, **given)


def test_every_half_converts_exactly(any_bench):
    text = """kernel halves(h: f16[n], g: bf16[n], x: f32[n], a: f32[n], b: f32[n]) -> (RESULTS):
  parallel i < n:
    a[i] = f32(h[i])
    b[i] = f32(g[i])
    c[i] = f16(x[i])
    d[i] = bf16(x[i])
    e[i] = f32(bf16(x[i]))
""".replace("RESULTS", "c: f16[n], d: bf16[n], e: f32[n]")
    built = any_bench.build([text])["halves"]
    bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    h, g = bits.view(torch.float16), bits.view(torch.bfloat16)
    for halves, tie in ((h, 0x1000), (g, 0x8000)):
        for nudge in (0, tie - 1, tie, tie + 1):
            x = (halves.float().view(torch.int32) + nudge).view(torch.float32)
            wanted = {"a": h.float(), "b": g.float(), "c": x.half(), "d": x.bfloat16()}
            wanted["e"] = x.bfloat16().float()
            built.compare(built.run(h=h, g=g, x=x, n=len(x)), wanted, exact=True)


@pytest.mark.parametrize("dtype", [DType.F8E4M3, DType.F8E5M2], ids=str)
def test_every_float8_converts_exactly(any_bench, dtype):
    text = f"""kernel eights(q: {dtype}[n], x: f32[n]) -> (a: f32[n], b: {dtype}[n]):
  parallel i < n:
    a[i] = f32(q[i])
    b[i] = {dtype}(x[i])
"""
    x = torch.tensor(data.rounding_boundaries(dtype) + data.edge_values(DType.F32))
    q = torch.arange(len(x)).to(torch.uint8).view(dtype.torch)
    any_bench.build([text])["eights"].check(exact=True, q=q, x=x, n=len(x))

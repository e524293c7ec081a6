import pytest

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.verifier import verify

HEADER = """\
size stray
combiner lopsided(a: f32 = 0)(b):
  yield i32(a + b)
kernel k(x: f32[n, 8], h: f16[n], p: i64[n]) -> (y: f32[n], z: f32[n, 8]):
  local t: f32[8]
  local wide: f32[n]
  parallel i < n:"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for j < 8:; for k < 2:;  z[i, j] = 1", "cannot hold another stage"),
        ("for:; y[i] = 1", "needs an axis"),
        ("s = reduce add(x[i, 0]);y[i] = s", "inside a stage"),
        ("for j < 4, k < 2:; s = scan add(x[i, j])", "one axis, not 2"),
        ("for j < 8:; v = x[i, j];y[i] = v", "not in scope"),
        ("for j < 8:; s = reduce add(x[i, j]); z[i, j] = s", "not in scope"),
        ("for j < 8:; s = scan add(x[i, j]);y[i] = s", "not in scope"),
        ("for j < 8:; z[i, j] = 1;y[i] = x[i, j]", "j is not in scope"),
        ("for j < 8:; k = position(p[i], 8);y[i] = x[i, k]", "k is not in scope"),
        ("for i < 8:; y[0] any= 1", "both named i"),
        ("for j < i:; z[i, j] = 1", "sizes alone"),
        ("for j < -1:; z[i, j] = 1", "negative"),
        ("y[i] = x[n // i, 0]", "divisor"),
        ("y[i] = x[i % 0, 0]", "divisor"),
        ("y[i] = x[i, 0] + p[i]", r"add does not take \(f32, i64\)"),
        ("h[i] = h[i] * h[i]", r"mul does not take \(f16, f16\)"),
        ("y[i] = exp(x[i, 0], x[i, 1])", "exp does not take"),
        ("p[i] = i64(h[i])", "by way of f32"),
        ("y[i] = bitcast(p[i], f32)", "bits of a i64"),
        ("y[i] = p[i]", "must be f32, not i64"),
        ("y[i if p[i]] = 1", "mask must be bool"),
        ("y[i] = x[position(x[i, 0], n), 0]", "position must be i32 or i64"),
        ("h[i] add= 1", "accumulates"),
        ('check(x[i, 0], 0, n, "rows")', "must be an integer"),
        ("y[i] = f32(i32($count))", "argument must be"),
        ("for j < 8:; a, b = reduce argmax(x[i, j], j, j)", "is given"),
        ("for j < 8:; s = reduce lopsided(x[i, j])", "yields"),
        ("t[0] = 1", "outside a stage"),
        ("for j < 8:; z[i, j] = t[j]", "no earlier stage"),
        ("for j < 8:; t[j] = 1;for j < 8:; z[i, j] = t[7 - j]", "must be accessed at j"),
        ("for j < 8:; t[j] = 1;for j < 8:; t[j] = 2", "by one stage"),
        ("for j < 9:; t[j] = 1", "long enough"),
        ("for j < n:; wide[j] = 1", "static size"),
        ("y[i] = f32(stray)", "size stray is not defined"),
        ("y[i] = f32($eps)", "host value eps is not defined"),
        ("y[i] = z[i, 0]", "read before anything writes"),
        ("y[i] add= 1", "read before anything writes"),
        ("y[0] = x[i, 0]", "data race"),
        ("p[i] = p[n - 1 - i]", "data race"),
        ("y[position(p[i], n)] = 1", "data race"),
        ("for j < 8:; y[i] = x[i, j]", "data race"),
    ],
)
def test_an_invalid_kernel_is_refused(body, message):
    program = parse("\n    ".join([HEADER, *body.split(";")]))
    with pytest.raises(InvalidIR, match=f"in kernel k: .*{message}"):
        verify(program)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('temporary t: f32[n];call fallback "f"(t)', "read before anything writes"),
        ("result r: f32[n];return r", "no input or earlier call"),
        ("temporary t: f32[m];return t", "size m is not defined"),
        ("local t: f32[4];return t", "outside its kernel"),
        ("return $h", "host value h"),
        ('temporary t: f32[n];call fallback "f"(x) -> (t)', "role result"),
        ('result r: f32[n];call fallback "f"(x) -> (r);call fallback "f"(x) -> (r)', "new buffer"),
        ('temporary t: f32[n];call fallback "f"(x) mutates(t)', "not among its arguments"),
        ('result r: f32[u];call fallback "f"(x) -> (r)', "size u is not defined"),
        ('result r: f32[u];call fallback "f"(x) -> (r) defines(u = size(0, 1))', "not there"),
        ('call control "cond"(program(broken))', "host value nothing"),
        ("kernel k aligned 3:", "power of two"),
    ],
)
def test_an_invalid_program_is_refused(body, message):
    header = "program broken():\n  return $nothing\nprogram main(x: f32[n]):"
    program = parse("\n  ".join([header, *body.split(";")]))
    with pytest.raises(InvalidIR, match=message):
        verify(program)


def test_the_error_shows_the_kernel():
    with pytest.raises(InvalidIR, match=r"\n +y\[0\] = x\[i, 0\]"):
        verify(parse(f"{HEADER}\n    y[0] = x[i, 0]"))

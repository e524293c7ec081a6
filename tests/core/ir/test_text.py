"""The printer and the parser."""

import random
import re
from pathlib import Path

import pytest
import support
import torch
import torch.nn.functional as F

from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir import combiners
from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.builder import NestBuilder
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.kernel import Kernel, Reduce, Store
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.printer import to_text
from polyfuse.core.ir.scalar import Op, Origin, const, load
from polyfuse.core.ir.spelling import FORMAT_VERSION
from polyfuse.core.ir.verifier import verify

SAMPLE = Path(__file__).with_name("sample_version_1.ir").read_text()


def kernel(*lines):
    header = "kernel k(x: f32[n], p: i64[n]) -> (y: f32[n]):\n  parallel i < n:"
    return "\n    ".join([header, *lines])


def as_current(text):
    return re.sub(r"\Aversion \d+", f"version {FORMAT_VERSION}", text)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_kept_sample_reads_and_prints_the_same(version):
    sample = Path(__file__).with_name(f"sample_version_{version}.ir").read_text()
    verify(parse(sample))
    assert to_text(parse(sample)) == as_current(sample)


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_the_marked_reductions_of_version_1_become_nodes_with_the_same_results(target):
    program = parse(Path(__file__).with_name("nodes_version_1.ir").read_text())
    nodes = [type(node).__name__ for step in program.steps for node in step.nodes]
    assert (nodes.count("Contraction"), nodes.count("Attention")) == (4, 2)
    given = [torch.randn([n.constant for n in buffer.shape]) / 4 for buffer in program.inputs]
    filters, offsets, x, weight, bias = given
    t = F.conv2d(x, filters, offsets, padding=1).relu().flatten(2).mT[:, None]
    causal = F.scaled_dot_product_attention(t, t, t, is_causal=True, scale=1 / 8)
    want = F.linear(causal, weight, bias) + F.scaled_dot_product_attention(t, t, t)
    torch.testing.assert_close(support.run_ir(program, target, *given)[0], want)


def test_the_sample_means_what_it_says():
    program = parse(SAMPLE)
    x, _, flag, shift, eps, ignored = program.inputs
    assert (str(x.strides), str(x.offset), flag.device) == ("(1, n)", "start", "cpu")
    assert (x.shape[0].atom.low, x.shape[0].hint, shift.atom.low) == (2, 8, None)
    assert (eps.name, ignored) == ("eps", None)
    literals = program.steps[-2]
    assert literals.args[0][:2] == (1, -2.5) and literals.args[1:3] == (-1j, "s")
    assert dict(literals.kwargs)["format"] is torch.channels_last and literals.ordered
    assert program.steps[-1].args[1] is program.steps[-1].args[2]
    reductions = [s for s in program.steps[0].statements() if isinstance(s, Reduce)]
    assert reductions[1].combiner is combiners.extreme("max", DType.F32, DType.I64)


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_line_endings_and_a_byte_order_mark_change_nothing(ending):
    assert to_text(parse("\ufeff" + SAMPLE.replace("\n", ending))) == as_current(SAMPLE)


def test_a_compiled_programs_text_reads_back():
    def step(table, rows, weight):
        x = torch.nn.functional.layer_norm(table[rows] @ weight, weight.shape[1:])
        return torch.cat([x.softmax(-1), x.cumsum(0).flip(1)]).reshape(-1)[1::3], x.argmax(1)

    table, weight = (torch.randn(n, 6, requires_grad=True) for n in (9, 6))
    for compiled in support.check(
        step, table, torch.tensor([1, 7, 1]), weight, dynamic=True, grad=True
    ):
        for program in (compiled.lowered, compiled.program):
            read = parse(text := to_text(program))
            verify(read)
            assert to_text(read) == text


def test_origins_can_be_left_out():
    bare = to_text(parse(SAMPLE), origins=False)
    assert bare == re.sub(r"(?m)^origin .*\n|  @\d+$", "", as_current(SAMPLE))


def test_the_manuals_examples_are_valid():
    manual = (Path(__file__).parents[3] / "docs/ir.md").read_text()
    examples = re.findall(r"(?s)```\n(.*?)```", manual)
    assert len(examples) == 5
    for example in examples:
        verify(parse(example))


def test_any_names_and_origins_survive():
    origin = Origin('a"b\\', "x\ny\r # @1 \u2028", "\ud800é\0")
    names = ["for", "for", "3 d.é", "", "none", "inf", "v0", "check"]
    buffers = [Buffer.dense(name, DType.F32, [4], Role.INPUT) for name in names]
    builder = NestBuilder([4], origin)
    for source, result in zip(buffers[::2], buffers[1::2], strict=True):
        builder.store(result, builder.at, load(source, builder.at) * 3)
    text = to_text(Kernel("a kernel", (builder.finish(),)))
    (read,) = parse(text).steps
    assert text.isascii() and to_text(read) == text
    assert read.origins == (origin,) and len(read.buffers) == len(names)


@pytest.mark.parametrize("dtype", list(DType))
def test_constants_keep_their_value(dtype):
    chooser = random.Random(0)
    numbers = [dtype.lowest, dtype.highest, 0, -0.0, 1e-45, 0.1]
    numbers += [chooser.uniform(-1, 1) * 10.0 ** chooser.randint(-40, 18) for _ in range(200)]
    y, builder = Buffer.dense("y", dtype, [len(numbers)]), NestBuilder([])
    for at, number in enumerate(numbers):
        builder.store(y, [at], const(number, dtype))
    (read,) = parse(to_text(Kernel("k", (builder.finish(),)))).steps
    stored = [repr(s.value.value) for s in read.statements() if isinstance(s, Store)]
    assert stored == [repr(dtype.convert(number)) for number in numbers]


def test_printing_keeps_the_order_of_statements():
    text = to_text(parse(kernel("a = y[i]", "b = x[i]", "y[i] = 1", "x[i] = b - a")))
    assert text.index("= y[i]") < text.index("= x[i]") < text.index("y[i] = 1.0")


def test_nothing_is_simplified_and_precedence_is_pythons():
    (read,) = parse(kernel("y[i] = -x[i] * 1 + 0 / f32(2)")).steps
    assert [s.op for s in read.statements() if isinstance(s, Op)] == ["neg", "mul", "div", "add"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no program"),
        ("version 3\n", "line 1, column 9: this Polyfuse reads IR up to version 2, not 3"),
        (kernel("y[i] = z[i]"), "line 3, column 12: there is no buffer 'z'"),
        (kernel("y[i] = x[i] +"), "line 3, column 18: expected an expression"),
        (kernel("y[i] = w"), "line 3, column 12: 'w' is not defined"),
        (kernel("y[i] = gelu(x[i])"), "no operation 'gelu'"),
        (kernel("y[i, i] = 1"), "takes 1 indices, not 2"),
        (kernel("y[p[i]] = 1"), "use position"),
        (kernel("p[i] = 1.5"), "1.5 is not a i64"),
        (kernel("y[i] = 1  @4"), "no `origin` line"),
        (kernel("y[i] = 1", " y[i] = 2"), "line 4, column 6: this line is indented"),
        (kernel("\ty[i] = 1"), "not tabs"),
        (kernel("for j < 2:", "  s = reduce median(x[i])"), "no combiner 'median'"),
        (kernel("y[i] = " + "(" * 5000 + "1"), "nested at most 48"),
        (kernel("y[i] = " + "-" * 5000 + "1"), "nested at most 48"),
        (kernel("y[i] = " + "9" * 5000), "at most 40 characters"),
        (kernel("a = i + n + 1", *["a = a * a"] * 40), "too long|too large"),
        (kernel("a = 99", *["a = a * a"] * 40), "too large"),
        (kernel("a = i", *["a = min(a, a + n)"] * 40), "too long"),
        ('origin 1 "open', "must be closed"),
        ("program p():\n  return torch.load", "expected a dtype"),
        ("program p():\n  return " + "(" * 5000, "nested at most 48"),
        ("program p():\n  return program(p)", "no program of this name"),
    ],
    ids=lambda value: value[-24:],
)
def test_bad_text_gets_a_clear_error(text, message):
    with pytest.raises(InvalidIR, match=message):
        parse(text)


def test_damaged_text_raises_only_invalid_ir():
    chooser, refused = random.Random(0), 0
    tokens = re.findall(r"\w+|\s+|.", SAMPLE)
    for _ in range(400):
        damaged = list(tokens)
        damaged[chooser.randrange(len(tokens))] = chooser.choice(["", chooser.choice(tokens)])
        try:
            verify(parse("".join(damaged)))
        except InvalidIR:
            refused += 1
    assert refused > 200

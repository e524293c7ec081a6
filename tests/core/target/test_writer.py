import math

import pytest
import torch

from polyfuse.sdk import DType, Names, SourceWriter, plain


@pytest.mark.parametrize(
    "text", ["a\nb", "a\rb", "x */ y /*/", "end\\", "??/", "coding: x", "\u2028"]
)
def test_a_comment_cannot_be_escaped(text):
    line = plain(text)
    assert line.isascii() and line.isprintable()
    assert not any(mark in line for mark in ("*/", "/*", "\\", "??", "coding:"))


def test_names_are_unique_identifiers():
    names = Names(["if"])
    given = [names.fresh(wish) for wish in ("if", "x", "x", "x1", "x1", "9 lives", "", "a.b")]
    assert len(set(given)) == len(given)
    assert all(name.isidentifier() and name != "if" for name in given)


def test_blocks_indent():
    writer = SourceWriter()
    with writer.block("if (x) {", "}"):
        writer.comment("why")
        writer.line("a;\nb;")
    assert writer.text() == "if (x) {\n    // why\n    a;\n    b;\n}\n"


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16, DType.F32, DType.F64])
@pytest.mark.parametrize("number", [-0.0, 0.1, -3e-7, math.inf])
def test_a_float_constant_has_the_bits_that_torch_stores(dtype, number):
    stored = torch.tensor([number], dtype=dtype.torch)
    want = int.from_bytes(bytes(stored.view(torch.uint8).tolist()), "little")
    assert dtype.encode(stored.item()) == want

import pytest

from polyfuse.sdk import Names, SourceWriter, plain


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

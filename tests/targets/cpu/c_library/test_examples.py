"""The programs of examples/c, with tiny models."""

import runpy
import subprocess
from pathlib import Path

import pytest
from c_libraries import build

EXAMPLES = Path(__file__).parents[4] / "examples"


@pytest.mark.parametrize("name", ["minilm", "resnet", "smollm2"])
def test_a_c_program_gives_eagers_answer(tmp_path, monkeypatch, name):
    monkeypatch.syspath_prepend(EXAMPLES)
    models = runpy.run_path(str(EXAMPLES / "c/models.py"))
    example = models["EXAMPLES"][name](models["Setup"](target="reference"), tmp_path)
    # What the Makefile would do in two more processes.
    example.export()
    build(example.file, example.folder, name)
    program = example.folder / example.command[0]
    make = "make", "-C", EXAMPLES / "c", f"OUT={tmp_path}", "PYTHON=false", "CFLAGS=-Wall -Werror"
    subprocess.run([*make, program], check=True)
    assert "eager" in example.check(example.run().stdout)

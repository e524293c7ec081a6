"""Finding the compiler, and what a build is keyed by."""

import shutil

import pytest
import torch

from polyfuse.core.build.workshop import Workshop
from polyfuse.sdk import Availability, BuildError, Source, TargetError
from polyfuse.targets.cpu import toolchain
from polyfuse.targets.cpu.target import CpuTarget

CPU = torch.device("cpu")


def test_a_missing_compiler_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    status = CpuTarget.status()
    assert status.availability is Availability.UNAVAILABLE
    assert "no C++ compiler" in status.detail and "apt install g++" in status.detail


@pytest.mark.parametrize(("chosen", "cause"), [("no-such-c++ -O1", "not found"), ('"g++', "quot")])
def test_a_wrong_cxx_is_named(monkeypatch, chosen, cause):
    monkeypatch.setenv("CXX", chosen)
    status = CpuTarget.status()
    assert status.availability is Availability.UNAVAILABLE
    assert "CXX" in status.detail and cause in status.detail


def test_a_compiler_that_does_not_run_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(TargetError, match="install GCC or Clang"):
        CpuTarget(CPU).toolchain()


def test_cxx_may_hold_arguments_or_spaces(monkeypatch, tmp_path):
    compiler = toolchain.find_compiler()[0]
    spaced = tmp_path / "my tools" / "g++"
    spaced.parent.mkdir()
    spaced.symlink_to(shutil.which(compiler))
    monkeypatch.setenv("CXX", str(spaced))
    assert toolchain.find_compiler() == [str(spaced)]

    monkeypatch.setenv("CXX", f"{compiler} -DFROM_CXX")
    text = "#ifdef FROM_CXX\n#error the argument arrived\n#endif\n"
    with Workshop(600) as workshop, pytest.raises(BuildError, match="the argument arrived"):
        CpuTarget(CPU).build([Source("k", text, facts={"symbol": "k"})], workshop)


def test_the_key_covers_compiler_flags_instructions_and_headers(monkeypatch, tmp_path):
    keys = [CpuTarget(CPU, isa).toolchain() for isa in (toolchain.PORTABLE, toolchain.AVX2)]
    assert keys[0] == CpuTarget(CPU, toolchain.PORTABLE).toolchain()
    assert "-ffp-contract=off" in keys[0]

    monkeypatch.setenv("CXX", f"{toolchain.find_compiler()[0]} -g")
    keys.append(CpuTarget(CPU, toolchain.PORTABLE).toolchain())
    headers = shutil.copytree(toolchain.INCLUDE, tmp_path / "include")
    (headers / "simd.h").write_text("")
    monkeypatch.setattr(toolchain, "INCLUDE", headers)
    keys.append(CpuTarget(CPU, toolchain.PORTABLE).toolchain())
    assert len(set(keys)) == 4


def test_kernels_include_no_header_but_our_own():
    for header in toolchain.INCLUDE.glob("*.h"):
        assert "#include <" not in header.read_text()

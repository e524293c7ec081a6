"""`polyfuse build`, and what its libraries compute and refuse."""

import ctypes
import dataclasses
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from c_libraries import QUICKEST, Failure, Library, build, built
from torch import nn

import polyfuse
from polyfuse import cli
from polyfuse.targets.cpu import toolchain, units
from polyfuse.targets.cpu.c_library import targets

TESTS = Path(__file__).parents[3]
ODD_NAME = 'a"\\n*/??/é'


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.unused = (
            nn.Buffer(torch.randn(6, 22)[:, ::2].t()),
            nn.Buffer(torch.ones(9)),
        )

    def forward(self, ids, more):
        scale, total = more[ODD_NAME], more["total"]
        rows = self.table[ids] * scale[:, None] + torch.arange(8.0)[: ids.shape[1], None]
        total += (10 // ids.sum()).float()
        return {"turned": rows.transpose(0, 2), "same": scale, "count": ids.shape[1] * 2}


def example(batch=3, length=5):
    return torch.randint(1, 11, (batch, length)), torch.randn(batch, 6), torch.zeros(2, 2)


def as_arguments(ids, scale, total):
    return ids, {ODD_NAME: scale, "total": total}


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    model, folder = Lookup(), tmp_path_factory.mktemp("library")
    dynamic = {"ids": [0, 1], f"more[{ODD_NAME!r}]": 0}
    built(model, as_arguments(*example()), folder, dynamic=dynamic)
    return model, folder


@pytest.mark.parametrize("sizes", [(3, 5), (1, 8), (700, 1), (1, 1)])
def test_gives_eagers_results_for_any_sizes_and_strides(lookup, sizes):
    (model, folder), (ids, scale, total) = lookup, example(*sizes)
    want, written = model(*as_arguments(ids, scale, total)), torch.zeros(2, 4)
    got = Library(folder)(ids.t().contiguous().t(), scale, written[:, ::2])
    assert torch.equal(got[0], want["turned"]) and got[0].is_contiguous()
    assert torch.equal(got[1], scale) and got[1].data_ptr() != scale.data_ptr()
    assert got[2] == want["count"]
    assert torch.equal(written[:, ::2], total) and not written[:, 1::2].any()


def test_describes_its_inputs_and_outputs(lookup):
    def described(ports, count):
        return [
            (x.name.decode(), x.dtype.bits, x.shape[: x.ndim], x.written) for x in ports[:count]
        ]

    found = Library(lookup[1]).signature
    assert described(found.inputs, found.input_count) == [
        ("ids", 64, [-1, -1], 0),
        (f"more[{ODD_NAME!r}]", 32, [-1, 6], 0),
        ("more['total']", 32, [2, 2], 1),
    ]
    assert described(found.outputs, 1) == [("result['turned']", 32, [6, -1, -1], 0)]


def changed(field, value):
    return lambda inputs: setattr(inputs[0], field, value)


def two(first, second):
    return (ctypes.c_int64 * 2)(first, second)


@pytest.mark.parametrize(
    ("wrong", "change", "message"),
    [
        (lambda i, s, t: (i, s), None, "ARGUMENT: the model has 3 inputs and 3 outputs, not 2 and"),
        (lambda i, s, t: (i.int(), s, t), None, "ARGUMENT: the input ids must be int64, not int32"),
        (lambda i, s, t: (i[0], s, t), None, "ids must have 2 dimensions, not 1"),
        (lambda i, s, t: (i, s[:, :5], t), None, r"must have the shape \[any, 6\], not \[3, 5\]"),
        (lambda i, s, t: (i[:2], s, t), None, r"== ids.shape\[0\], but ids has the shape \[2, 5\]"),
        (lambda i, s, t: example(2, 9), None, r"ids.shape\[1\] <= 8"),
        (lambda i, s, t: example(2, 0), None, r"ARGUMENT: the export needs"),
        (lambda i, s, t: (i, s, s[:2, :2]), None, "is written to, so it must share no memory"),
        (lambda i, s, t: (i, s, t[0].expand(2, 2)), None, "no stride of it may be 0"),
        (
            lambda i, s, t: (i + 11, s, t),
            None,
            r"INDEX: index \d+ is out .* size 11\n  in aten.ind",
        ),
        (lambda i, s, t: (i * 0, s, t), None, "VALUE: ZeroDivisionError"),
        (None, changed("data", None), "ids has NULL for its data"),
        (None, changed("shape", None), "ids has NULL for its shape"),
        (None, changed("byte_offset", 4), "ids is not aligned"),
        (None, changed("device", (2, 0)), "ids must be on the device kDLCPU"),
        (None, changed("shape", two(-3, 5)), r"not \[-3, 5\]"),
        (None, changed("shape", two(2**40, 2**40)), "larger than any memory"),
        (None, changed("strides", two(2**62, 1)), "reach past any memory"),
    ],
)
def test_a_wrong_call_gets_a_status_and_a_message(lookup, wrong, change, message):
    library, given = Library(lookup[1]), example()
    with pytest.raises(Failure, match=message):
        library(*(wrong(*given) if wrong else given), **({"change": change} if change else {}))
    assert not given[2].any()
    assert library(*given)[2] == 10


def test_a_flipped_bit_in_any_byte_of_the_weights_is_noticed(lookup):
    folder = lookup[1]
    whole = (folder / "f.weights").read_bytes()
    assert list(safetensors.torch.load(whole)) == ["table"]
    damaged = [
        whole[:at] + bytes([x ^ 1 << at % 8]) + whole[at + 1 :] for at, x in enumerate(whole)
    ]
    for content in (*damaged, whole[:-1], whole + b"\0", b""):
        (folder / "bad").write_bytes(content)
        with pytest.raises(Failure, match=r"BAD_WEIGHTS: .*bad is damaged"):
            Library(folder, weights="bad")
    with pytest.raises(Failure, match=r"BAD_WEIGHTS: cannot read .*: Is a directory"):
        Library(folder, weights=".")


def test_refuses_unknown_settings(lookup):
    with pytest.raises(Failure, match='no instruction set "sse"; choose from'):
        Library(lookup[1], "sse")
    library = Library(lookup[1])
    with pytest.raises(Failure, match="the threads must be from 0 to 1024, not -1"):
        library.checked("set_threads", library.instance, -1)


def test_it_needs_only_the_c_library_and_its_header_is_c_and_cpp(lookup):
    def printed(*command):
        return subprocess.run(command, cwd=lookup[1], capture_output=True, check=True).stdout

    needed = [
        x.split(b"[")[1] for x in printed("readelf", "-d", "libf.so").splitlines() if b"NEEDED" in x
    ]
    assert all(
        x.startswith((b"libc.so", b"libm.so", b"libpthread.so", b"ld-linux")) for x in needed
    )
    assert all(b" f_" in x for x in printed("nm", "-D", "--defined-only", "libf.so").splitlines())
    strict = "-pedantic", "-Wall", "-Werror", "-fsyntax-only"
    printed("gcc", "-std=c99", *strict, "f.h")
    theirs = Path(torch.__file__).with_name("include") / "ATen/dlpack.h"
    printed("g++", "-include", theirs, *strict, "-x", "c++", "f.h")


def test_the_command_builds_a_file_of_the_first_format(tmp_path, capsys):
    sample = TESTS / "api/export_format_1_state.pf"
    assert not cli.main(["build", str(sample), "-o", str(tmp_path / "a/b"), "--name", "f"])
    assert "libf.so" in capsys.readouterr().out
    library = Library(tmp_path / "a/b")
    assert [library(torch.ones(2))[0].tolist() for _ in range(2)] == [[2, 3], [3, 4]]
    library.native.f_reset(library.instance)
    assert library(torch.ones(2))[0].tolist() == [2, 3]


def test_the_first_formats_matmuls_and_attention_are_built(tmp_path):
    sample, x = TESTS / "api/export_format_1_matmuls.pf", torch.randn(4, 2, 7, 8)
    weight, bias, filters = map(
        safetensors.torch.load_file(sample).get, ("weight", "bias", "filters")
    )
    values = F.conv2d(F.linear(x, weight, bias), filters, padding=1) @ weight
    want = F.scaled_dot_product_attention(x, x, values, is_causal=True) @ x.mT
    build(sample, tmp_path)
    for got in Library(tmp_path)(x)[0], polyfuse.load(sample)(x):
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (lambda x: x.sort().values + 1, [], "aten.sort"),
        (lambda x: x.unique() + 1, [], "\n  aten._unique2"),
        (lambda x: x.sum().item(), [], "also returns a float"),
        (torch.neg, ["--target", "reference"], "the 'reference' target cannot write a C library"),
        (torch.neg, ["--only", "z80"], "no kind of hardware 'z80'"),
        (torch.neg, ["--name", "2b"], "'2b' cannot start the name of a C function"),
        (torch.neg, ["--name", "m"], "libm.so would hide the system's"),
        (None, [], "No such file"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name(tmp_path, capsys, function, arguments, message):
    if function:
        polyfuse.export(function, torch.ones(3), tmp_path / "f.pf", target="reference")
    assert cli.main(["build", str(tmp_path / "f.pf"), "-o", str(tmp_path / "out"), *arguments]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_complex_numbers_inside_the_model_are_built_as_pairs_of_reals(tmp_path):
    def rotary(x, angles):
        turns = torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(torch.view_as_complex(x.unflatten(1, (-1, 2))) * turns).flatten(1)

    built(rotary, (torch.ones(5, 8), torch.ones(5, 4)), tmp_path, dynamic={"x": 0, "angles": 0})
    for rows in 1, 3:
        given = torch.randn(rows, 8), torch.randn(rows, 4)
        torch.testing.assert_close(Library(tmp_path)(*given), [rotary(*given)])


def test_runs_branches_loops_numbers_from_data_and_random_draws(tmp_path):
    def function(x, count):
        y = torch.cond(x.sum() > 0, lambda x: (x.t() * 2).t(), lambda x: x - 1, (x,))
        start = torch.zeros((), dtype=torch.int64), y
        _, y = torch.while_loop(lambda i, y: i < count, lambda i, y: (i + 1, y.flip(0) + i), start)
        torch._check((length := count.item()) >= 0)
        scaled = x * x.shape[0] ** 0.5 + (length - 7) // 2
        return y, torch.ones(length).cumsum(0), scaled, torch.rand_like(x)

    built(function, (torch.ones(3, 4), torch.tensor(2)), tmp_path, dynamic={"x": 0})
    library = Library(tmp_path)
    for given in (torch.rand(5, 4), torch.tensor(3)), (-torch.rand(2, 4), torch.tensor(0)):
        torch.testing.assert_close(library(*given)[:3], [*function(*given)[:3]])
        assert not torch.equal(library(*given)[3], library(*given)[3])
    with pytest.raises(Failure, match="BAD_VALUE"):
        library(torch.rand(2, 4), torch.tensor(-1))


def test_a_nan_from_the_data_is_unequal_to_any_number(tmp_path):
    def function(x):
        return torch.cond(x[0].item() != 1.0, torch.ones_like, torch.zeros_like, (x,))

    built(function, torch.ones(2), tmp_path)
    for first in 1.0, 2.0, torch.nan:
        assert Library(tmp_path)(torch.tensor([first, 0]))[0].tolist() == [first != 1.0] * 2


@pytest.mark.slow
def test_leaves_out_other_programs_kernels_that_were_cached_with_its_own(tmp_path, monkeypatch):
    def function(x, multiplies):
        return (x.sin(), x @ x) if multiplies else (x.sin(),)

    monkeypatch.setenv("POLYFUSE_BUILD_JOBS", "1")
    for multiplies in True, False:
        built(function, (x := torch.randn(64, 64), multiplies), tmp_path)
    assert b"multiply" not in (tmp_path / "libf.so").read_bytes()
    torch.testing.assert_close(Library(tmp_path)(x)[0], x.sin())


@pytest.mark.slow
def test_generates_every_kind_of_convolution_and_matmul(tmp_path):
    layers = nn.ModuleList(
        [
            nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2),
            nn.ConvTranspose2d(
                4, 6, 3, stride=2, padding=1, output_padding=1, groups=2, dilation=2
            ),
            nn.ConvTranspose2d(4, 2, 2, stride=3, bias=False),
            nn.Conv2d(4, 4, 3, groups=4),
            nn.Conv2d(4, 3, (1, 2)),
            nn.Conv3d(2, 3, 2),
        ]
    ).requires_grad_(False)

    def function(x):
        x64, whole = x[0].double(), (x[0, 0] * 9).long()
        attended = F.scaled_dot_product_attention(x, x, x), x64 @ x64, whole @ whole
        results = [*(layer(x) for layer in layers), *attended]
        if torch.__version__ >= "2.13":  # It has these on the CPU.
            experts = F.pad(x[0].mul(3).round(), (0, 1, 0, 1)).bfloat16()
            ends = torch.tensor([1, 1, 5, 8], dtype=torch.int32)
            results.append(torch._grouped_mm(experts[0], experts.mT, ends))
            results.append(torch._int_mm(whole.to(torch.uint8), whole.to(torch.int8)))
        return results

    built(function, x := torch.randn(2, 4, 7, 7), tmp_path)
    torch.testing.assert_close(Library(tmp_path)(x), function(x))


class Quantised(nn.Module):
    def __init__(self):
        super().__init__()
        self.packed = nn.Buffer(torch.randint(256, (192, 64), dtype=torch.uint8))
        self.codes = nn.Buffer(torch.randint(-99, 99, (96, 128), dtype=torch.int8))
        self.out = nn.Linear(64, 96, dtype=torch.bfloat16).requires_grad_(False)

    def forward(self, x):
        codes = torch.stack((self.packed & 15, self.packed >> 4), -1).flatten(1)
        q, k, v = F.linear(x, (codes.to(x.dtype) - 8) / 64)[None, None].chunk(3, -1)
        mixed = self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True))
        return mixed, torch._int_mm((x * 20).to(torch.int8), self.codes.t())


@pytest.mark.slow
@pytest.mark.skipif(QUICKEST != ["avx2"], reason="it has one instruction set")
def test_holds_each_instruction_set_and_opens_the_best(tmp_path, monkeypatch):
    """AMX is modelled, on a processor that has AVX-512 but lacks it."""
    native, every = toolchain.native_isa(), targets.instruction_sets()
    here = [
        name
        for name, isa in every.items()
        if isa.register_bytes <= native.register_bytes and set(isa.units) <= set(native.units)
    ]
    if units.AMX_BF16 not in native.units and "avx512_bf16" in here:
        model = "-include", str(TESTS / "targets/cpu/model_of_units.h")
        amx = dataclasses.replace(every["amx"], flags=every["amx"].flags + model)
        monkeypatch.setattr(targets, "instruction_sets", lambda: every | {"amx": amx})
        monkeypatch.setattr(
            toolchain, "KERNEL_FLAGS", (*toolchain.KERNEL_FLAGS, "-DPF_HAS_AMX=has_avx512")
        )
        here.append("amx")
    model, x = Quantised(), torch.randn(70, 128, dtype=torch.bfloat16)
    built(model, x, tmp_path, only=[], dynamic=True)
    assert Library(tmp_path).isa == here[-1]
    assert (tmp_path / "libf.so").stat().st_size < 5e6
    for name in here:
        library = Library(tmp_path, name)
        assert library.isa == name
        for rows in x, x[:3], x[:1]:
            got, want = library(rows), model(rows)
            torch.testing.assert_close(got[0], want[0], rtol=2e-2, atol=2e-2)
            assert torch.equal(got[1], want[1])

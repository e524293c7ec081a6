"""A bench that builds many kernels in one compiler run, and runs each against the interpreter."""

import ctypes
import dataclasses
import mmap
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from polyfuse.core.build.workshop import Workshop
from polyfuse.core.ir.parser import parse
from polyfuse.core.reference.interpreter import run_kernel
from polyfuse.sdk import Launch
from polyfuse.targets.cpu import toolchain
from polyfuse.targets.cpu.target import CpuTarget

ISAS = {"portable": toolchain.PORTABLE, "avx2": toolchain.AVX2, "avx512": toolchain.AVX512}
ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def with_guard_page(tensor):
    """A flat copy that ends at an unreadable page, so that an access past its end is fatal."""
    size = tensor.numel() * tensor.element_size()
    if not size:
        return tensor.flatten().clone()
    usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), dtype=torch.uint8)
    assert _mprotect(memory.data_ptr() + usable, mmap.PAGESIZE, 0) == 0
    return memory[usable - size : usable].view(tensor.dtype).copy_(tensor.flatten())


def sample(dtype, count):
    if dtype.is_floating_point:
        return torch.randn(count, dtype=torch.float64).to(dtype)
    return torch.randint(0, 2 if dtype is torch.bool else 50, (count,)).to(dtype)


class Built:
    def __init__(self, kernel, source, launcher):
        self.kernel, self.text, self.launcher = kernel, source.text, launcher
        self.kinds = source.facts["kinds"]

    def memory(self, given):
        """Each buffer's starting contents: those given by name, or else random ones."""
        return {
            buffer: given[buffer.name].flatten()
            if buffer.name in given
            else sample(buffer.dtype.torch, buffer.span.evaluate(given))
            for buffer in self.kernel.buffers
        }

    def run(self, **given):
        tensors = {buffer: with_guard_page(x) for buffer, x in self.memory(given).items()}
        numbers = [given[x.name] for x in (*self.kernel.sizes, *self.kernel.arguments)]
        self.launcher(*(x.data_ptr() for x in tensors.values()), *numbers)
        return {buffer.name: x for buffer, x in tensors.items()}

    def expected(self, given):
        tensors = {buffer: x.clone() for buffer, x in self.memory(given).items()}
        numbers = {name: x for name, x in given.items() if not isinstance(x, torch.Tensor)}
        run_kernel(self.kernel, tensors, numbers)
        return {buffer.name: x for buffer, x in tensors.items()}

    def check(self, exact=False, **given):
        given |= {buffer.name: x for buffer, x in self.memory(given).items()}
        self.compare(self.run(**given), self.expected(given), exact)

    @staticmethod
    def compare(results, expected, exact=False):
        for name, want in expected.items():
            got, rtol = results[name], 0 if exact else TOLERANCE.get(want.dtype, 0)
            if want.is_floating_point() and want.itemsize == 1:
                got, want = got.float(), want.float()
            atol = rtol and want.numel() and rtol * float(want.nan_to_num(0, 0, 0).abs().mean())
            if not want.is_floating_point():
                got, want = got.view(torch.uint8), want.view(torch.uint8)
            torch.testing.assert_close(
                got, want, rtol=rtol, atol=atol, equal_nan=True, msg=lambda m, n=name: f"{n}: {m}"
            )


class Bench:
    def __init__(self, target, folders):
        self.target, self._folders = target, folders
        self.register_bytes = target.isa.register_bytes

    def emit(self, texts, narrow=True):
        kernels = [dataclasses.replace(parse(text).steps[0], narrow=narrow) for text in texts]
        return kernels, [self.target.emit(Launch(kernel)) for kernel in kernels]

    def build(self, texts, narrow=True):
        """The kernels of these texts, by name."""
        kernels, sources = self.emit(texts, narrow)
        with Workshop(600) as workshop:
            library = self.target.build(sources, workshop)[0]
        path = self._folders.mktemp("build") / "kernels"
        path.write_bytes(library)
        return {
            kernel.name: Built(kernel, source, self.target.load(source, path))
            for kernel, source in zip(kernels, sources, strict=True)
        }


class Emulated(Built):
    """`launcher` is the command that runs the kernel in driver.cpp."""

    def run(self, **given):
        tensors = {buffer.name: x.clone() for buffer, x in self.memory(given).items()}
        request = struct.pack("3q", len(tensors), len(self.kinds), torch.get_num_threads())
        for tensor in tensors.values():
            request += struct.pack("q", tensor.nbytes) + ctypes.string_at(
                tensor.data_ptr(), tensor.nbytes
            )
        for number in (*self.kernel.sizes, *self.kernel.arguments):
            value = given[number.name]
            request += struct.pack("d" if isinstance(value, float) else "q", value)
        reply = subprocess.run(self.launcher, input=request, capture_output=True, check=True).stdout
        for tensor in tensors.values():
            ctypes.memmove(tensor.data_ptr(), reply, tensor.nbytes)
            reply = reply[tensor.nbytes :]
        return tensors


class ArmBench(Bench):
    """Cross-compiles the portable path for NEON, and runs it in QEMU."""

    def build(self, texts, narrow=True):
        kernels, sources = self.emit(texts, narrow)
        folder = self._folders.mktemp("arm")
        entries = ", ".join(f"&pf::in_{x}::{x}" for x in (s.facts["symbol"] for s in sources))
        code = [
            *(source.text for source in sources),
            f"const pf::Entry* ENTRIES[] = {{{entries}}};",
        ]
        (folder / "kernels.cpp").write_text("\n".join(code))
        files = [folder / "kernels.cpp", Path(__file__).parent / "driver.cpp", toolchain.ROUTINES]
        flags = [*toolchain.KERNEL_FLAGS, f"-I{toolchain.INCLUDE}", "-static", "-pthread"]
        flags.append(f"-DPF_UNIT={toolchain.unit_name(toolchain.F32_ROUTINES)}")
        subprocess.run([ARM_COMPILER, *flags, *files, "-o", folder / "driver"], check=True)
        return {
            kernel.name: Emulated(kernel, source, [ARM_EMULATOR, folder / "driver", str(number)])
            for number, (kernel, source) in enumerate(zip(kernels, sources, strict=True))
        }


def bench_for(isa, compiler, folders):
    if isa.register_bytes > toolchain.native_isa().register_bytes:
        pytest.skip(f"this processor has no {isa.name}")
    if compiler and not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    target = CpuTarget(torch.device("cpu"), isa)
    with pytest.MonkeyPatch.context() as patch:
        if compiler:
            patch.setenv("CXX", compiler)
        target.toolchain()
    return Bench(target, folders)


@pytest.fixture(scope="session")
def bench(tmp_path_factory):
    """The machine's own instruction set and compiler."""
    return bench_for(toolchain.native_isa(), None, tmp_path_factory)


@pytest.fixture(
    scope="session",
    params=[
        "native",
        pytest.param("neon", marks=pytest.mark.slow),
        *(
            pytest.param(f"{isa}-{compiler}", marks=pytest.mark.slow)
            for isa in ISAS
            for compiler in ("g++", "clang++")
        ),
    ],
)
def any_bench(request, bench, tmp_path_factory):
    """Each instruction set with each compiler."""
    if request.param == "native":
        return bench
    if request.param == "neon":
        if not (shutil.which(ARM_COMPILER) and shutil.which(ARM_EMULATOR)):
            pytest.skip(f"needs {ARM_COMPILER} and {ARM_EMULATOR}")
        return ArmBench(CpuTarget(torch.device("cpu"), toolchain.PORTABLE), tmp_path_factory)
    isa, compiler = request.param.split("-")
    return bench_for(ISAS[isa], compiler, tmp_path_factory)


@pytest.fixture
def threads():
    """`torch.set_num_threads`, undone afterwards."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)

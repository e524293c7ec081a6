"""A Polyfuse target that runs each kernel as plain C, on one thread."""

from __future__ import annotations

import ctypes
import hashlib
import platform
import shutil
import subprocess
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from polyfuse import sdk
from polyfuse_example.emitter import C_TYPES, Emitter

# Integers must wrap, and a product must be rounded before it is added.
_FLAGS = ("-std=c11", "-O1", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing")
_SUPPORT = resources.files(__name__).joinpath("support.h").read_text()
_CTYPES: dict[str, Any] = {
    "pointer": ctypes.c_void_p,
    "i64": ctypes.c_int64,
    "f32": ctypes.c_float,
    "f64": ctypes.c_double,
}


class ExampleTarget(sdk.Target):
    sdk_version = 2
    device_type = "cpu"
    batch_size = 64

    @classmethod
    def status(cls) -> sdk.Status:
        if shutil.which("cc") is None:
            return sdk.Status(sdk.Availability.UNAVAILABLE, "install a C compiler, as `cc`")
        return sdk.Status(sdk.Availability.NATIVE, f"plain C on {platform.machine()}")

    def capabilities(self) -> sdk.Capabilities:
        return sdk.Capabilities(
            dtypes=frozenset(C_TYPES),
            takes_addresses=True,
            ordered_scatter=True,
            local_bytes=1 << 13,  # They are on the caller's stack, which may be small.
            max_nests=8,
        )

    def toolchain(self) -> str:
        compiler = subprocess.run(["cc", "--version"], capture_output=True, text=True).stdout
        header = hashlib.sha256(_SUPPORT.encode()).hexdigest()[:16]
        return " ".join([compiler.partition("\n")[0], platform.machine(), *_FLAGS, header])

    def emit(self, launch: sdk.Launch) -> sdk.Source:
        kernel = launch.kernel
        parameters = ["pointer"] * len(kernel.buffers) + ["i64"] * len(kernel.sizes)
        parameters += [str(argument.dtype) for argument in kernel.arguments]
        symbol, text = Emitter(kernel).function()
        return sdk.Source(kernel.name, text, facts={"symbol": symbol, "parameters": parameters})

    def build(self, sources: Sequence[sdk.Source], workshop: sdk.Workshop) -> Sequence[bytes]:
        """One library for the whole batch, because starting the compiler is most of the cost."""
        functions = {source.facts["symbol"]: source.text for source in sources}
        (workshop.folder / "kernels.c").write_text("\n".join([_SUPPORT, *functions.values()]))
        workshop.run(["cc", *_FLAGS, "-shared", "-fPIC", "kernels.c", "-o", "kernels.so", "-lm"])
        return [(workshop.folder / "kernels.so").read_bytes()] * len(sources)

    def load(self, source: sdk.Source, artifact: Path) -> sdk.Launcher:
        function = ctypes.CDLL(str(artifact))[source.facts["symbol"]]
        function.argtypes = [_CTYPES[kind] for kind in source.facts["parameters"]]
        function.restype = None
        return function

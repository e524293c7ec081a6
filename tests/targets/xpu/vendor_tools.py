"""Running Intel's GPU compiler, and other tools, on the target's modules."""

import subprocess

from targets.xpu import harness

from polyfuse.targets.xpu import sycl


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def launches(text, limits):
    kernels = harness.flat_kernels(text, limits)
    return [launch for kernel in kernels for launch in harness.launches(kernel, limits)]


def ocloc(folder, source, gpu):
    (folder / "module.spv").write_bytes(source.binary)
    options = "-options", sycl.BUILD_OPTIONS["level_zero"]
    printed = run(
        folder, "ocloc", "compile", "-file", "module.spv", "-spirv_input", "-device", gpu, *options
    )
    assert "Build succeeded" in printed, printed
    return printed


def assert_compiles_without_spills(folder, source, gpu):
    printed = ocloc(folder, source, gpu)
    assert "spill" not in printed.lower(), f"{source.name}: {printed}"
    assert "retry" not in printed.lower(), f"{source.name}: {printed}"

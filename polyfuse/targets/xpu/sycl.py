"""Starting SYCL through dpctl, and building modules. Workers import this, so it avoids torch."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.metadata
import os
import re
import sys
from pathlib import Path
from typing import Any

ICD_VARIABLE = "OCL_ICD_FILENAMES"
# Without these, Intel's compilers approximate f32 division and square roots, and may address a
# GPU's buffers with 32 bits.
BUILD_OPTIONS = {
    "opencl": "-cl-fp32-correctly-rounded-divide-sqrt",
    "level_zero": "-ze-fp32-correctly-rounded-divide-sqrt -ze-opt-greater-than-4GB-buffer-required",
}
_UNOPTIMISED = {"opencl": " -cl-opt-disable", "level_zero": " -ze-opt-disable"}
_TBB_LEAVE_POLICY = [2023, 2]  # The oldest release known to have it.
_QUEUE_CAPSULE = b"SyclQueueRef"  # A capsule keeps a pointer to its name.


def version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def cpu_runtime() -> Path | None:
    """The library of Intel's OpenCL runtime for CPUs, if pip or conda has installed it."""
    prefixes = [Path(sys.prefix), Path(sys.base_prefix)]
    # For an install outside the interpreter's prefix: PREFIX/lib/pythonX.Y/site-packages.
    prefixes += [Path(entry).parents[2] for entry in sys.path if len(Path(entry).parents) > 2]
    return next(filter(Path.exists, (path / "lib/libintelocl.so" for path in prefixes)), None)


def processor() -> str:
    """What the CPU runtime compiles for. Virtual machines give unlike processors one name."""
    with open("/proc/cpuinfo") as facts:
        flags = next((line for line in facts if line.startswith("flags")), "")
    chosen = os.environ.get("CL_CONFIG_CPU_TARGET_ARCH", "features")
    return f"{chosen} {hashlib.sha256(flags.encode()).hexdigest()[:8]}"


@functools.cache
def queue(device: str) -> Any:
    """An in-order queue for a SYCL filter string, such as "opencl:cpu"."""
    listed = os.environ.get(ICD_VARIABLE)
    if device.startswith("opencl:cpu") and (library := cpu_runtime()) is not None:
        # The wheel's own .icd file holds a placeholder. The loader adds this list to the drivers
        # that the system has registered, so none is hidden.
        if library.name not in (listed or ""):
            os.environ[ICD_VARIABLE] = os.pathsep.join(filter(None, (listed, str(library))))
        _stop_idle_threads_spinning(library.with_name("libtbb.so.12"))
    import dpctl

    return dpctl.SyclQueue(device, property="in_order")


def _stop_idle_threads_spinning(tbb: Path) -> None:
    """Set oneTBB's `global_control::leave_policy` to `fast`, through its exported interface.

    The runtime's threads would otherwise keep their cores for a while after each kernel, just
    when torch's threads want them for the next library call.
    """
    if not tbb.exists():
        return
    library = ctypes.CDLL(str(tbb))
    library.TBB_runtime_version.restype = ctypes.c_char_p
    if [int(n) for n in re.findall(rb"\d+", library.TBB_runtime_version())] < _TBB_LEAVE_POLICY:
        return
    fast, reserved, leave_policy = 1, 0, 4
    control = (ctypes.c_size_t * 3)(fast, reserved, leave_policy)
    library._ZN3tbb6detail2r16createERNS0_2d114global_controlE(control)
    # TBB holds on to the address, even while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(control))


def borrow_queue(address: int) -> Any:
    """A dpctl queue that shares the `sycl::queue` at `address`."""
    import dpctl

    signature = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    capsule = ctypes.PYFUNCTYPE(*signature)(("PyCapsule_New", ctypes.pythonapi))
    return dpctl.SyclQueue(capsule(address, _QUEUE_CAPSULE, None))


def build_options(queue: Any, plain: bool = False) -> str:
    backend = queue.sycl_device.backend.name
    return BUILD_OPTIONS[backend] + (_UNOPTIMISED[backend] if plain else "")


def build(queue: Any, module: bytes, entry: str, plain: bool = False) -> Any:
    """Compile a module in this process, which a bad one may not survive, and give its kernel."""
    from dpctl import program

    # dpctl is retiring the second name.
    create = getattr(program, "create_kernel_bundle_from_spirv", None)
    create = create or program.create_program_from_spirv
    return create(queue, module, build_options(queue, plain)).get_sycl_kernel(entry)


def trial_build(device: str, module: bytes, entry: str, plain: bool = False) -> None:
    """Build a module and drop it: what a worker does to show that the compiler survives it."""
    os.environ.setdefault("DPCTL_VERBOSITY", "error")
    build(queue(device), module, entry, plain)


@functools.cache
def interface() -> ctypes.CDLL:
    """dpctl's C library. Its Python `submit` takes only dpctl's own memory, not torch's."""
    import dpctl

    library = ctypes.CDLL(str(Path(dpctl.__file__).with_name("libDPCTLSyclInterface.so")))
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    submit = library.DPCTLQueue_SubmitNDRange
    submit.argtypes = [*[pointer] * 4, size, pointer, pointer, size, pointer, size]
    submit.restype = pointer
    for function in (library.DPCTLEvent_Delete, library.DPCTLQueue_Wait):
        function.argtypes, function.restype = [pointer], None
    return library

"""Native binaries of an OpenCL driver, as SYCL kernels. dpctl neither loads nor frees those.

Workers import this, so it avoids torch.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

from polyfuse.targets.xpu import sycl

_BINARY_SIZES, _BINARIES, _BUILD_LOG = 0x1165, 0x1166, 0x1183
_EXECUTABLE, _OPENCL = 2, 1  # a sycl::bundle_state, and a sycl::backend
_OBJECT_BYTES = 16  # of a sycl::kernel or a sycl::kernel_bundle: one shared pointer
# What SYCL's `get_native`, `make_kernel_bundle` and `make_kernel` call in its library.
_NATIVE_CONTEXT = "_ZNK4sycl3_V17context9getNativeEv"
_NATIVE_DEVICE = "_ZNK4sycl3_V16device9getNativeEv"
_MAKE_BUNDLE = (
    "_ZN4sycl3_V16detail18make_kernel_bundleEmRKNS0_7contextEbNS0_12bundle_stateENS0_7backendE"
)
_MAKE_KERNEL = (
    "_ZN4sycl3_V16detail11make_kernelERKNS0_7contextERKNS0_13kernel_bundleILNS0_12bundle_stateE2EEE"
    "mbNS0_7backendE"
)


class Refused(RuntimeError):
    """The driver returned an error."""


@functools.cache
def _driver() -> ctypes.CDLL:
    """The loader that SYCL has already opened."""
    return ctypes.CDLL("libOpenCL.so.1")


def _pointer_from(library: ctypes.CDLL, function: str, *arguments: Any) -> c_void_p:
    call = library[function]
    call.restype = c_void_p
    return c_void_p(call(*arguments))


def _create(function: str, *arguments: Any) -> c_void_p:
    made = _pointer_from(_driver(), function, *arguments, byref(status := c_int()))
    if status.value:
        raise Refused(f"{function} failed with OpenCL's error {status.value}")
    return made


@functools.cache
def _handles(queue: Any) -> tuple[c_void_p, c_void_p]:
    """Its context and its device."""
    context, device = (c_void_p(x.addressof_ref()) for x in (queue.sycl_context, queue.sycl_device))
    library = sycl.interface()
    return _pointer_from(library, _NATIVE_CONTEXT, context), _pointer_from(
        library, _NATIVE_DEVICE, device
    )


@contextlib.contextmanager
def _built(program: c_void_p, device: c_void_p, options: str) -> Iterator[c_void_p]:
    driver = _driver()
    try:
        if status := driver.clBuildProgram(program, 1, byref(device), options.encode(), None, None):
            log = ctypes.create_string_buffer(1 << 16)
            driver.clGetProgramBuildInfo(program, device, _BUILD_LOG, c_size_t(len(log)), log, None)
            raise Refused(f"OpenCL's error {status}: {log.value.decode(errors='replace')}")
        yield program
    finally:
        driver.clReleaseProgram(program)


def compile_module(device_name: str, module: bytes, plain: bool) -> bytes:
    """The native binary. A bad module may kill the process, so a worker calls this."""
    queue = sycl.queue(device_name)
    (context, device), ask = _handles(queue), _driver().clGetProgramInfo
    created = _create("clCreateProgramWithIL", context, module, c_size_t(len(module)))
    with _built(created, device, sycl.build_options(queue, plain)) as program:
        word, size = c_size_t(ctypes.sizeof(c_size_t)), c_size_t()
        status = ask(program, _BINARY_SIZES, word, byref(size), None)
        binary = ctypes.create_string_buffer(size.value)
        status = status or ask(
            program, _BINARIES, word, byref(c_void_p(ctypes.addressof(binary))), None
        )
    if status or not size.value:
        raise Refused(f"the driver gave no binary (OpenCL's error {status})")
    return binary.raw


class Kernel:
    """A `sycl::kernel` from a native binary. Its memory is freed along with this object."""

    def __init__(self, queue: Any, binary: bytes, entry: str, plain: bool) -> None:
        (context, device), library = _handles(queue), sycl.interface()
        given = byref(device), byref(c_size_t(len(binary))), byref(ctypes.c_char_p(binary))
        created = _create("clCreateProgramWithBinary", context, 1, *given, None)
        with _built(created, device, sycl.build_options(queue, plain)) as program:
            native = _create("clCreateKernel", program, entry.encode())
            owner = c_void_p(queue.sycl_context.addressof_ref())
            bundle, self._kernel = (
                _pointer_from(library, "_Znwm", c_size_t(_OBJECT_BYTES)) for _ in range(2)
            )
            # Both construct their result in the memory that comes first, and retain their handle.
            library[_MAKE_BUNDLE](bundle, program, owner, False, _EXECUTABLE, _OPENCL)
            library[_MAKE_KERNEL](self._kernel, owner, bundle, native, False, _OPENCL)
            library.DPCTLKernelBundle_Delete(bundle)
            _driver().clReleaseKernel(native)
        weakref.finalize(self, library.DPCTLKernel_Delete, self._kernel).atexit = False

    def addressof_ref(self) -> int | None:
        """As for dpctl's kernels."""
        return self._kernel.value

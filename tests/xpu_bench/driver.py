"""Loading and launching the bench's cubins, on torch's current CUDA stream."""

import ctypes
import functools

import torch

from polyfuse.sdk import TargetError
from polyfuse.targets.xpu import formulas

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_SCALARS = {"i64": ctypes.c_int64, "f32": ctypes.c_float, "f64": ctypes.c_double}


@functools.cache
def _library():
    return ctypes.CDLL("libcuda.so.1")


def _call(function, *arguments):
    if status := getattr(_library(), function)(*arguments):
        raise TargetError(f"{function} failed with CUDA's error {status}")


def load(facts, artifact, device):
    shared, _, cubin = artifact.partition(b"\n")
    context, module, function = (ctypes.c_void_p() for _ in range(3))
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device.index)
    _call("cuCtxSetCurrent", context)
    _call("cuModuleLoadData", ctypes.byref(module), cubin)
    _call("cuModuleGetFunction", ctypes.byref(function), module, facts["entry"].encode())
    _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, int(shared))
    types = [ctypes.c_void_p] * facts["buffers"] + [_SCALARS[name] for name in facts["scalars"]]

    def launch(*arguments):
        groups = formulas.evaluate(facts["groups"], arguments[facts["buffers"] :])
        if groups > 0:
            values = [type(x) for type, x in zip(types, arguments, strict=True)]
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            stream = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)
            geometry = groups, 1, 1, facts["group_size"], 1, 1, int(shared)
            _call("cuCtxSetCurrent", context)  # Autograd's thread may have none.
            _call("cuLaunchKernel", function, *geometry, stream, pointers, None)

    return launch

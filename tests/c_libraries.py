"""Building a C library of a model, and calling it through ctypes."""

import ctypes as c

import torch

import polyfuse
from polyfuse import cli
from polyfuse.targets.cpu.c_library.targets import instruction_sets

QUICKEST = [next(iter(instruction_sets()))]
STATUSES = "OK BAD_ARGUMENT BAD_INDEX BAD_VALUE BAD_WEIGHTS BAD_PROCESSOR NO_MEMORY".split()
Extents = c.POINTER(c.c_int64)


def built(model, inputs, folder, name="f", only=QUICKEST, **keywords):
    polyfuse.export(model, inputs, folder / "f.pf", target="reference", **keywords)
    build(folder / "f.pf", folder, name, only)


def build(file, folder, name="f", only=QUICKEST):
    assert not cli.main(
        ["build", str(file), f"-o{folder}", f"--name={name}", *(f"--only={x}" for x in only)]
    )


def struct(**fields):
    return type("Struct", (c.Structure,), {"_fields_": [*fields.items()]})


DLDataType = struct(code=c.c_uint8, bits=c.c_uint8, lanes=c.c_uint16)
DLTensor = struct(
    data=c.c_void_p,
    device=c.c_int32 * 2,
    ndim=c.c_int32,
    dtype=DLDataType,
    shape=Extents,
    strides=Extents,
    byte_offset=c.c_uint64,
)
Port = struct(name=c.c_char_p, dtype=DLDataType, ndim=c.c_int32, shape=Extents, written=c.c_int32)
Signature = struct(
    input_count=c.c_int32,
    inputs=c.POINTER(Port),
    output_count=c.c_int32,
    outputs=c.POINTER(Port),
    state_bytes=c.c_int64,
)
_new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(
    ("PyCapsule_New", c.pythonapi)
)
_in_capsule = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(
    ("PyCapsule_GetPointer", c.pythonapi)
)
_VERSIONED = b"dltensor_versioned"


class Failure(Exception):
    """Its text is the status and the message."""


class Library:
    """Tensors pass through torch's own DLPack code, which so checks the header's declarations."""

    def __init__(self, folder, isa=None, weights="f.weights"):
        self.native, self.instance = c.CDLL(str(folder / "libf.so")), c.c_void_p()
        self.native.f_describe.restype, self.native.f_isa.restype = c.POINTER(Signature), c.c_char_p
        self.signature = self.native.f_describe().contents
        self.checked("open", bytes(folder / weights), isa and isa.encode(), c.byref(self.instance))
        self.isa = self.native.f_isa(self.instance).decode()

    def __del__(self):
        self.native.f_close(self.instance)

    def checked(self, function, *arguments):
        error = c.create_string_buffer(1024)
        if status := self.native[f"f_{function}"](*arguments, error):
            raise Failure(f"{STATUSES[status]}: {error.value.decode()}")

    def __call__(self, *tensors, change=lambda inputs: None):
        capsules = [torch.utils.dlpack.to_dlpack(tensor) for tensor in tensors]
        given = (DLTensor.from_address(_in_capsule(x, b"dltensor")) for x in capsules)
        change(inputs := (DLTensor * len(tensors))(*given))
        outputs = (c.c_void_p * self.signature.output_count)()
        self.checked("run", self.instance, inputs, len(inputs), outputs, len(outputs))
        return [torch.from_dlpack(_new_capsule(x, _VERSIONED, None)) for x in outputs]

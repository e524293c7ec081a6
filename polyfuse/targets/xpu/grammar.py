"""The numbers of the SPIR-V 1.2 instructions and enumerants that Polyfuse uses."""

from enum import IntEnum
from typing import Any

MAGIC = 0x07230203
VERSION = 0x00010200

# fmt: off
OPCODES = {
    "Undef": 1, "Name": 5, "Extension": 10, "ExtInstImport": 11, "ExtInst": 12, "MemoryModel": 14,
    "EntryPoint": 15, "ExecutionMode": 16, "Capability": 17, "TypeVoid": 19, "TypeBool": 20,
    "TypeInt": 21, "TypeFloat": 22, "TypeVector": 23, "TypeArray": 28, "TypePointer": 32,
    "TypeFunction": 33, "ConstantTrue": 41, "ConstantFalse": 42, "Constant": 43,
    "ConstantComposite": 44, "Function": 54, "FunctionParameter": 55, "FunctionEnd": 56,
    "FunctionCall": 57, "Variable": 59, "Load": 61, "Store": 62, "PtrAccessChain": 67,
    "Decorate": 71,
    "VectorExtractDynamic": 77, "VectorShuffle": 79, "CompositeExtract": 81, "CompositeInsert": 82,
    "ConvertFToU": 109, "ConvertFToS": 110, "ConvertSToF": 111, "ConvertUToF": 112, "UConvert": 113,
    "SConvert": 114, "FConvert": 115, "Bitcast": 124, "SNegate": 126, "FNegate": 127, "IAdd": 128,
    "FAdd": 129, "ISub": 130, "FSub": 131, "IMul": 132, "FMul": 133, "UDiv": 134, "SDiv": 135,
    "FDiv": 136, "UMod": 137, "SRem": 138, "Any": 154, "All": 155,
    "LogicalOr": 166, "LogicalAnd": 167, "Select": 169,
    "IEqual": 170, "INotEqual": 171, "ULessThan": 176, "SLessThan": 177, "ULessThanEqual": 178,
    "SLessThanEqual": 179, "FOrdEqual": 180, "FUnordNotEqual": 183, "FOrdLessThan": 184,
    "FOrdLessThanEqual": 188, "ShiftRightLogical": 194, "ShiftRightArithmetic": 195,
    "ShiftLeftLogical": 196, "BitwiseOr": 197, "BitwiseXor": 198, "BitwiseAnd": 199, "Not": 200,
    "ControlBarrier": 224, "AtomicLoad": 227, "AtomicCompareExchange": 230, "AtomicIAdd": 234,
    "AtomicSMin": 236, "AtomicSMax": 238, "LoopMerge": 246, "Label": 248, "Branch": 249,
    "BranchConditional": 250, "Return": 253, "SubgroupShuffleINTEL": 5571, "AtomicFAddEXT": 6035,
    "ConvertFToBF16INTEL": 6116,
}

# The extended instruction set "OpenCL.std".
OpenCL = IntEnum("OpenCL", {
    "ceil": 12, "cos": 14, "exp": 19, "expm1": 22, "fabs": 23, "floor": 25, "fma": 26, "fmod": 29,
    "log": 37, "log1p": 40, "rint": 53, "sin": 57, "sqrt": 61, "trunc": 66, "u_mul_hi": 203,
})
# fmt: on


class Capability(IntEnum):
    Addresses = 4
    Linkage = 5
    Kernel = 6
    Vector16 = 7
    Float16 = 9
    Float64 = 10
    Int64 = 11
    Int64Atomics = 12
    Int16 = 22
    Int8 = 39
    SubgroupDispatch = 58
    SubgroupShuffleINTEL = 5568
    AtomicFloat32AddEXT = 6033
    BFloat16ConversionINTEL = 6115


EXTENSIONS = {
    Capability.SubgroupShuffleINTEL: "SPV_INTEL_subgroups",
    Capability.AtomicFloat32AddEXT: "SPV_EXT_shader_atomic_float_add",
    Capability.BFloat16ConversionINTEL: "SPV_INTEL_bfloat16_conversion",
}


class Storage(IntEnum):
    Input = 1
    Workgroup = 4
    CrossWorkgroup = 5
    Function = 7


class BuiltIn(IntEnum):
    WorkgroupId = 26
    LocalInvocationId = 27
    SubgroupId = 40
    SubgroupLocalInvocationId = 41


class Decoration(IntEnum):
    BuiltIn = 11
    Constant = 22
    FuncParamAttr = 38
    LinkageAttributes = 41
    Alignment = 44


class ExecutionMode(IntEnum):
    LocalSize = 17
    ContractionOff = 31
    SubgroupSize = 35


class Scope(IntEnum):
    Device = 1
    Workgroup = 2


class Semantics(IntEnum):
    Relaxed = 0
    SequentiallyConsistent = 0x10
    WorkgroupMemory = 0x100
    CrossWorkgroupMemory = 0x200


def _enumerant(name: str, number: int) -> int:
    """The one member that is used of some enumeration."""
    enumeration: Any = IntEnum
    member: int = enumeration(name, {name: number})(number)
    return member


PHYSICAL_64 = _enumerant("Physical64", 2)
OPENCL_MEMORY = _enumerant("OpenCL", 2)
KERNEL_MODEL = _enumerant("Kernel", 6)
NO_CONTROL = _enumerant("None", 0)
DONT_UNROLL = _enumerant("DontUnroll", 2)
ALIGNED = _enumerant("Aligned", 2)
IMPORT = _enumerant("Import", 1)
NO_ALIAS = _enumerant("NoAlias", 4)

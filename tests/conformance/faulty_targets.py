"""Targets with one deliberate fault each, and the quick case that must catch it.

Most are the reference target with its source, which is IR text, edited.
"""

import os
import re
import signal
import threading
from dataclasses import replace
from pathlib import Path

import torch

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.reference.target import ReferenceTarget

CAUGHT_BY = {}
OPERAND = r"(\w+\[[^\]]*\]|\w+)"


def faulty(name, case, **methods):
    CAUGHT_BY[name] = case
    globals()[name] = type(name, (ReferenceTarget,), methods)


def edited(name, case, pattern, replacement):
    def emit(self, launch):
        source = ReferenceTarget.emit(self, launch)
        return replace(source, text=re.sub(pattern, replacement, source.text))

    faulty(name, case, emit=emit)


def launching(name, case, wrapper):
    def load(self, source, artifact):
        launcher = ReferenceTarget.load(self, source, artifact)
        return lambda *arguments: wrapper(launcher, arguments)

    faulty(name, case, load=load)


def last_tensor(arguments):
    return [x for x in arguments if isinstance(x, torch.Tensor)][-1]


def write_at(offset_of):
    def wrapper(launcher, arguments):
        launcher(*arguments)
        output = last_tensor(arguments)
        output.as_strided((1,), (1,), output.storage_offset() + offset_of(output)).zero_()

    return wrapper


def running_total(launcher, arguments):
    launcher(*arguments)
    arguments[1][0] = float(arguments[0].numpy().cumsum(dtype="float32")[-1])


def flush_denormals(launcher, arguments):
    launcher(*arguments)
    output = last_tensor(arguments)
    output.copy_(torch.where(output.abs() < 1e-38, output * 0, output))


edited(
    "UnmaskedTail",
    "ir/reduce/max/f32/77",
    r"(?s)j0 < 77:(.*)x\[([^\]]*)\]",
    r"j0 < 80:\1x[\2 if j0 < 77]",
)
edited("DroppedTail", "ir/access/copy_with_tail", r"i0 < 77", "i0 < 72")
edited("ArgmaxTakesLastTie", "ir/reduce/argmax/i64/77", r"reduce argmax", "reduce last_argmax")
edited(
    "TruncatingFloorDivision",
    "ir/access/division_floors",
    r"\(\(i0 - 38\) // n\)",
    "((max(i0 - 38, 0) // n) - (max(38 - i0, 0) // n))",
)
edited("DroppedHalfCast", "ir/scalar/f16_round_trip", r"\bf16\(", "f32(")
edited(
    "TruncatedBfloat",
    "ir/scalar/cast/f32_to_bf16",
    rf"\bbf16\({OPERAND}\)",
    r"bitcast(u16(bitcast(\1, u32) >> 16), bf16)",
)
edited(
    "UncheckedIndex",
    "programs/guarantee/bad_gather_raises_and_the_device_lives",
    r"(?m)^ *fault_record\[.* any= ",
    lambda match: match[0].replace(" if ", " if false & "),
)
edited(
    "UnclampedPosition",
    "ir/access/position_is_clamped",
    r"position\((.*), 11\)",
    r"position(\1 & 7, 11)",
)
edited(
    "Contraction",
    "ir/scalar/no_contraction",
    rf"\({OPERAND} \* {OPERAND}\) \+ {OPERAND}",
    r"fma(\1, \2, \3)",
)
edited("ApproximateDivision", "ir/scalar/div/f32", rf"{OPERAND} / {OPERAND}", r"\1 * (1.0 / \2)")
edited(
    "MaxSwallowsNan",
    "ir/scalar/max/f32",
    rf"= max\({OPERAND}, {OPERAND}\)",
    r"= select(\1 > \2, \1, \2)",
)
edited("NegationLosesZeroSign", "ir/scalar/neg/f32", rf" = -{OPERAND}", r" = 0.0 - \1")
edited("ShiftCountWraps", "ir/scalar/shl/i32", rf"<< {OPERAND}", r"<< (\1 & 31)")
edited("RoundsHalfUp", "ir/scalar/round/f32", rf"round\({OPERAND}\)", r"floor(\1 + 0.5)")
edited("SloppyExp", "ir/scalar/exp/f32", r"= (exp\(.*\))", r"= \1 * 1.000002")
edited(
    "IndicesOf32Bits",
    "ir/access/index_beyond_32_bits",
    r"index\((.*), i64\)",
    r"i64(index(\1, i32))",
)
edited("LostAccumulation", "ir/access/accumulate/add/f32", r" add= ", " any= ")
edited(
    "IgnoredStoreMask", "ir/access/mask_from_data", r"y\[i0 if (.*?)\] =", r"y[i0 if \1 | true] ="
)
launching("WritesPastTheEnd", "ir/access/copy_with_tail", write_at(len))
launching("WritesBeforeTheStart", "ir/access/copy_with_tail", write_at(lambda output: -1))
launching("RunningTotal", "ir/reduce/long_sum_is_accurate/row", running_total)
launching("FlushesDenormals", "ir/scalar/mul/f32", flush_denormals)
faulty(
    "DisclaimsInt64",
    "ir/scalar/div/i64",
    capabilities=lambda self: replace(
        ReferenceTarget.capabilities(self), dtypes=frozenset(DType) - {DType.I64}
    ),
)


class Fragile(ReferenceTarget):
    """Dies on a square root, and hangs on a sine."""

    def load(self, source, artifact):
        if "= sqrt(" in source.text:
            return lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
        if "= sin(" in source.text:
            return lambda *arguments: threading.Event().wait()
        return super().load(source, artifact)


class Leaky(ReferenceTarget):
    """Keeps 100 MB for each kernel, and names its process in the folder `LEAKY_PROCESSES`."""

    def load(self, source, artifact):
        vars(self).setdefault("kept", []).append(b"x" * (100 << 20))
        Path(os.environ["LEAKY_PROCESSES"], str(os.getpid())).touch()
        return super().load(source, artifact)

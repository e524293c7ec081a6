"""Faults in the code that a target generates, made by editing the IR that it is given."""

import re

from faulty_targets.fault import Fault

OPERAND = r"(\w+\[[^\]]*\]|\w+)"


class Edit(Fault):
    def edit(self, text):
        return re.sub(self.pattern, self.replacement, text)


class UnmaskedTail(Edit):
    caught_by = "ir/reduce/max/f32/77"
    pattern = r"(?s)j0 < 77:(.*)x\[([^\]]*)\]"
    replacement = r"j0 < 80:\1x[\2 if j0 < 77]"


class DroppedTail(Edit):
    caught_by = "ir/access/copy_with_tail"
    pattern = r"i0 < 77"
    replacement = "i0 < 72"


class ArgmaxTakesLastTie(Edit):
    caught_by = "ir/reduce/argmax/i64/77"
    pattern = r"reduce argmax"
    replacement = "reduce last_argmax"


class TruncatingFloorDivision(Edit):
    caught_by = "ir/access/division_floors"
    pattern = r"\(\(i0 - 38\) // n\)"
    replacement = "((max(i0 - 38, 0) // n) - (max(38 - i0, 0) // n))"


class DroppedHalfCast(Edit):
    caught_by = "ir/scalar/f16_round_trip"
    pattern = r"\bf16\("
    replacement = "f32("


class TruncatedBfloat(Edit):
    caught_by = "ir/scalar/cast/f32_to_bf16"
    pattern = rf"\bbf16\({OPERAND}\)"
    replacement = r"bitcast(u16(bitcast(\1, u32) >> 16), bf16)"


class UncheckedIndex(Edit):
    caught_by = "programs/guarantee/bad_gather_raises_and_the_device_lives"
    pattern = r"(?m)^ *fault_record\[.* any= "

    def replacement(self, match):
        return match[0].replace(" if ", " if false & ")


class UnclampedPosition(Edit):
    caught_by = "ir/access/position_is_clamped"
    pattern = r"position\((.*), 11\)"
    replacement = r"position(\1 & 7, 11)"


class Contraction(Edit):
    caught_by = "ir/scalar/no_contraction"
    pattern = rf"\({OPERAND} \* {OPERAND}\) \+ {OPERAND}"
    replacement = r"fma(\1, \2, \3)"


class ApproximateDivision(Edit):
    caught_by = "ir/scalar/div/f32"
    pattern = rf"{OPERAND} / {OPERAND}"
    replacement = r"\1 * (1.0 / \2)"


class MaxSwallowsNan(Edit):
    caught_by = "ir/scalar/max/f32"
    pattern = rf"= max\({OPERAND}, {OPERAND}\)"
    replacement = r"= select(\1 > \2, \1, \2)"


class NegationLosesZeroSign(Edit):
    caught_by = "ir/scalar/neg/f32"
    pattern = rf" = -{OPERAND}"
    replacement = r" = 0.0 - \1"


class ShiftCountWraps(Edit):
    caught_by = "ir/scalar/shl/i32"
    pattern = rf"<< {OPERAND}"
    replacement = r"<< (\1 & 31)"


class RoundsHalfUp(Edit):
    caught_by = "ir/scalar/round/f32"
    pattern = rf"round\({OPERAND}\)"
    replacement = r"floor(\1 + 0.5)"


class SloppyExp(Edit):
    caught_by = "ir/scalar/exp/f32"
    pattern = r"= (exp\(.*\))"
    replacement = r"= \1 * 1.000002"


class IndicesOf32Bits(Edit):
    caught_by = "ir/access/index_beyond_32_bits"
    pattern = r"index\((.*), i64\)"
    replacement = r"i64(index(\1, i32))"


class LostAccumulation(Edit):
    caught_by = "ir/access/accumulate/add/f32"
    pattern = r" add= "
    replacement = " any= "


class IgnoredStoreMask(Edit):
    caught_by = "ir/access/mask_from_data"
    pattern = r"y\[i0 if (.*?)\] ="
    replacement = r"y[i0 if \1 | true] ="

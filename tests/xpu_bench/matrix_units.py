"""A model of Intel's matrix units, made of shuffles, as LLVM IR.

It is written from `cl_intel_subgroup_matrix_multiply_accumulate`. Each work-item gives a word of
each row of `a`, and all 32 bytes of its own column of `b`, and gets that column of the result.
"""

import re

DECLARATION = re.compile(
    r"^declare spir_func <8 x (\w+)> @(\w+?sub_group_(bf16|f16|i8)_\w+?matrix_mad\w+)"
    r"\(<8 x i(\d+)>.*$",
    re.MULTILINE,
)
SHUFFLE = "_Z23intel_sub_group_shuffleij"
_WIDENED = {
    "i8": "{y} = sext {n}i8{m} {x} to {n}i32{m}",
    "f16": "{y}h = bitcast {n}i16{m} {x} to {n}half{m}\n{y} = fpext {n}half{m} {y}h to {n}float{m}",
    "bf16": "{y}w = zext {n}i16{m} {x} to {n}i32{m}\n{y}s = shl {n}i32{m} {y}w, {sixteen}\n"
    "{y} = bitcast {n}i32{m} {y}s to {n}float{m}",
}


def modelled(module):
    """The text of an LLVM module, with a definition in place of each of those functions."""
    module, count = DECLARATION.subn(lambda found: _definition(*found.groups()), module)
    if count and not re.search(rf"^declare .*@{SHUFFLE}\(", module, re.MULTILINE):
        module += f"\ndeclare spir_func i32 @{SHUFFLE}(i32, i32) convergent\n"
    return module


def _definition(total, name, kind, word):
    bits, word = 8 if kind == "i8" else 16, int(word)
    terms, each = 256 // bits, word // bits
    rows, sums = "<8 x i32>", f"<8 x {total}>"
    multiply, add = ("mul", "add") if kind == "i8" else ("fmul", "fadd")

    def every(number):
        return f"<{', '.join([f'i32 {number}'] * 8)}>"

    widened = _WIDENED[kind].format
    lines = [
        f"define internal spir_func {sums} @{name}(<8 x i{word}> %a, {rows} %b, {sums} %sum0) "
        "noinline convergent {",
        f"%words = {'zext' if word < 32 else 'bitcast'} <8 x i{word}> %a to {rows}",
    ]
    for term in range(terms):
        item, place = divmod(term, each)
        for row in range(0 if place else 8):
            at, so_far = f"{item}_{row}", f"%from{item}_{row - 1}" if row else "undef"
            lines += [
                f"%own{at} = extractelement {rows} %words, i32 {row}",
                f"%got{at} = call spir_func i32 @{SHUFFLE}(i32 %own{at}, i32 {item})",
                f"%from{at} = insertelement {rows} {so_far}, i32 %got{at}, i32 {row}",
            ]
        lines += [
            f"%low{term} = lshr {rows} %from{item}_7, {every(place * bits)}",
            f"%a{term} = trunc {rows} %low{term} to <8 x i{bits}>",
            widened(x=f"%a{term}", y=f"%x{term}", n="<8 x ", m=">", sixteen=every(16)),
            f"%word{term} = extractelement {rows} %b, i32 {term * bits // 32}",
            f"%shifted{term} = lshr i32 %word{term}, {term * bits % 32}",
            f"%b{term} = trunc i32 %shifted{term} to i{bits}",
            widened(x=f"%b{term}", y=f"%y{term}", n="", m="", sixteen=16),
            f"%one{term} = insertelement {sums} undef, {total} %y{term}, i32 0",
            f"%all{term} = shufflevector {sums} %one{term}, {sums} undef, {rows} zeroinitializer",
            f"%product{term} = {multiply} {sums} %x{term}, %all{term}",
            f"%sum{term + 1} = {add} {sums} %sum{term}, %product{term}",
        ]
    return "\n".join([*lines, f"ret {sums} %sum{terms}", "}"])

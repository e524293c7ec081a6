"""What generated kernels call as `gpu.*`: all that Triton's interpreter lacks or gets wrong.

`interpreter.py` has a NumPy version of each function. Build workers import this: keep torch out.
"""

# mypy: ignore-errors

import triton
import triton.language as tl

reduce = tl.reduce
scan = tl.associative_scan

# `div.rn` refines a reciprocal in just this way, but it branches for each element, and takes its
# slow path for a numerator of zero: every masked score of a softmax. Here four quotients share
# a branch, and ptxas shares the reciprocal when they have one divisor. A divisor above 2^40 makes
# the quotient NaN; that, an overflow, or a numerator below 2^-80 calls for the real instruction.
_QUOTIENT = """
    rcp.approx.ftz.f32 r, {b};
    neg.f32 n, {b};
    fma.rn.f32 e, n, r, 0f3F800000;
    fma.rn.f32 r, r, e, r;
    abs.f32 t, {b};
    setp.lt.f32 p, t, 0f53800000;
    selp.f32 r, r, 0f7FFFFFFF, p;
    mul.rn.f32 g, {a}, r;
    fma.rn.f32 e, n, g, {a};
    fma.rn.f32 e, r, e, g;
    copysign.f32 {q}, g, e;
    abs.f32 t, e;
    setp.geu.or.f32 slow, t, 0f7F000000, slow;
    abs.f32 t, {a};
    setp.lt.f32 p, t, 0f17800000;
    setp.neu.and.f32 p, {a}, 0f00000000, p;
    or.pred slow, slow, p;
"""
_EXACTLY = (
    "".join(f"div.rn.f32 q{i}, ${i + 4}, ${i + 8};" for i in range(4))
    + "done:"
    + "".join(f"mov.b32 ${i}, q{i};" for i in range(4))
    + "}"
)
_DIVIDE = tl.constexpr(
    "{ .reg .f32 r, n, e, t, g, q<4>; .reg .pred p, slow; mov.pred slow, 0;"
    + "".join(_QUOTIENT.format(q=f"q{i}", a=f"${i + 4}", b=f"${i + 8}") for i in range(4))
    + "@!slow bra done;"
    + _EXACTLY
)
# Within 4 ulps of the quotient, and so on the same side of every tie between two bf16, unless it is
# that near one. `off` grows if a reciprocal is flushed or infinite, and `tie` is the least distance
# to 4 ulps below a tie, in its upper half. Either calls for the real instruction.
_NEAR_QUOTIENT = """
    rcp.approx.ftz.f32 r, {b};
    mul.rn.f32 {q}, {a}, r;
    fma.rn.f32 e, {b}, r, 0fBF800000;
    fma.rn.f32 off, e, e, off;
    mov.b32 bits, {q};
    mad.lo.u32 bits, bits, 65536, 0x80040000;
    min.u32 tie, tie, bits;
"""
_DIVIDE_FOR_BF16 = tl.constexpr(
    "{ .reg .f32 r, e, off, q<4>; .reg .b32 bits, tie; .reg .pred quick;"
    "mov.f32 off, 0f00000000; mov.b32 tie, 0xFFFFFFFF;"
    + "".join(_NEAR_QUOTIENT.format(q=f"q{i}", a=f"${i + 4}", b=f"${i + 8}") for i in range(4))
    + "setp.lt.f32 quick, off, 0f3F000000; setp.gt.and.u32 quick, tie, 0x80000, quick;"
    + "@quick bra done;"
    + _EXACTLY
)
# On sm_89, Triton's own conversion first truncates to f16, and so rounds wrongly just past a tie.
_TO_FLOAT8 = (
    "{ .reg .b16 low, high; cvt.rn.satfinite.TYPEx2.f32 low, $2, $1;"
    " cvt.rn.satfinite.TYPEx2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"
)
_TO_E4M3 = tl.constexpr(_TO_FLOAT8.replace("TYPE", "e4m3"))
_TO_E5M2 = tl.constexpr(_TO_FLOAT8.replace("TYPE", "e5m2"))
_STORE_IF = tl.constexpr(
    "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.b64 [$1], $2; mov.b32 $0, 0; }"
)


@triton.jit
def divide(a, b):
    """The correctly rounded quotient of f32 tiles that have four or more elements a thread."""
    a, b = tl.broadcast(a, b)
    operands: tl.constexpr = "=r,=r,=r,=r,r,r,r,r,r,r,r,r"
    return tl.inline_asm_elementwise(_DIVIDE, operands, [a, b], tl.float32, True, 4)


@triton.jit
def divide_for_bf16(a, b):
    """An f32 that rounds to the same bf16 as `divide` does, in half of its instructions."""
    a, b = tl.broadcast(a, b)
    operands: tl.constexpr = "=r,=r,=r,=r,r,r,r,r,r,r,r,r"
    return tl.inline_asm_elementwise(_DIVIDE_FOR_BF16, operands, [a, b], tl.float32, True, 4)


@triton.jit
def rough_reciprocal(x):
    """1 / x for an f32 of at least 1, to 1 ulp."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def rough_exp2(x):
    """2^x for an f32, to 2 ulps, or 0 if that is subnormal."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def dot(a, b, total):
    """`total + a b`, with `a` first rounded to the type of `b`.

    An f32 is multiplied as the sum of three bf16, which hold all of its bits.
    """
    precision: tl.constexpr = "bf16x6" if b.dtype == tl.float32 else None
    if a.dtype == tl.float32 and b.dtype != tl.float32:
        # After a selection, LLVM would convert one at a time, which is eight times slower.
        text: tl.constexpr = _rounding_pairs("bf16" if b.dtype == tl.bfloat16 else "f16")
        a = tl.inline_asm_elementwise(text, "=r,r,r", [a], b.dtype, True, 2)
    return tl.dot(a, b, total, precision, out_dtype=total.dtype)


@triton.constexpr_function
def _rounding_pairs(kind):
    return f"cvt.rn.{kind}x2.f32 $0, $2, $1;"


@triton.jit
def fma_halves(a, b, c):
    """`a * b + c` in f16 or bf16, rounded once."""
    kind: tl.constexpr = "bf16" if a.dtype == tl.bfloat16 else "f16"
    return tl.inline_asm_elementwise(_fma_of(kind), "=r,r,r,r", [a, b, c], a.dtype, True, 2)


@triton.constexpr_function
def _fma_of(kind):
    return f"fma.rn.{kind}x2 $0, $1, $2, $3;"


@triton.constexpr_function
def _picking(shifts, selectors, mask, flip):
    """PTX in which each result picks two bytes of the shifted word, and masks and flips both."""
    word, both = f"${len(selectors)}", 0x10001
    text = f"{{ .reg .b32 a, b; shr.u32 a, {word}, {shifts[0]}; shr.u32 b, {word}, {shifts[1]};"
    for at, selector in enumerate(selectors):
        text += f" prmt.b32 ${at}, a, b, {selector:#x};"
        text += f" lop3.b32 ${at}, ${at}, {mask * both:#x}, {flip * both:#x}, 0x6a;"
    return text + " }"


@triton.constexpr_function
def _pairs_of_bytes(first, second, mask, flip):
    return _picking((first, second), (0x400, 0x501, 0x602, 0x703), mask, flip)


@triton.constexpr_function
def _pair_of_a_word(first, second, mask, flip):
    return _picking((first % 8, second % 8), ((4 + second // 8) << 8 | first // 8,), mask, flip)


@triton.constexpr_function
def _fields_of_bytes(low, mask, flip):
    return _picking((low, low), (0x100, 0x302), mask, flip)


@triton.jit
def field(packed, low: tl.constexpr, mask: tl.constexpr, flip: tl.constexpr, dtype: tl.constexpr):
    """The halves whose bits are `(packed >> low) & mask ^ flip`, for bytes."""
    text: tl.constexpr = _fields_of_bytes(low, mask, flip)
    bits = tl.inline_asm_elementwise(text, "=r,=r,r", [packed], tl.int16, True, 4)
    return bits.to(dtype, bitcast=True)


@triton.jit
def field_pair(
    packed,
    first: tl.constexpr,
    second: tl.constexpr,
    mask: tl.constexpr,
    flip: tl.constexpr,
    dtype: tl.constexpr,
):
    """`field` for two fields, which come to share a register. Neither may cross a byte's edge."""
    if packed.dtype.primitive_bitwidth == 8:
        four: tl.constexpr = _pairs_of_bytes(first, second, mask, flip)
        pair = tl.inline_asm_elementwise(four, "=r,=r,=r,=r,r", [packed], tl.uint32, True, 4)
    else:
        one: tl.constexpr = _pair_of_a_word(first, second, mask, flip)
        pair = tl.inline_asm_elementwise(one, "=r,r", [packed.to(tl.uint32)], tl.uint32, True, 1)
    halves: tl.constexpr = "mov.b32 {$0, $1}, $2;"
    low, high = tl.inline_asm_elementwise(halves, "=h,=h,r", [pair], (tl.int16, tl.int16), True, 1)
    return low.to(dtype, bitcast=True), high.to(dtype, bitcast=True)


@triton.jit
def as_loaded(x):
    """Integers `x`, from a load that is masked off. `program_id(1)` is 0, but Triton cannot know.

    Triton takes loads from one address to be equal, whatever they give when masked off. So the
    addresses differ wherever `x` does.
    """
    nowhere = x.to(tl.int64).to(tl.pointer_type(x.dtype))
    return tl.load(nowhere, tl.program_id(1) > 0, x)


@triton.jit
def look_up(table, offset, dtype: tl.constexpr):
    """A load of 16 or 32 bits that the kernel never writes, which Triton takes for arithmetic.

    It would otherwise copy each entry ahead, through shared memory.
    """
    address = table + offset.to(tl.int64) * (dtype.primitive_bitwidth // 8)
    if dtype.primitive_bitwidth == 16:
        short: tl.constexpr = "ld.global.ca.b16 $0, [$1];"
        bits = tl.inline_asm_elementwise(short, "=h,l", [address], tl.int16, True, 1)
    else:
        word: tl.constexpr = "ld.global.ca.b32 $0, [$1];"
        bits = tl.inline_asm_elementwise(word, "=r,l", [address], tl.int32, True, 1)
    return bits.to(dtype, bitcast=True)


@triton.jit
def prefetch(pointer):
    """Start to bring these cache lines into L2."""
    text: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(text, "=r,l", [pointer.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def to_bf16(x):
    return x.to(tl.bfloat16)


@triton.jit
def from_bf16(x):
    return x.to(tl.float32)


@triton.jit
def round_to_bf16(x):
    """An f32 rounded to the nearest bf16. A pair whose low half is zero is already that f32."""
    return tl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32, True, 1
    )


@triton.jit
def saturate_to_f8e4m3(x):
    """The bits of the nearest finite f8e4m3, or of a NaN. This needs sm_89."""
    return tl.inline_asm_elementwise(_TO_E4M3, "=r,r,r,r,r", [x], tl.uint8, True, 4)


@triton.jit
def saturate_to_f8e5m2(x):
    return tl.inline_asm_elementwise(_TO_E5M2, "=r,r,r,r,r", [x], tl.uint8, True, 4)


@triton.jit
def from_f8e4m3(bits):
    return bits.to(tl.float8e4nv, bitcast=True).to(tl.float32)


@triton.jit
def from_f8e5m2(bits):
    return bits.to(tl.float8e5, bitcast=True).to(tl.float32)


@triton.jit
def store_any(pointer, value, mask):
    """Store any one of the 64-bit values whose mask is set, at a single address.

    Unlike `tl.store`, this never makes Triton move the tile through shared memory.
    """
    operands = [pointer.to(tl.int64), value, mask.to(tl.int32)]
    tl.inline_asm_elementwise(_STORE_IF, "=r,l,l,r", operands, tl.int32, False, 1)


@triton.jit
def wait_for_predecessor():
    """Begin a kernel whose launch may overlap the end of the one before it on its stream."""
    tl.extra.cuda.gdc_wait()


@triton.jit
def admit_successor():
    """Let the next kernel's programs take their places, where they wait for this one to end."""
    tl.extra.cuda.gdc_launch_dependents()

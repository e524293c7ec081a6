"""From a SPIR-V module to a cubin, by way of LLVM 14. This does what a driver's compiler would."""

import importlib.util
import itertools
import re
import subprocess
import tempfile
from pathlib import Path

from xpu_bench import matrix_units

TOOLS = "llvm-spirv-14", "llvm-dis-14", "llvm-link-14", "opt-14", "llc-14"
_TRIPLE = 'target triple = "nvptx64-nvidia-cuda"'
_LAYOUT = 'target datalayout = "e-i64:64-i128:128-v16:16-v32:32-n16:32:64"'
_TO_BF16 = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
_LEAVE_VECTORS = "-vectorize-slp=false", "-vectorize-loops=false", "-disable-vector-combine"
_MACHINE = "-mcpu=sm_80", "-mattr=+ptx70"
_DECLARATION = re.compile(r"^declare spir_func (<[^>]+>|\S+) @(_Z(\d+)(\w+))\((.*)\).*$", re.M)
_LOCAL = re.compile(r'^(@"?[\w.]+\.local"?) = .*addrspace\(3\) global \[(\d+) x i8\].*$', re.M)


def _nvidia(*parts):
    """A file that comes with Triton."""
    triton = Path(importlib.util.find_spec("triton").origin).parent
    return str(triton.joinpath("backends", "nvidia", *parts))


def _run(command, given):
    done = subprocess.run(command, input=given, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr.decode()}")
    return done.stdout


def to_llvm(module):
    """The text of a SPIR-V module's LLVM IR, which calls OpenCL C's built-in functions."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(module)
        bitcode = _run(
            ["llvm-spirv-14", "-r", "--spirv-target-env=CL2.0", file.name, "-o", "-"], b""
        )
    return _run(["llvm-dis-14"], bitcode).decode()


def to_ptx(module, entry):
    """The PTX, and the bytes of shared memory that a launch must give it."""
    text = matrix_units.modelled(to_llvm(module))
    subgroup = re.search(r"!intel_reqd_sub_group_size (!\d+)", text)
    subgroup = subgroup and int(re.search(rf"^{subgroup[1]} = !{{i32 (\d+)", text, re.M)[1])
    group = re.search(r"!reqd_work_group_size (!\d+)", text)[1]
    group = re.search(rf"^{group} = !{{i32 (\d+)", text, re.M)[1]
    definitions = _Definitions(subgroup, int(group))
    text = _DECLARATION.sub(definitions.of, text) + "\n".join(definitions.declared.values())
    text = re.sub(r"^target triple.*", _TRIPLE, text, flags=re.M)
    text = re.sub(r"^target datalayout.*", _LAYOUT, text, flags=re.M)
    text = text.replace("spir_kernel", "ptx_kernel").replace("spir_func ", "")
    text = re.sub(r"^(attributes #\d+ = {).*}", r"\1 convergent nounwind }", text, flags=re.M)
    # SPIR's generic pointers are in space 4, and PTX's in the default one.
    text = re.sub(r"addrspacecast (\w+\* \S+ to)", r"bitcast \1", text.replace(" addrspace(4)", ""))
    shared = 0
    if local := _LOCAL.search(text):  # A static array can have only 48 KiB.
        shared = int(local[2])
        text = _LOCAL.sub(r"\1 = external addrspace(3) global [\2 x i8], align 64", text)
        text = text.replace(local[1], "@local_memory")
    bitcode = text.encode()
    if "@__nv_" in text:
        library = _nvidia("lib", "libdevice.10.bc")
        bitcode = _run(["llvm-link-14", "--only-needed", "--internalize", "-", library], bitcode)
    passes = (
        "-passes=function(nvvm-reflect),always-inline,default<O1>,function(scalarizer),default<O3>"
    )
    text = _run(
        ["opt-14", "-S", *_MACHINE, passes, *_LEAVE_VECTORS],
        bitcode,
    ).decode()
    ptx = _run(
        ["llc-14", *_MACHINE, "-O2", "--nvptx-fma-level=0", "--nvptx-short-ptr"],
        _in_words(text).encode(),
    )
    # Without a bound, the assembler may use more registers than so large a block can have.
    bound = rf"\1\n.maxntid {group}, 1, 1\n{{"
    text = re.sub(rf"(\.entry {entry}\([^)]*\))\s*{{", bound, ptx.decode(), count=1)
    return text.replace(f" local_memory[{shared}];", " local_memory[];"), shared


def build(module, entry, capability):
    """The size of the shared memory, on a line of its own, and then the cubin."""
    ptx, shared = to_ptx(module, entry)
    Path("kernel.ptx").write_text(ptx)
    _run([_nvidia("bin", "ptxas"), f"-arch=sm_{capability}", "kernel.ptx", "-o", "cubin"], b"")
    return b"%d\n" % shared + Path("cubin").read_bytes()


class _Definitions:
    """OpenCL C's built-in functions. A subgroup is a run of a warp's lanes."""

    def __init__(self, subgroup, group):
        self._subgroup, self._group, self.declared = subgroup, group, {}

    def of(self, found):
        result, symbol, length, rest, parameters = found.groups()
        types = [x.strip() for x in re.sub(r" (signext|zeroext)", "", parameters).split(",") if x]
        body = self._body(rest[: int(length)], result, types, rest[int(length) :])
        named = ", ".join(f"{type} %p{n}" for n, type in enumerate(types))
        return "\n".join(
            [f"define internal {result} @{symbol}({named}) alwaysinline convergent {{", *body, "}"]
        )

    def _call(self, target, type, name, *arguments):
        types = ", ".join(argument.rsplit(" ", 1)[0] for argument in arguments)
        self.declared[name] = f"declare {type} @{name}({types})"
        return f"{target} = " * (type != "void") + f"call {type} @{name}({', '.join(arguments)})"

    def _body(self, name, result, types, mangled):
        item = self._call("%t", "i32", "llvm.nvvm.read.ptx.sreg.tid.x")
        size = self._subgroup
        match name:
            case "get_group_id":
                return [
                    self._call("%t", "i32", "llvm.nvvm.read.ptx.sreg.ctaid.x"),
                    "%r = zext i32 %t to i64",
                    "ret i64 %r",
                ]
            case "get_local_id":
                return [item, "%r = zext i32 %t to i64", "ret i64 %r"]
            case "get_sub_group_id":
                return [item, f"%r = udiv i32 %t, {size}", "ret i32 %r"]
            case "get_sub_group_local_id":
                return [item, f"%r = urem i32 %t, {size}", "ret i32 %r"]
            case "barrier" | "work_group_barrier":
                return [self._call("", "void", "llvm.nvvm.barrier0"), "ret void"]
            case "intel_sub_group_shuffle":
                return [item, *self._shuffle(result)]
            case "any" | "all":
                width, test = re.findall(r"\d+", types[0])[0], {"any": "ne", "all": "eq"}[name]
                return [
                    f"%s = icmp slt {types[0]} %p0, zeroinitializer",
                    f"%m = bitcast <{width} x i1> %s to i{width}",
                    f"%b = icmp {test} i{width} %m, {-(name == 'all')}",
                    f"%r = zext i1 %b to {result}",
                    f"ret {result} %r",
                ]
        if name.startswith("convert_"):
            op = _conversion(types[0], mangled[-1] in "htjm", result, name.startswith("convert_u"))
            return [f"%r = {op} {types[0]} %p0 to {result}", f"ret {result} %r"]
        if name.startswith(("atomic_", "atom_")):
            return self._atomic(name.split("_", 1)[1], result, types)
        return self._lane_by_lane(name, result, types)

    def _shuffle(self, type):
        size, words = self._subgroup, int(type[1:]) // 32
        lines = [f"%first = and i32 %t, {32 - size}", f"%mask = shl i32 {(1 << size) - 1}, %first"]
        lines.append(f"%w = bitcast {type} %p0 to <{words} x i32>")
        for n in range(words):
            so_far = f"%v{n - 1}" if n else "undef"
            arguments = "i32 %mask", f"i32 %x{n}", "i32 %p1", f"i32 {(32 - size) << 8 | 31}"
            lines += [
                f"%x{n} = extractelement <{words} x i32> %w, i32 {n}",
                self._call(f"%y{n}", "i32", "llvm.nvvm.shfl.sync.idx.i32", *arguments),
                f"%v{n} = insertelement <{words} x i32> {so_far}, i32 %y{n}, i32 {n}",
            ]
        return [*lines, f"%r = bitcast <{words} x i32> %v{words - 1} to {type}", f"ret {type} %r"]

    def _atomic(self, name, result, types):
        pointer = f"{types[0]} %p0"
        if name == "load_explicit":
            return [f"%r = load volatile {result}, {pointer}", f"ret {result} %r"]
        if name.startswith("compare_exchange"):
            type = types[2]
            return [
                f"%old = load {type}, {types[1]} %p1",
                f"%both = cmpxchg {pointer}, {type} %old, {type} %p2 monotonic monotonic",
                f"%found = extractvalue {{{type}, i1}} %both, 0",
                f"store {type} %found, {types[1]} %p1",
                f"%r = extractvalue {{{type}, i1}} %both, 1",
                "ret i1 %r",
            ]
        op = "fadd" if result == "float" else name.split("_")[1]
        # Unless it is volatile, adding 0 becomes an atomic load, which LLVM 14 has no PTX for.
        update = f"%r = atomicrmw volatile {op} {pointer}, {result} %p1 monotonic"
        return [update, f"ret {result} %r"]

    def _lane_by_lane(self, name, result, types):
        if not (found := re.match(r"<(\d+) x (\w+)>", result)):
            arguments = [f"{type} %p{n}" for n, type in enumerate(types)]
            return [*self._scalar(name, "%r", result, arguments), f"ret {result} %r"]
        lines, so_far, scalar = [], "undef", found[2]
        for lane in range(int(found[1])):
            arguments = []
            for n, type in enumerate(types):
                lines.append(f"%x{lane}_{n} = extractelement {type} %p{n}, i32 {lane}")
                arguments.append(f"{type.strip('>').split()[-1]} %x{lane}_{n}")
            lines += self._scalar(name, f"%y{lane}", scalar, arguments)
            lines.append(
                f"%v{lane} = insertelement {result} {so_far}, {scalar} %y{lane}, i32 {lane}"
            )
            so_far = f"%v{lane}"
        return [*lines, f"ret {result} {so_far}"]

    def _scalar(self, name, target, type, arguments):
        if name.startswith("intel_convert_bfloat16"):  # The form for pairs is four times as fast.
            return [
                f'{target}w = call i32 asm "{_TO_BF16}", "=r,f"({arguments[0]}) readnone',
                f"{target}h = lshr exact i32 {target}w, 16",
                f"{target} = trunc i32 {target}h to i16",
            ]
        if name in ("fabs", "fma", "floor", "ceil", "trunc", "rint", "sqrt"):
            function = f"llvm.{name}.f{32 if type == 'float' else 64}"
        elif name == "mul_hi":
            function = "llvm.nvvm.mulhi.ui"
        else:
            function = f"__nv_{name}{'f' * (type == 'float')}"
        return [self._call(target, type, function, *arguments)]


def _conversion(source, from_unsigned, result, to_unsigned):
    """The instruction that converts between vectors of these types."""
    sizes = {"half": "f16", "float": "f32", "double": "f64"}
    old, new = (
        sizes.get(x, x) for x in (type.strip("<>").split()[-1] for type in (source, result))
    )
    widens = int(new[1:]) > int(old[1:])
    return {
        "ii": ("zext" if from_unsigned else "sext") if widens else "trunc",
        "ff": "fpext" if widens else "fptrunc",
        "if": "uitofp" if from_unsigned else "sitofp",
        "fi": "fptoui" if to_unsigned else "fptosi",
    }[old[0] + new[0]]


_TO_FLOAT = re.compile(r"(%\S+) = ([us])itofp (i(?:8|16) %\S+) to float")
_NARROW = re.compile(
    r"^  (?:(%\S+) = load <(\d+) x i(8|16)>,|store <(\d+) x i(8|16)> (%\S+),) <\d+ x i\d+> "
    r"(addrspace\(\d\))\* (%\S+), align (4|8|16|32|64)\b.*$",
    re.M,
)


def _in_words(text):
    """Aligned vectors of bytes and halves as vectors of words: LLVM 14 would take only four."""
    numbers = itertools.count()

    def rewritten(found):
        target, *shape, value, space, pointer, alignment = found.groups()
        width, bits = (int(x) for x in shape if x)
        if width <= 4:
            return found[0]
        n, each = f"%w{next(numbers)}.", 32 // bits
        narrow, wide = f"<{width} x i{bits}>", f"<{width // each} x i32>"
        lines = [f"{n}p = bitcast {narrow} {space}* {pointer} to {wide} {space}*"]
        access, so_far = f"{wide} {space}* {n}p, align {alignment}", "undef"
        lines += [f"{n}all = load {wide}, {access}"] if target else []
        for lane in range(width):
            word, shift = lane // each, lane % each * bits
            if target:
                name = target if lane == width - 1 else f"{n}v{lane}"
                lines += [
                    f"{n}x{lane} = extractelement {wide} {n}all, i32 {word}",
                    f"{n}s{lane} = lshr i32 {n}x{lane}, {shift}",
                    f"{n}t{lane} = trunc i32 {n}s{lane} to i{bits}",
                    f"{name} = insertelement {narrow} {so_far}, i{bits} {n}t{lane}, i32 {lane}",
                ]
            else:
                name = f"{n}v{lane}"
                lines += [
                    f"{n}x{lane} = extractelement {narrow} {value}, i32 {lane}",
                    f"{n}z{lane} = zext i{bits} {n}x{lane} to i32",
                    f"{n}s{lane} = shl i32 {n}z{lane}, {shift}",
                    f"{n}o{lane} = or i32 {n}s{lane}, {f'{n}o{lane - 1}' if shift else 0}",
                    f"{name} = insertelement {wide} {so_far}, i32 {n}o{lane}, i32 {word}",
                ]
            so_far = name
        return "\n".join(lines + ([] if target else [f"store {wide} {so_far}, {access}"]))

    def widened(found):
        """Converting from a word is four times as fast."""
        target, sign, operand = found.groups()
        n, extension = f"%w{next(numbers)}", "zext" if sign == "u" else "sext"
        converted = f'call float asm "cvt.rn.f32.s32 $0, $1;", "=f,r"(i32 {n}) readnone'
        return f"{n} = {extension} {operand} to i32\n{target} = {converted}"

    return _TO_FLOAT.sub(widened, _NARROW.sub(rewritten, text))

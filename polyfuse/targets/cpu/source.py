"""A kernel's C++ source: a function for each distinct nest, and the entry that calls them."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from polyfuse.sdk import (
    Argument,
    BlockAttention,
    Buffer,
    Kernel,
    Load,
    Loop,
    Size,
    Source,
    SourceWriter,
)
from polyfuse.targets.cpu import tuning
from polyfuse.targets.cpu.arrays import ScratchArray
from polyfuse.targets.cpu.attention import AttentionWriter, fits_routine, unit_of
from polyfuse.targets.cpu.context import NestContext
from polyfuse.targets.cpu.expressions import memory_type, parameter_name, scalar_index
from polyfuse.targets.cpu.matmuls import MatmulWriter, RoutineMatmul, as_routine_matmul
from polyfuse.targets.cpu.nests import NestWriter, row_cycles
from polyfuse.targets.cpu.packed_matmuls import PackedMatmul, as_packed_matmul
from polyfuse.targets.cpu.packers import write_packed_matmul
from polyfuse.targets.cpu.plan import Plan, plan_nest
from polyfuse.targets.cpu.reductions import StateTypes
from polyfuse.targets.cpu.rewrites import (
    with_narrow_positions,
    with_phases_unrolled,
    with_short_axis_jammed,
    with_short_axis_merged,
)
from polyfuse.targets.cpu.toolchain import ATTENTION_ON, F32_ROUTINES, Isa
from polyfuse.targets.cpu.units import FMA

RoutineForm = BlockAttention | RoutineMatmul | PackedMatmul
Parameter = Buffer | Size | Argument
_INDENT = "  "


@dataclass(frozen=True)
class _Call:
    """A call of a nest's function."""

    function: str
    arguments: Sequence[str]
    arrays: Sequence[ScratchArray]

    def text(self, team: str) -> str:
        taken = [f"arrays.take<{array.element}>({array.count})" for array in self.arrays]
        return f"{self.function}({', '.join([team, *self.arguments, *taken])});"


def routine_form(kernel: Kernel, isa: Isa) -> RoutineForm | None:
    """The kernel as one of the routines takes it, if one does."""
    if len(kernel.nests) != 1 or not kernel.nodes:
        return None
    nest = with_narrow_positions(kernel.nests[0], kernel.narrow)
    packed = as_packed_matmul(nest, isa.units)
    if packed is not None and packed.unit is not FMA:
        return packed
    if (attention := BlockAttention.of(nest)) is not None:
        return attention if fits_routine(attention) else None
    return as_routine_matmul(nest, isa.register_bytes) or packed


def kernel_source(kernel: Kernel, isa: Isa, settings: Mapping[str, Any]) -> Source:
    register_bytes = isa.register_bytes
    if (form := routine_form(kernel, isa)) is not None:
        return _routine_source(kernel, form, isa, settings)
    state_types = StateTypes()
    functions = SourceWriter(indent=_INDENT)
    plans = [_best_plan(nest, register_bytes, kernel.narrow) for nest in kernel.nests]
    written: dict[str, str] = {}
    calls = []
    for plan in plans:
        alone = Kernel(kernel.name, (plan.nest,))
        text, arrays = _function(alone, plan, state_types, register_bytes)
        shape = _without_names(text)
        if shape not in written:
            written[shape] = f"nest{len(written)}"
            functions.line(
                f"{'PF_OUTLINED' if len(plans) > 1 else 'static'} void {written[shape]}{text}"
            )
        calls.append(_Call(written[shape], [*map(parameter_name, _parameters(alone))], arrays))

    out = SourceWriter(indent=_INDENT)
    state_types.write(out)
    out.line(functions.text().rstrip() + "\n")
    _write_scratch(out, kernel, calls)
    _write_run(out, kernel, plans, calls)
    _write_threads(out, kernel, [_cycles(plan) for plan in plans])
    return _as_source(kernel, out.text())


def _routine_source(
    kernel: Kernel, form: RoutineForm, isa: Isa, settings: Mapping[str, Any]
) -> Source:
    out, unpacking = SourceWriter(indent=_INDENT), SourceWriter()
    register_bytes, routine = isa.register_bytes, F32_ROUTINES
    _unpack(unpacking, kernel, _parameters(kernel))
    if isinstance(form, PackedMatmul):
        write_packed_matmul(out, form, unpacking.text().rstrip(), register_bytes, kernel.narrow)
        routine = form.unit.name
    elif isinstance(form, RoutineMatmul):
        MatmulWriter(out, form, unpacking.text().rstrip()).write(register_bytes, kernel.narrow)
    else:
        machine, unit = (register_bytes, kernel.narrow), unit_of(form, isa.units)
        loads = (x for x in kernel.accesses if isinstance(x, Load))
        states = next(
            ((x, settings["rows"]) for x in loads if x.buffer.name == settings.get("states")), None
        )
        AttentionWriter(out, form, unpacking.text().rstrip(), machine, states).write(unit)
        routine = routine if unit is FMA else ATTENTION_ON + unit.name
    out.line("static i64 scratch(const Word*) { return 0; }  // The routine asks for its own.\n")
    work = f"f64({scalar_index(form.nest.extent * form.stage.extent)})"
    _write_threads(out, kernel, [f"{work} / {tuning.MULTIPLICATIONS_PER_CYCLE}"])
    return _as_source(kernel, out.text(), routine)


def _best_plan(nest: Loop, register_bytes: int, narrow: bool) -> Plan:
    nest = with_narrow_positions(nest, narrow)
    merged = with_short_axis_merged(nest, register_bytes // 4)
    forms = filter(None, [nest, merged, with_short_axis_jammed(nest), with_phases_unrolled(nest)])
    return min((plan_nest(form, register_bytes, narrow) for form in forms), key=lambda p: p.cycles)


def _parameters(kernel: Kernel) -> list[Parameter]:
    return [*kernel.buffers, *kernel.sizes, *kernel.arguments]


def _type(parameter: Parameter, kernel: Kernel) -> str:
    if isinstance(parameter, Buffer):
        return (
            f"{'' if parameter.root in kernel.writes else 'const '}{memory_type(parameter.dtype)}*"
        )
    return "i64" if isinstance(parameter, Size) else parameter.dtype.text


def _function(
    alone: Kernel, plan: Plan, state_types: StateTypes, register_bytes: int
) -> tuple[str, list[ScratchArray]]:
    """The parameter list and the body of a nest's function, and the arrays that end that list."""
    body = SourceWriter(indent=_INDENT)
    context = NestContext(body, plan, state_types, register_bytes)
    with body.block(") {", "}"):
        NestWriter(context).write()
    arrays = context.placement.arrays.in_scratch
    parameters = ["const Team team"]
    for parameter in _parameters(alone):
        restrict = " __restrict" if isinstance(parameter, Buffer) else ""
        parameters.append(f"{_type(parameter, alone)}{restrict} {parameter_name(parameter)}")
    parameters += [f"{array.element}* __restrict {array.name}" for array in arrays]
    return "(\n" + ",\n".join(f"    {p}" for p in parameters) + body.text(), arrays


def _without_names(text: str) -> str:
    numbers: dict[str, str] = {}
    return re.sub(r"\b[abn]_\w+", lambda m: numbers.setdefault(m[0], f"${len(numbers)}"), text)


def _cycles(plan: Plan) -> str:
    if not any(loop.extent.symbols for loop in (plan.nest, *plan.nest.stages)):
        return f"{plan.cycles:.0f}"
    return f"({row_cycles(plan)}) * f64({scalar_index(plan.nest.extent)})"


def _unpack(out: SourceWriter, kernel: Kernel, wanted: Sequence[Parameter]) -> None:
    for number, parameter in enumerate(_parameters(kernel)):
        if parameter not in wanted:
            continue
        name, kind = parameter_name(parameter), _type(parameter, kernel)
        if isinstance(parameter, Buffer):
            out.line(f"const auto {name} = static_cast<{kind}>(arguments[{number}].address);")
        else:
            field = "real" if _is_float(parameter) else "integer"
            out.line(f"const {kind} {name} = arguments[{number}].{field};")


def _is_float(parameter: Parameter) -> bool:
    return isinstance(parameter, Argument) and parameter.dtype.is_float


def _write_scratch(out: SourceWriter, kernel: Kernel, calls: Sequence[_Call]) -> None:
    """A thread runs its nests one after another, so they reuse the same scratch."""
    if not any(call.arrays for call in calls):
        out.line("constexpr auto scratch = nullptr;\n")
        return
    with out.block("static i64 scratch(const Word* arguments) {", "}\n"):
        _unpack(out, kernel, kernel.sizes)
        out.line("i64 bytes = 0;")
        for call in calls:
            if sizes := [f"room_for<{array.element}>({array.count})" for array in call.arrays]:
                out.line(f"bytes = larger(bytes, {' + '.join(sizes)});")
        out.line("return bytes;")


def _write_run(out: SourceWriter, kernel: Kernel, plans: list[Plan], calls: list[_Call]) -> None:
    opening = "static void run(const Word* arguments, int rank, int size, TeamServices* services) {"
    with out.block(opening, "}\n"):
        _unpack(out, kernel, _parameters(kernel))
        out.line("const Team team{rank, size, services};")
        if any(call.arrays for call in calls):
            out.line("Arrays arrays;")
        smalls = 0
        for plan, call in zip(plans, calls, strict=True):
            if call.arrays:
                out.line("arrays = {team.scratch(scratch(arguments))};")
            if len(plans) == 1:
                out.line(call.text("team"))
                continue
            small = f"{_cycles(plan)} < {tuning.CYCLES_PER_THREAD}"
            out.line(f"if (const Team part = team.for_nest({smalls}, {small}); part.size)")
            out.line(_INDENT + call.text("part"))
            smalls += plan.cycles < tuning.CYCLES_PER_THREAD


def _write_threads(out: SourceWriter, kernel: Kernel, costs: Sequence[str]) -> None:
    with out.block("static i64 threads(const Word* arguments) {", "}"):
        _unpack(out, kernel, kernel.sizes)
        out.line("f64 cycles = 0;")
        for cost in costs:
            out.line(f"cycles += {cost};")
        out.line(f"return i64(cycles / {tuning.CYCLES_PER_THREAD});")


def _as_source(kernel: Kernel, code: str, routine: str | None = None) -> Source:
    # Kernels of different programs share a library, and may share a name.
    symbol = f"polyfuse_{kernel.name}_{hashlib.sha256(code.encode()).hexdigest()[:12]}"
    out = SourceWriter()
    out.origins(kernel)
    out.line('#include "polyfuse.h"\n')
    out.line(f"namespace pf::in_{symbol} {{\n\n{code}")
    out.line(f'extern "C" PF_VISIBLE const Entry {symbol}{{run, threads, scratch}};\n\n}}')
    kinds = "".join("f" if _is_float(parameter) else "i" for parameter in _parameters(kernel))
    facts = {"symbol": symbol, "kinds": kinds, "routine": routine}
    return Source(kernel.name, out.text(), facts=facts)

"""Running IR text and Python programs through the compiler, or through one pass, for tests."""

import re
import textwrap
from dataclasses import replace

import torch
from program_interpreter import interpret, made_up_memory, unwritten
from torch.utils import _pytree as pytree

from polyfuse.core.capture.backend import Backend
from polyfuse.core.driver.compiler import compile_program
from polyfuse.core.ir.faults import site_slots
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.printer import to_text
from polyfuse.core.ir.verifier import verify, verify_kernel
from polyfuse.core.options import Options
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.flatten import flatten
from polyfuse.core.passes.record_faults import record_faults
from polyfuse.core.plugins import registry
from polyfuse.core.reference.accesses import WildAccess
from polyfuse.core.reference.target import ReferenceTarget
from polyfuse.core.target.interface import Capabilities, Route

TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
TOLERANCE |= {torch.complex128: 1e-9, torch.complex64: 2e-5}


def device_of(inputs):
    devices = [x.device for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor)]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def run_ir(program, target, *inputs, **options):
    """The outputs of a program, or of IR text, on a target."""
    program = parse(program) if isinstance(program, str) else program
    selected = registry.select(target, device_of(inputs))
    options = Options.resolve({"strict": True, **options})
    return compile_program(program, selected, options)(list(inputs))


def compiled(function, target="reference", dynamic=False, **options):
    """The compiled function, and a list that each of its programs is added to."""
    programs = []
    options = Options.resolve({"target": target, "strict": True, **options})
    backend = Backend(options, observer=lambda program, kind: programs.append(program))
    return torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True), programs


def duplicate(value):
    """A separate tensor with the same values, strides and offset."""
    if not isinstance(value, torch.Tensor):
        return value
    memory = torch.empty(0, dtype=value.dtype, device=value.device)
    memory.set_(
        value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride()
    )
    return memory.requires_grad_(value.requires_grad)


def assert_same(got, want, exact=False, strides=True, what="result"):
    if not isinstance(want, torch.Tensor):
        assert got == want, what
        return
    if want.is_floating_point() and want.itemsize == 1:  # torch can compare only their bits.
        assert got.dtype == want.dtype, what
        return assert_same(got.float(), want.float(), True, strides, what)
    tolerance = 0 if exact else TOLERANCE.get(want.dtype, 0)
    torch.testing.assert_close(
        got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda m: f"{what}: {m}"
    )
    if exact and want.is_floating_point():
        assert ((got.signbit() == want.signbit()) | want.isnan()).all(), f"{what}: sign of a zero"
    if strides and want.numel():
        steps = [
            [s for n, s in zip(t.shape, t.stride(), strict=True) if n > 1] for t in (got, want)
        ]
        assert steps[0] == steps[1], f"{what}: strides"


def check(function, *inputs, target="reference", dynamic=False, grad=False, exact=False, **options):
    """Compile strictly, compare with eager, and give the compiled programs."""
    torch.compiler.reset()
    fast, programs = compiled(function, target, dynamic, **options)
    outcomes = []
    for run in (fast, function):
        arguments = pytree.tree_map(duplicate, inputs)
        outputs = pytree.tree_leaves(run(*arguments))
        tensors = [x for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        gradients = ()
        if grad:
            generator = torch.Generator().manual_seed(1)
            roots = [x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]
            seeds = [torch.randn(x.shape, generator=generator).to(x) for x in roots]
            leaves = [x for x in tensors if x.requires_grad]
            gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
        outcomes.append({"output": outputs, "input": tensors, "gradient": gradients})
    for role, wanted in outcomes[1].items():
        for number, (got, want) in enumerate(zip(outcomes[0][role], wanted, strict=True)):
            assert_same(got, want, exact, role != "gradient", f"{role} {number}")
    assert programs, "no graph was compiled"
    return programs


def kernels_of(*programs):
    return [step for p in programs for step in p.program.steps if isinstance(step, Kernel)]


def ir(text):
    """IR text as it is printed, without its version line."""
    return re.sub(r"\Aversion .*\n", "", to_text(parse(textwrap.dedent(text))))


class Text(str):
    """`result` is what the pass returned, for the parts of it that have no text."""

    result = None


class Described(ReferenceTarget):
    """A target with these capabilities, which gives one answer for every node."""

    def __init__(self, capabilities, route=Route.LIBRARY, generates=True):
        super().__init__(registry.HOST)
        self.capabilities = lambda: capabilities
        self.route, self.generates = lambda kernel: route, lambda kernel: generates


def after(the_pass, text, *, given=None, context=None, weights=(), specialise=True, **capabilities):
    """What a pass makes of IR text, to be compared with `ir(expected)`.

    The result must verify, and must do on the reference interpreter what the original does, except
    that a wild access must become a failed check. `given` has values for inputs, by name. Without a
    `context`, one is made of `weights` and `capabilities`. `specialise` is for `flatten`.
    """
    before, capabilities = parse(textwrap.dedent(text)), Capabilities(**capabilities)
    verify(before)
    want = made_up_memory(before, given or {})
    got = {buffer: values.clone() for buffer, values in want.items()}
    if the_pass is flatten:
        result = flatten(*before.steps, capabilities, specialise)
        shown, outputs, faults = _run_flat(before, result, got)
    elif the_pass is record_faults:
        result = record_faults(before)
        shown, outputs, faults = _run_recording(*result, got)
    else:
        context = context or Context(Described(capabilities), frozen=frozenset(weights))
        shown = result = the_pass(before, context)
        verify(result)
        outputs, faults = interpret(result, got)
    inputs = list(want)
    try:
        wanted_outputs, wanted_faults = interpret(before, want)
    except WildAccess:
        assert faults, "a wild access is gone without a trace"
    else:
        assert faults == wanted_faults
        ours, theirs = (
            (outputs, [got[x] for x in inputs]),
            (wanted_outputs, [want[x] for x in inputs]),
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    printed = Text(ir(to_text(shown)))
    printed.result = result
    return printed


def _run_flat(program, flat, memory):
    verify_kernel(flat.kernel)
    assert all(assumption.hint >= 0 for assumption in flat.assumptions)
    for buffer in flat.kernel.buffers:
        root = flat.roots[buffer]
        if root not in memory:
            memory[root] = unwritten(root)
        memory[buffer] = memory[root].view(buffer.dtype.torch)
    return flat.kernel, *interpret(program.with_steps([flat.kernel]), memory)


def _run_recording(program, record, sites, memory):
    if record is not None:
        program = replace(program, inputs=(*program.inputs, record))
        memory[record] = torch.zeros(record.span.hint, dtype=torch.int64)
    verify(program)
    outputs, faults = interpret(program, memory)
    assert not faults, "a check is left"
    for number, site in enumerate(sites):
        value, limit = (int(memory[record][slot]) for slot in site_slots(number))
        if memory[record][0] and limit:
            faults[site.subject] = value
    return program, outputs, faults

"""From a lowered program to a function: passes, schedules, builds, and the memory plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from polyfuse.core.autotune.library_choice import LibraryChoice
from polyfuse.core.build import progress
from polyfuse.core.bundles import bundle
from polyfuse.core.driver import checked
from polyfuse.core.driver.kernels import (
    Build,
    KernelStep,
    build_program,
    schedule_launcher,
    typed_launcher,
)
from polyfuse.core.errors import InvalidIR
from polyfuse.core.ir.index import Index
from polyfuse.core.ir.program import Call, Program
from polyfuse.core.options import Options
from polyfuse.core.passes.context import Context
from polyfuse.core.passes.pipeline import optimise
from polyfuse.core.passes.record_faults import record_faults
from polyfuse.core.passes.remove_dead import remove_dead
from polyfuse.core.plugins.registry import Selected
from polyfuse.core.runtime.executable import Executable, KernelCall, Use
from polyfuse.core.runtime.linking import Linker, refuse_fallbacks
from polyfuse.core.runtime.recording import replayed
from polyfuse.core.target.interface import Launcher, Runner

# Given a kernel step, a function that launches it, and that function's arguments (as tensors).
Interceptor = Callable[[KernelStep, Launcher, Sequence[Any]], None]


def compile_program(
    program: Program, selected: Selected, options: Options, use: Use | None = None
) -> CompiledProgram:
    use = use or Use()
    context = pass_context(selected, options, use)
    if options.strict:
        refuse_fallbacks(remove_dead(program, context), options)
    try:
        with progress.doing(f"optimising {len(program.steps)} steps"):
            optimised = optimise(program, context)
    except InvalidIR as error:
        facts = bundle.environment_facts(selected, options, context.frozen)
        kept = bundle.Bundle(program, (), str(error), facts)
        raise InvalidIR(f"{error}\n{kept.keep(options)}") from None
    with progress.doing("tuning kernels" if options.tunes else "writing kernels"):
        return CompiledProgram(program, optimised, selected, options, use)


def pass_context(selected: Selected, options: Options, use: Use) -> Context:
    def link(program: Program, given: Options) -> Runner:
        return CompiledProgram(program, program, selected, given, Use()).run

    is_faster = LibraryChoice(selected, options, link) if options.tunes else None
    frozen = use.frozen(options, selected.target)
    return Context(selected.target, options, frozen, is_faster, use.activations)


class CompiledProgram:
    """`run` takes one list of inputs, which it empties so that they can be freed early."""

    def __init__(
        self, lowered: Program, program: Program, selected: Selected, options: Options, use: Use
    ) -> None:
        self.lowered, self.program = lowered, program
        self.selected, self.options, self.use = selected, options, use
        self._target, self._capabilities = selected.target, selected.target.capabilities()
        self._unchecked, self._record, sites = record_faults(program)
        self.linker = Linker(self._target, options, sites, use)
        self.subprograms = {
            operand: compile_program(operand, selected, replace(options, mode="default"))
            for step in program.steps
            if isinstance(step, Call)
            for operand in step.operands
            if isinstance(operand, Program)
        }
        self._build = build_program(self._unchecked, selected, options, specialise=True)
        self.kernels, self.notes = self._build.kernels, self._build.notes
        self.has_variant = False  # another program, which runs in its place for the example's sizes
        self.executable, run = self._link(self._build, True)
        if options.replays and not any(step.built.failure for step in self.kernels):
            run = replayed(run, program, use, self._target, self.notes)
        self.run = self.linker.reporting_faults(run)
        if options.checked:
            self.run = checked.runner(self.intercepted, selected, options)

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return self.run(inputs)

    def intercepted(self, interceptor: Interceptor) -> Runner:
        """A function like `run` that hands each kernel step to `interceptor` to launch."""
        return self.linker.reporting_faults(self._link(self._build, True, interceptor)[1])

    @functools.cached_property
    def _general_build(self) -> Build:
        """The variant for misaligned inputs and huge sizes, built when first needed."""
        return build_program(self._unchecked, self.selected, self.options, specialise=False)

    def _link(
        self, build: Build, specialised: bool, interceptor: Interceptor | None = None
    ) -> tuple[Executable, Runner]:
        launchers: list[Launcher] = []
        steps: list[KernelCall | Call] = []
        remaining = iter(build.kernels)
        for step in self._unchecked.steps:
            if isinstance(step, Call):
                steps.append(step)
                continue
            kernel = next(remaining)
            calls = [self._hooked_call(kernel, interceptor)] if interceptor else kernel.launches()
            for launcher, call in calls:
                steps.append(replace(call, kernel=len(launchers)))
                launchers.append(launcher)
        executable = self.linker.executable(
            self.program,
            steps,
            self._capabilities.alignment if specialised else 1,
            _strongest([index for kernel in build.kernels for index in kernel.assumptions]),
            self._record,
        )
        general = functools.cache(lambda: self._link(self._general_build, False, interceptor)[1])
        return executable, self.linker.function(
            executable,
            launchers,
            build.replacements,
            lambda subprogram: self.subprograms[subprogram].run,
            lambda inputs: general()(inputs),
        )

    def _hooked_call(
        self, step: KernelStep, interceptor: Interceptor
    ) -> tuple[Launcher, KernelCall]:
        built, kernel = step.built, step.kernel
        launch = schedule_launcher(
            built.kernel, built.schedule, built.launchers, self._target, built.takes_addresses
        )
        launch = typed_launcher(built.flat.typed, built.kernel, launch)
        call = KernelCall(0, step.views(kernel), kernel.sizes, kernel.arguments, False)
        return (lambda *arguments: interceptor(step, launch, arguments)), call


def _strongest(assumptions: list[Index]) -> tuple[Index, ...]:
    """The assumptions that no other one implies."""
    kept: list[Index] = []
    for index in sorted(set(assumptions), key=lambda index: (index.hint, str(index))):
        if not any((index - other).interval[0] >= 0 for other in kept):
            kept.append(index)
    return tuple(kept)

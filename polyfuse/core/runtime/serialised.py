"""A compiled program as JSON data, which is made to run again with no lowering and no pass.

The executable is kept as IR text, with a call of "launch" for each launch. It means something
only to the code that made it, which `code_digest` names.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.faults import FaultSite
from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.program import Call, Program
from polyfuse.core.ir.scalar import Argument, Origin
from polyfuse.core.options import Options
from polyfuse.core.plugins.registry import Selected
from polyfuse.core.runtime.executable import KernelCall, Use
from polyfuse.core.runtime.linking import Linker, refuse_fallbacks, replacements
from polyfuse.core.runtime.recording import replayed
from polyfuse.core.target.interface import Launcher, Runner, Source, Target

Serialised = dict[str, Any]
Compiler = Callable[[Program, Selected, Options, Use], Runner]
LAUNCH = "launch"


def code_digest(target: Target) -> str:
    """A digest of the core's files and the target's, since versions miss changes between them."""
    core = Path(__file__).parents[1]
    homes = [_home(cls) for cls in type(target).__mro__ if issubclass(cls, Target)]
    return "-".join(
        map(_digest, dict.fromkeys([core, *(h for h in homes if core not in h.parents)]))
    )


def _home(cls: type) -> Path:
    """The package that defines a class, or its module if that is in none."""
    file = Path(inspect.getfile(cls))
    return file.parent if file.with_name("__init__.py").exists() else file


@functools.cache
def _digest(home: Path) -> str:
    digest = hashlib.sha256(home.read_bytes() if home.is_file() else b"")
    for folder, folders, files in os.walk(home):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(files):
            digest.update(name.encode() + Path(folder, name).read_bytes())
    return digest.hexdigest()[:24]


def sources_of(saved: Serialised) -> list[Source]:
    """What must be built for a program: its own sources, then those of each subprogram."""
    own = [Source(n, t, base64.b64decode(b), facts) for n, t, b, facts in saved["sources"]]
    return own + [source for inner in saved["subprograms"] for source in sources_of(inner)]


class RestoredProgram:
    """`run` is as in `CompiledProgram`. `launchers` are for `sources_of(saved)`, in that order."""

    def __init__(
        self,
        saved: Serialised,
        launchers: Iterator[Launcher],
        selected: Selected,
        options: Options,
        use: Use,
        compiler: Compiler,
    ) -> None:
        self._compiler = compiler
        self.selected, self._options, self.use = selected, options, use
        self._optimised, target = saved["optimised"], selected.target
        self._names = [name for name, *_ in saved["sources"]]
        self._launchers = [next(launchers) for _ in self._names]
        listing = parse(saved["executable"])
        refuse_fallbacks(listing, options)
        *inputs, record = listing.inputs
        assert record is None or isinstance(record, Buffer)
        calls = [step for step in listing.steps if isinstance(step, Call)]
        program = Program(tuple(inputs), listing.steps, listing.outputs[0])
        steps = [_as_launch(call) if call.op == LAUNCH else call for call in calls]
        sites = [FaultSite(what, at and Origin(*at), kind) for what, at, kind in saved["sites"]]
        self.linker = Linker(target, options, sites, use)
        self._executable = self.linker.executable(
            program, steps, saved["alignment"], listing.outputs[1], record
        )
        inner = [x for call in calls for x in call.operands if isinstance(x, Program)]
        plain = replace(options, mode="default")
        self._subprograms: dict[Program, Runner] = {
            stand_in: RestoredProgram(part, launchers, selected, plain, Use(), compiler).run
            for stand_in, part in zip(inner, saved["subprograms"], strict=True)
        }
        self._replacements = replacements(steps, target)
        run = self._function(self._launchers)
        if options.replays:
            run = replayed(run, program, use, target, [])
        self.run: Runner = self.linker.reporting_faults(run)

    def profiled(self) -> Runner:
        """A function like `run` that tells `torch.profiler` the name of each kernel."""
        named = list(map(named_for_profiler, self._names, self._launchers))
        return self.linker.reporting_faults(self._function(named))

    def _function(self, launchers: Sequence[Launcher]) -> Runner:
        return self.linker.function(
            self._executable,
            launchers,
            self._replacements,
            self._subprograms.__getitem__,
            lambda inputs: self._general(inputs),
        )

    @functools.cached_property
    def _general(self) -> Runner:
        """Compile the general variant, for the rare inputs that break the assumptions."""
        program, options = parse(self._optimised), replace(self._options, mode="default")
        return self._compiler(program, self.selected, options, self.use)


def _as_launch(call: Call) -> KernelCall:
    kernel, buffers, sizes, arguments, takes_addresses = call.args
    dtypes = {dtype.torch: dtype for dtype in DType} if arguments else {}
    numbers = tuple(Argument(name, dtypes[dtype]) for name, dtype in arguments)
    return KernelCall(kernel, buffers, tuple(size.atom for size in sizes), numbers, takes_addresses)


def named_for_profiler(name: str, launch: Launcher) -> Callable[..., object]:
    def named(*arguments: Any) -> object:
        with torch.profiler.record_function(f"polyfuse::{name}"):
            return launch(*arguments)

    return named

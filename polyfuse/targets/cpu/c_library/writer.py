"""The CPU's `LibraryWriter`: it compiles the host code, and links that with the kernels."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from polyfuse.sdk import DType, Source, Target, TargetError, Workshop, plain
from polyfuse.sdk.c_library import Builder, Call, HostProgram, Library, LibraryWriter, Port
from polyfuse.targets.cpu import toolchain
from polyfuse.targets.cpu.c_library import host_code
from polyfuse.targets.cpu.c_library.tables import model_source
from polyfuse.targets.cpu.c_library.targets import routine_source, targets_for

_SUPPORT = Path(__file__).parent / "support"
_HEADER = _SUPPORT / "interface.h"
# The header's own names start so. A library's start with its name.
_OWN_NAME = re.compile(r"\bNAME(?=_\w|\.weights)")
_LINK_FLAGS = (
    *("-shared", "-pthread", "-Wl,--as-needed", "-Wl,--gc-sections", "-Wl,--version-script=names"),
    # A cached object file has a batch of kernels, so two of them may have one in common.
    "-Wl,--allow-multiple-definition",
)


class CpuLibraryWriter(LibraryWriter):
    def targets(self, dtypes: Collection[DType]) -> Mapping[str, Target]:
        if sys.platform != "linux":
            raise TargetError("a C library can be built only on Linux")
        return targets_for(dtypes)

    def takes(self, call: Call) -> bool:
        return host_code.takes(call)

    def write(self, library: Library, build: Builder, workshop: Workshop) -> Mapping[str, bytes]:
        artifacts: dict[bytes, None] = {}
        for kind, target in library.targets.items():
            kernels = [x for variant in library.variants for x in _sources(variant.programs[kind])]
            routines = sorted({source.facts["routine"] for source in kernels} - {None})
            artifacts |= dict.fromkeys(build(target, [*kernels, *map(routine_source, routines)]))
        objects = [f"kernels{at}.o" for at in range(len(artifacts))]
        for file, artifact in zip(objects, artifacts, strict=True):
            (workshop.folder / file).write_bytes(artifact)

        name, header = library.name, _HEADER.read_text()
        functions = re.findall(r"\bNAME(_\w+)\(", header)
        (workshop.folder / "model.cpp").write_text(model_source(library))
        (workshop.folder / "names").write_text(
            f"{{ global: {' '.join(f'{name}{x};' for x in dict.fromkeys(functions))} local: *; }};"
        )
        compiler = toolchain.find_compiler()
        flags = [*toolchain.KERNEL_FLAGS, "-fno-rtti", f"-I{toolchain.INCLUDE}", f"-I{_SUPPORT}"]
        renaming = [f"-DNAME{function}={name}{function}" for function in functions]
        workshop.run([*compiler, *flags, *renaming, "-c", str(_SUPPORT / "interface.cpp")])
        # It is a long run of calls, which an optimiser would spend much time on and gain nothing.
        workshop.run([*compiler, *flags, "-O0", "-c", "model.cpp"])
        file = f"lib{name}.so"
        objects += ["interface.o", "model.o"]
        workshop.run([*compiler, *objects, *_LINK_FLAGS, f"-Wl,-soname,{file}", "-o", file])
        header = _summary(library) + _OWN_NAME.sub(name, header)
        return {file: (workshop.folder / file).read_bytes(), f"{name}.h": header.encode()}


def _sources(program: HostProgram) -> Iterator[Source]:
    yield from program.sources
    for inner in program.subprograms.values():
        yield from _sources(inner)


def _summary(library: Library) -> str:
    def line(role: str, at: int, port: Port) -> str:
        shape = ["..."] if port.shape is None else ["any" if n is None else n for n in port.shape]
        return f" *   {role} {at}: {plain(port.name)}, {port.dtype}[{', '.join(map(str, shape))}]\n"

    sides = ("input", library.inputs), ("output", library.outputs)
    lines = [line(role, at, port) for role, ports in sides for at, port in enumerate(ports)]
    return f"/* {library.name}, as built by Polyfuse.\n{''.join(lines)} */\n"

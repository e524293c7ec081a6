"""What a model was compiled to, as data and as text."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from polyfuse.core.diagnose.explain import page
from polyfuse.core.ir.scalar import Origin

GENERAL = "general"
_LISTED_TENSORS, _LISTED_KERNELS = 8, 5
_NO_GRAPH = (
    "Nothing was compiled. In this process, no function from polyfuse.compile, or from "
    "torch.compile with Polyfuse or Inductor as its backend, was called and computed anything."
)


@dataclass(frozen=True, kw_only=True)
class Step:
    """`graph` is a position in `Report.graphs`, and `inputs` are positions in that one's steps."""

    name: str
    graph: int
    origins: tuple[Origin, ...]
    inputs: tuple[int, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class KernelReport(Step):
    """If it was timed, `bytes` estimates its traffic, and `flops` counts its matmuls' work.

    Each of the `refusals` has the place of a kernel that this one was not fused with.
    """

    ir: str = field(repr=False)
    source: str = field(repr=False)
    seconds: float | None = None
    bytes: int | None = None
    flops: int | None = None
    refusals: tuple[Remark, ...] = field(default=(), repr=False)


@dataclass(frozen=True, kw_only=True)
class CallReport(Step):
    """`kind` is "library", "fallback", "host", "control" or "user"."""

    kind: str
    reason: str = ""


@dataclass(frozen=True)
class Remark:
    """A graph break or a recompile: its place in the user's code, and its reason."""

    reason: str
    place: str

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


@dataclass(frozen=True)
class Allocation:
    """A tensor in memory. `origin` made it, and is None for one that the forward graph saved."""

    name: str
    layout: str
    bytes: int
    origin: Origin | None

    def __str__(self) -> str:
        return f"{_amount(self.bytes):>12}  {self.name}: {self.layout}  {self.origin or 'saved'}"


@dataclass(frozen=True)
class Memory:
    """A graph's peak, during the step at position `step`. `alive` has the largest tensors first."""

    peak: int
    step: int
    alive: list[Allocation] = field(repr=False)


@dataclass(frozen=True)
class Graph:
    """`kind` is "inference", "forward", "backward", or "subprogram" for a branch or a loop.

    With `dynamic=True`, a "general" graph runs in the next one's place for other inner sizes. It is
    listed, but neither it nor its steps are counted.
    """

    kind: str
    target: str
    steps: list[Step] = field(repr=False)
    ir: str = field(repr=False)
    memory: Memory


@dataclass(frozen=True, repr=False)
class Report:
    """What `polyfuse.explain` returns.

    `code` has the text of the lines that origins name. `bandwidth` is that of a plain copy, in
    bytes a second, if kernels were timed.
    """

    graphs: list[Graph]
    graph_breaks: list[Remark]
    recompiles: list[Remark]
    refusals: list[Remark]
    notes: list[str]
    code: dict[str, str]
    bandwidth: float | None = None

    @property
    def kernels(self) -> list[KernelReport]:
        """One for each launch of a kernel in the graphs, in order."""
        return [s for graph in self._main for s in graph.steps if isinstance(s, KernelReport)]

    @property
    def library_calls(self) -> list[CallReport]:
        return self._calls("library")

    @property
    def fallbacks(self) -> list[CallReport]:
        """Operators that run in eager PyTorch, and kernels that failed to build."""
        return self._calls("fallback")

    def summary(self) -> str:
        counts: dict[str, Sized] = {
            "graph": self._main,
            "kernel": self.kernels,
            "library call": self.library_calls,
            "fallback": self.fallbacks,
            "graph break": self.graph_breaks,
        }
        text = ", ".join(f"{len(x)} {noun}{'s' * (len(x) != 1)}" for noun, x in counts.items())
        targets = ", ".join(dict.fromkeys(graph.target for graph in self.graphs))
        return f"{text} (target: {targets})" if targets else text

    def headlines(self) -> str:
        """The summary, the slowest kernels, and all that did not compile."""
        kernels = (x for graph in self.graphs for x in graph.steps if isinstance(x, KernelReport))
        timed = sorted((x for x in kernels if x.seconds), key=lambda x: -(x.seconds or 0))
        lines = _section("Slowest kernels", map(_line, timed[:_LISTED_KERNELS])) + self._losses()
        if not (self.graphs or self.graph_breaks):
            lines += ["", _NO_GRAPH]
        return "\n".join([self.summary(), *lines])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page that needs no other file and no network."""
        shown = replace(self, graphs=[replace(graph, ir="") for graph in self.graphs])
        peaks = [{"place": title, "reason": "\n".join(lines)} for title, lines in self._peaks()]
        data = {**asdict(shown), "summary": self.summary(), "peaks": peaks}
        Path(path).write_text(page.render(data), encoding="utf-8")

    def __str__(self) -> str:
        lines = [self.summary()]
        for number, graph in enumerate(self.graphs):
            lines += _section(f"Graph {number} ({graph.kind})", map(_line, graph.steps))
        for title, alive in self._peaks():
            lines += ["", f"{title}:", *alive]
        lines += self._losses()
        lines += _section("Not fused", _counted(remark.reason for remark in self.refusals))
        lines += _section("Notes", _counted(self.notes))
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Report: {self.summary()}>"

    @property
    def _main(self) -> list[Graph]:
        return [graph for graph in self.graphs if graph.kind != GENERAL]

    def _losses(self) -> list[str]:
        fallbacks = (f"{call.name}: {call.reason}\nin {_first(call)}" for call in self.fallbacks)
        lines = _section("Fallbacks", _counted(fallbacks))
        lines += _section("Graph breaks", _counted(self.graph_breaks))
        return lines + _section("Recompiles", _counted(self.recompiles))

    def _peaks(self) -> Iterator[tuple[str, list[str]]]:
        for number, graph in enumerate(self.graphs):
            memory, rest = graph.memory, graph.memory.alive[_LISTED_TENSORS:]
            if memory.alive:
                where = f"during {graph.steps[memory.step].name}"
                others = f"{_amount(sum(x.bytes for x in rest)):>12}  {len(rest)} more"
                lines = [*map(str, memory.alive[:_LISTED_TENSORS]), *[others] * bool(rest)]
                yield f"Memory of graph {number} peaks at {_amount(memory.peak)}, {where}", lines

    def _calls(self, kind: str) -> list[CallReport]:
        steps = (step for graph in self._main for step in graph.steps)
        return [step for step in steps if isinstance(step, CallReport) and step.kind == kind]


def _amount(count: int) -> str:
    return f"{count / 2**20:,.2f} MiB" if count >= 2**16 else f"{count:,} bytes"


def _section(title: str, items: Iterable[str]) -> list[str]:
    lines = ["  " + item.strip().replace("\n", "\n    ") for item in items]
    return ["", f"{title}:", *lines] if lines else []


def _counted(items: Iterable[object]) -> list[str]:
    counts = Counter(map(str, items))
    return [f"({count} times) {text}" if count > 1 else text for text, count in counts.items()]


def _first(step: Step) -> str:
    return str(step.origins[0]) if step.origins else "an unknown place"


def _line(step: Step) -> str:
    kind = step.kind if isinstance(step, CallReport) else "kernel"
    text = f"{kind:<8} {step.name}"
    if isinstance(step, KernelReport):
        if step.seconds and step.bytes is not None:
            text += f"  {step.seconds * 1e6:.0f} us, {step.bytes / step.seconds / 1e9:.1f} GB/s"
            text += f", {step.flops / step.seconds / 1e9:.0f} GFLOP/s" if step.flops else ""
        operators = dict.fromkeys(origin.operator for origin in step.origins)
        text += f"  [{', '.join(operators)}]" if operators else ""
    last = step.origins[-1] if step.origins else Origin("")
    return "  ".join(filter(None, (text, last.module, last.line and f"({last.line})")))

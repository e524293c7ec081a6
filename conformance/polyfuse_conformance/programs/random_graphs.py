"""Seeded random programs with views and mutation.

Every value stays a whole number that f32 holds, so results must equal eager's exactly.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from polyfuse_conformance.bench import Bench, Case, Untestable, Wrong, one_line
from polyfuse_conformance.eager import Trial, defined
from polyfuse_conformance.postponed import Attempt
from polyfuse_conformance.records import Settings
from polyfuse_conformance.shrinking import shrink

_QUICK_SEEDS = 3
_LARGEST_VALUE = 2000
_MOST_ELEMENTS = 5000  # The largest input must fit, or no line is ever accepted.
# `a` and `b` are tensors, `d` and `e` dimensions of `a`, and `k` is a small positive number.
_VIEWS = (
    *("{a}.transpose({d}, {e})", "{a}.select({d}, {k} - 1)", "{a}.narrow({d}, 1, {k})"),
    *("{a}[{k}:]", "{a}[..., ::2]", "{a}[..., :-1]", "{a}.unsqueeze({d})", "{a}.view(-1)"),
    *("{a}.diagonal({k} - 1, {d}, {e})", "{a}.unflatten({d}, (2, -1))", "{a}.chunk(2, {d})[1]"),
    *("{a}.reshape(-1, {k} + 1)", "{a}.flatten()", "{a}.contiguous()"),
    *("{a}.unsqueeze(0).expand(2, *{a}.shape)", "{a}.unfold({d}, 2, 1)"),
)
_COMPUTATIONS = (
    *("{a} + {b}", "{a} * {b}", "{a} - {b}", "torch.maximum({a}, {b})", "{a}.abs() - {k}"),
    *("torch.where({a} > {b}, {a}, {b} + 1)", "{a} % ({k} + 2)", "{a}.clone()", "{a}.flip({d})"),
    *("{a}.sum({d})", "{a}.amax({d}, keepdim=True)", "{a} - {a}.sum({d}, keepdim=True)"),
    *("{a}.cumsum({d})", "{a}.argmax({d}).to({a}.dtype)", "{a}.roll({k}, {d})", "{a}.sum()"),
    *("torch.cat([{a}, {b}], {d})", "torch.stack([{a}, {b}], {d})", "{a}.long()", "{a}.float()"),
    *(
        "torch.nn.functional.pad({a}, ({k}, -1), value=3)",
        "{a}.tril()",
        "{a}.repeat_interleave(2, {d})",
    ),
    *(
        "{a}[{b}.flatten()[:5].long() % {a}.shape[0]]",
        "{a}.gather({d}, {a}.long() % {a}.shape[{d}])",
    ),
    *("{a}.float() @ {b}.float().mT", "torch.zeros_like({a})"),
)
_MUTATIONS = (
    *("{a}.add_({b})", "{a}.mul_(-1)", "{a}.copy_({b})", "{a}.fill_({k})", "{a}.clamp_(-{k}, 3)"),
    *("{a}.masked_fill_({b} > 0, {k})", "{a}[{k} - 1] = 7", "{a}[..., 1:] = {a}[..., :-1].clone()"),
    *("{a}.copy_({a}.flip({d}))", "{a}.sub_({a}.amax({d}, keepdim=True))", "{a}.cumsum_({d})"),
    "{a}.scatter_add_({d}, {a}.long() % {a}.shape[{d}], {a}.abs())",
    "{a}.index_fill_({d}, {b}.flatten()[:2].long() % {a}.shape[{d}], {k})",
)


def cases(settings: Settings) -> Iterator[Case]:
    for seed in settings.seeds("programs/random/", settings.graphs):
        test = _GraphTest(seed)
        yield Case(f"programs/random/{seed}", test.run, seed < _QUICK_SEEDS, attempts=test.attempts)


@dataclass(frozen=True)
class _Graph:
    source: str
    inputs: list[Tensor]
    trial: Trial

    def failure(self) -> str | None:
        try:
            self.trial.check(*self.inputs)
        except Wrong as wrong:
            return str(wrong) if self.trial.programs else None
        except Untestable:
            raise
        except Exception as error:
            if not self.trial.traces(*self.inputs):
                raise Untestable(f"torch cannot capture it: {one_line(error)}") from None
            return one_line(error)
        return None

    def rewritten(self, source: str) -> _Graph:
        trial = replace(self.trial, function=defined(source), programs=[])
        return _Graph(source, self.inputs, trial)

    def fails_as(self, source: str) -> bool:
        try:
            defined(source)(*(x.cpu().clone() for x in self.inputs))
            return self.rewritten(source).failure() is not None
        except Exception:
            return False


class _GraphTest:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._begun: _Graph | None = None

    def attempts(self, bench: Bench) -> list[Attempt]:
        graph = self._begun = self._graph(bench)
        return [partial(graph.trial.attempt, *graph.inputs)]

    def run(self, bench: Bench) -> None:
        if self._begun is None or self._begun.trial.bench is not bench:
            bench.postponed.rehearse(self.attempts(bench))
        graph, self._begun = self._begun, None
        assert graph is not None
        if (first := graph.failure()) is not None:
            small = shrink(graph.source, graph.fails_as, bench.settings.timeout / 10)
            given = [f"{x.dtype}{list(x.shape)} strides {list(x.stride())}" for x in graph.inputs]
            facts = f"inputs: {given}, dynamic: {graph.trial.dynamic}"
            raise Wrong(f"{graph.rewritten(small).failure() or first}\n\n{small}\n\n{facts}")

    def _graph(self, bench: Bench) -> _Graph:
        chooser = random.Random(self._seed)
        inputs = _inputs(chooser)
        source, dynamic = _Writer(chooser, inputs).source(), chooser.random() < 0.2
        trial = Trial(bench, defined(source), dynamic=dynamic, exact=True, postponed=True)
        return _Graph(source, [x.to(bench.device) for x in inputs], trial)


def _inputs(chooser: random.Random) -> list[Tensor]:
    generator = torch.Generator().manual_seed(chooser.getrandbits(32))
    shape = [chooser.choice((2, 3, 4, 4, 6, 9, 17)) for _ in range(chooser.randint(1, 3))]
    dtype, made = chooser.choice((torch.float32, torch.float32, torch.int64)), []
    for _ in range(chooser.randint(1, 3)):
        x = torch.randint(-5, 6, shape[chooser.random() < 0.2 :], generator=generator).to(dtype)
        made.append(x.mT.contiguous().mT if x.dim() > 1 and chooser.random() < 0.3 else x)
    return made


class _Writer:
    """Tries random lines in eager, and keeps those that are valid and have one meaning."""

    def __init__(self, chooser: random.Random, inputs: list[Tensor]) -> None:
        self.chooser, self.inputs = chooser, inputs
        self.lines: list[str] = []
        self.values = self._replay()

    def source(self) -> str:
        length = self.chooser.randint(3, 14)
        self._try("{a} + 1", mutates=False)
        while len(self.lines) < length:
            forms = self.chooser.choice((_VIEWS, _COMPUTATIONS, _COMPUTATIONS, _MUTATIONS))
            self._try(self.chooser.choice(forms), forms is _MUTATIONS)
        made = list(self.values)[len(self.inputs) :]
        returned = dict.fromkeys([*self.chooser.choices(made, k=2), made[-1]])
        body = ["results = []", *self.lines, *(f"results.append({name})" for name in returned)]
        header = f"def program({', '.join(f'v{n}' for n in range(len(self.inputs)))}):"
        return "\n    ".join([header, *body, "return results"])

    def _replay(self) -> dict[str, Tensor]:
        values = {f"v{n}": x.clone() for n, x in enumerate(self.inputs)}
        exec("\n".join(self.lines), {"torch": torch}, values)
        return values

    def _try(self, form: str, mutates: bool) -> None:
        names = list(self.values)
        a, b = self.chooser.choice(names[-4:] + names), self.chooser.choice(names)
        target, other = self.values[a], self.values[b]
        if mutates:
            # A write to memory that the same operator reads, or writes twice, has no one meaning.
            if _overlaps_itself(target):
                return
            if target.untyped_storage().data_ptr() == other.untyped_storage().data_ptr():
                b = f"{b}.clone()"
        d, e = (self.chooser.randrange(max(target.dim(), 1)) for _ in range(2))
        line = form.format(a=a, b=b, d=d, e=e, k=self.chooser.randint(1, 3))
        self.lines.append(line if mutates else f"v{len(names)} = {line}")
        try:
            values = self._replay()
            if all(map(_is_tame, values.values())):
                self.values = values
                return
        except (RuntimeError, IndexError):
            pass
        self.lines.pop()


def _overlaps_itself(x: Tensor) -> bool:
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return bool(places.unique().numel() < x.numel())


def _is_tame(x: Tensor) -> bool:
    return 0 < x.numel() <= _MOST_ELEMENTS and x.dim() < 6 and bool(x.abs().max() <= _LARGEST_VALUE)

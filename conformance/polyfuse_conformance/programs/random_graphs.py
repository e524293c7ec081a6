"""Seeded random programs with views and mutation.

Every value stays a whole number that f32 holds, so results must equal eager's exactly. A program is
called twice. Its inputs may be slices, and the second time they may have moved, or overlap.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polyfuse_conformance.bench import Bench, Case, Untestable, Wrong, one_line
from polyfuse_conformance.eager import Trial, copied, defined
from polyfuse_conformance.postponed import Attempt
from polyfuse_conformance.records import Settings
from polyfuse_conformance.shrinking import shrink
from polyfuse_conformance.torch_private import register_container, tree_leaves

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
    *("{a}.expand(3, *{a}.shape)[{k} - 1]", "{a}.view_as({a})[..., 1:].transpose({d}, {e})"),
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
    # A bit cast to a wider type, less the signs, which a zero may have either of.
    "({a}.view(-1)[{k} :][:4].view(torch.int64) & 0x7FFFFFFF7FFFFFFF) % 7",
    # A quotient of sizes, which broadcasts if it happens to be 1.
    "{a} - {a}.narrow({d}, 0, {a}.shape[{d}] // ({k} + 1))",
)
_MUTATIONS = (
    *("{a}.add_({b})", "{a}.mul_(-1)", "{a}.copy_({b})", "{a}.fill_({k})", "{a}.clamp_(-{k}, 3)"),
    *("{a}.masked_fill_({b} > 0, {k})", "{a}[{k} - 1] = 7", "{a}[..., 1:] = {a}[..., :-1].clone()"),
    *("{a}.copy_({a}.flip({d}))", "{a}.sub_({a}.amax({d}, keepdim=True))", "{a}.cumsum_({d})"),
    "{a}.scatter_add_({d}, {a}.long() % {a}.shape[{d}], {a}.abs())",
    "{a}.index_fill_({d}, {b}.flatten()[:2].long() % {a}.shape[{d}], {k})",
)
# These are well defined even where the operands overlap, or the written one is expanded.
_ORDERED_MUTATIONS = (
    *("{a}.expand(2, *{a}.shape).fill_({k})", "{a}.expand(2, *{a}.shape).zero_()"),
    "torch._foreach_add_([{a}, {b}], [{b}, {a}])",
    "torch._foreach_mul_([{a}, {a}], -{k})",
)
_KINDS = (_VIEWS, _COMPUTATIONS, _MUTATIONS, _ORDERED_MUTATIONS)
_BYSTANDERS = 40


@dataclass
class State:
    """Holds the first input among many other tensors, under a name that `nn.Module` also uses."""

    _buffers: dict[str, Tensor]


register_container(State)


def cases(settings: Settings) -> Iterator[Case]:
    for seed in settings.seeds("programs/random/", settings.graphs):
        test = _GraphTest(seed)
        yield Case(f"programs/random/{seed}", test.run, seed < _QUICK_SEEDS, attempts=test.attempts)


@dataclass(frozen=True)
class _Graph:
    source: str
    calls: list[list[Any]]
    trial: Trial

    def failure(self) -> str | None:
        try:
            for inputs in self.calls:
                self.trial.check(*inputs)
        except Wrong as wrong:
            return str(wrong) if self.trial.programs else None
        except Untestable:
            raise
        except Exception as error:
            if not all(self.trial.traces(*inputs) for inputs in self.calls):
                raise Untestable(f"torch cannot capture it: {one_line(error)}") from None
            return one_line(error)
        return None

    def rewritten(self, source: str) -> _Graph:
        trial = replace(self.trial, function=defined(source), programs=[])
        return _Graph(source, self.calls, trial)

    def fails_as(self, source: str) -> bool:
        try:
            for inputs in self.calls:
                defined(source)(*copied(inputs, "cpu"))
            return self.rewritten(source).failure() is not None
        except Exception:
            return False


class _GraphTest:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._begun: _Graph | None = None

    def attempts(self, bench: Bench) -> list[Attempt]:
        graph = self._begun = self._graph(bench)
        return [partial(graph.trial.attempt, *inputs) for inputs in graph.calls]

    def run(self, bench: Bench) -> None:
        if self._begun is None or self._begun.trial.bench is not bench:
            bench.postponed.prebuild(self.attempts(bench))
        graph, self._begun = self._begun, None
        assert graph is not None
        if (first := graph.failure()) is not None:
            small = shrink(graph.source, graph.fails_as, bench.settings.timeout / 10)
            given = [[_described(x) for x in tree_leaves(call)[-3:]] for call in graph.calls]
            facts = f"inputs: {given}, dynamic: {graph.trial.dynamic}"
            raise Wrong(f"{graph.rewritten(small).failure() or first}\n\n{small}\n\n{facts}")

    def _graph(self, bench: Bench) -> _Graph:
        chooser = random.Random(self._seed)
        calls = _calls(chooser)
        is_crowded, dynamic = chooser.random() < 0.15, chooser.random() < 0.25
        source = _Writer(chooser, calls).source(is_crowded)
        others = {f"other{n}": torch.ones(2) for n in range(_BYSTANDERS)}
        given = [[State(others | {"v0": x}) if is_crowded else x, *rest] for x, *rest in calls]
        trial = Trial(bench, defined(source), dynamic=dynamic, exact=True, postponed=True)
        return _Graph(source, [copied(inputs, bench.device) for inputs in given], trial)


def _described(x: Tensor) -> str:
    place = f"at {x.storage_offset()} of storage {x.untyped_storage().data_ptr():x}"
    return f"{x.dtype}{list(x.shape)} strides {list(x.stride())} {place}"


def _calls(chooser: random.Random) -> list[list[Tensor]]:
    generator = torch.Generator().manual_seed(chooser.getrandbits(32))
    shape = [chooser.choice((2, 3, 4, 4, 6, 9, 17)) for _ in range(chooser.randint(1, 3))]
    dtype = chooser.choice((torch.float32, torch.float32, torch.int64))

    def values(extents: list[int]) -> Tensor:
        return torch.randint(-5, 6, extents, generator=generator).to(dtype)

    def placed(like: Tensor, offset: int) -> Tensor:
        memory = values([offset + like.untyped_storage().nbytes() // like.itemsize])
        return memory.as_strided(like.shape, like.stride(), offset)

    first = []
    for _ in range(chooser.randint(1, 3)):
        x = values(extents := shape[chooser.random() < 0.2 :])
        if x.dim() > 1 and chooser.random() < 0.4:
            gapped = values([*extents[:-1], extents[-1] + 2])[..., :-2]
            x = chooser.choice((x.mT.contiguous().mT, x.mT.contiguous().mT, gapped))
        first.append(placed(x, chooser.choice((0, 0, 1, 3))))
    second = [placed(x, int(x.storage_offset()) + chooser.choice((0, 2))) for x in first]
    if chooser.random() < 0.4 and len(first) > 1 and first[0].stride() == first[1].stride():
        second[1] = second[0].view_as(second[0]) if first[0].shape == first[1].shape else second[1]
    return [first, second]


class _Writer:
    """Tries random lines in eager, and keeps those that are valid and well defined."""

    def __init__(self, chooser: random.Random, calls: list[list[Tensor]]) -> None:
        self.chooser, self.calls = chooser, calls
        self.lines: list[str] = []
        self.values = self._replay()

    def source(self, is_crowded: bool) -> str:
        length = self.chooser.randint(3, 14)
        self._try("{a} + 1")
        while len(self.lines) < length:
            (forms,) = self.chooser.choices(_KINDS, (3, 5, 3, 1))
            self._try(self.chooser.choice(forms))
        names, count = list(self.values[0]), len(self.calls[0])
        returned = dict.fromkeys([*self.chooser.choices(names[count:], k=2), names[-1]])
        body = ["results = []", *self.lines, *(f"results.append({name})" for name in returned)]
        if is_crowded:
            body = ["v0 = state._buffers['v0']", *body]
            body.append("results.append(sum(x.sum() for x in state._buffers.values()))")
        header = f"def program({', '.join(['state' if is_crowded else 'v0', *names[1:count]])}):"
        return "\n    ".join([header, *body, "return results"])

    def _replay(self) -> list[dict[str, Tensor]]:
        found = [{f"v{n}": x for n, x in enumerate(copied(inputs))} for inputs in self.calls]
        for values in found:
            exec("\n".join(self.lines), {"torch": torch}, values)
        return found

    def _try(self, form: str) -> None:
        names = list(self.values[0])
        a, b = self.chooser.choice(names[-4:] + names), self.chooser.choice(names)
        mutates = form in _MUTATIONS or form in _ORDERED_MUTATIONS
        # A write to memory that the same operator reads, or writes twice, is undefined.
        for values in self.values if mutates else ():
            target, other = values[a], values.get(b)
            if _overlaps_itself(target) or ("foreach" in form and _overlaps_itself(values[b])):
                return
            if other is not None and _meet(target, other):
                if "foreach" in form:
                    return
                b = f"{b}.clone()"
        d, e = (self.chooser.randrange(max(self.values[0][a].dim(), 1)) for _ in range(2))
        line = form.format(a=a, b=b, d=d, e=e, k=self.chooser.randint(1, 3))
        self.lines.append(line if mutates else f"v{len(names)} = {line}")
        try:
            replayed = self._replay()
            if all(_is_within_limits(x) for values in replayed for x in values.values()):
                self.values = replayed
                return
        except (RuntimeError, IndexError):
            pass
        self.lines.pop()


def _meet(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _overlaps_itself(x: Tensor) -> bool:
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return bool(places.unique().numel() < x.numel())


def _is_within_limits(x: Tensor) -> bool:
    return 0 < x.numel() <= _MOST_ELEMENTS and x.dim() < 6 and bool(x.abs().max() <= _LARGEST_VALUE)

"""`verify` names each of the conformance suite's faults, and its bundle fails in a new process."""

import runpy
from pathlib import Path

import faulty_targets
import pytest
import torch
from processes import python, script
from torch import nn
from torch.nn import functional as F

import polyfuse
from polyfuse.core.diagnose.verify.inspector import Found, Inspector
from polyfuse.core.driver.compiler import compile_program
from polyfuse.core.ir.parser import parse
from polyfuse.core.options import Options
from polyfuse.core.plugins import registry


def floats(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


# For each fault, an operation that it spoils, and that operation's input.
HEADS = {
    "UnmaskedTail": (lambda x: x.amax(-1), -floats(3, 77).abs()),
    "DroppedTail": (torch.relu, floats(77)),
    "ArgmaxTakesLastTie": (lambda x: x.argmax(-1), torch.ones(2, 77, dtype=torch.int64)),
    "DroppedHalfCast": (lambda x: x.half().float(), floats(40)),
    "TruncatedBfloat": (lambda x: x.bfloat16(), floats(40)),
    "UncheckedIndex": (lambda x: F.embedding(x, torch.eye(4)), torch.tensor([1, 9])),
    "UnclampedPosition": (lambda x: F.embedding(x, torch.eye(11)), torch.arange(11)),
    "ApproximateDivision": (lambda x: x[0] / x[1], floats(2, 40)),
    "MaxSwallowsNan": (lambda x: torch.maximum(x[0], x[1]), floats(2, 40).log()),
    "NegationLosesZeroSign": (torch.neg, floats(40).relu()),
    "ShiftCountWraps": (lambda x: x << x, torch.arange(40, dtype=torch.int32)),
    "RoundsHalfUp": (torch.round, torch.arange(40) / 2),
    "SloppyExp": (torch.exp, floats(40)),
    "IndicesOf32Bits": (lambda x: x + torch.arange(2**31, 2**31 + 40), torch.arange(40)),
    "LostAccumulation": (lambda x: x.new_zeros(3).index_add(0, x % 3, x), torch.arange(40)),
    "WritesPastTheEnd": (torch.relu, floats(40)),
    "WritesBeforeTheStart": (torch.relu, floats(40)),
    "RunningTotal": (torch.sum, torch.full((1 << 18,), 0.1)),
    "FlushesDenormals": (lambda x: x * 1e-20, floats(40) * 1e-20),
}
# These faults look for lines of IR that no one operator is lowered to.
KERNELS = {
    "Contraction": (
        "kernel k(x: f32[42]) -> (y: f32[40]):\n parallel i < 40:\n  y[i] = x[i] * x[i+1] + x[i+2]",
        [floats(42)],
    ),
    "TruncatingFloorDivision": (
        "kernel k(n) -> (y: i64[77]):\n parallel i < 77:\n  y[i] = index((i - 38) // n, i64)",
        [5],
    ),
    "IgnoredStoreMask": (
        "kernel k(m: bool[40], y: f32[40]):\n parallel i < 40:\n  y[i if m[i]] = 1.0",
        [floats(40) > 0, floats(40)],
    ),
}
REPLAY_ALL = """
    import argparse, faulty_targets, sys
    from pathlib import Path
    from polyfuse.cli import replay
    from polyfuse.core.plugins import registry

    given = dict(show=None, shrink=False, source=None)
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        given |= dict(bundle=folder, note=folder / "running.txt")
        with registry.supplied("faulty", getattr(faulty_targets, folder.name)):
            status = replay.work(argparse.Namespace(**given, target=None))
        print("status", folder.name, status)
"""


class Headed(nn.Module):
    def __init__(self, body, head):
        super().__init__()
        self.body, self.head = body, head

    def forward(self, tokens, x):
        return self.body(tokens), self.head(x)


def clip():
    return runpy.run_path(str(Path(__file__).with_name("planted_app.py")))["text_encoder"]()


def verified_kernel(text, inputs):
    inspector, selected = Inspector(), registry.select("faulty", registry.HOST)
    compiled = compile_program(parse(text), selected, Options.resolve())
    inspector.graph(compiled, "inference")
    with pytest.raises(Found):
        compiled.run(list(inputs))
    return inspector.result()


def test_no_fault_is_left_out():
    assert {*HEADS, *KERNELS, "DisclaimsInt64"} == faulty_targets.CAUGHT_BY.keys()


@pytest.mark.parametrize(
    "host", [lambda: (nn.Identity(), None), pytest.param(clip, marks=pytest.mark.slow)]
)
def test_each_fault_is_named_and_its_bundle_replays(host, tmp_path):
    (body, tokens), missed = host(), []
    for fault in *HEADS, *KERNELS:
        with registry.supplied("faulty", getattr(faulty_targets, fault)):
            if fault in HEADS:
                head, x = HEADS[fault]
                result = polyfuse.verify(Headed(body, head), tokens, x, target="faulty")
            else:
                result = verified_kernel(*KERNELS[fault])
        print(fault, result)
        if result.ok or result.culprit.stage != "target":
            missed.append(fault)
        else:
            result.save(tmp_path / "bundles" / fault)
    assert missed == []
    env = faulty_targets.installed(tmp_path)
    lines = python(script(tmp_path, REPLAY_ALL), tmp_path / "bundles", env=env).stdout.splitlines()
    assert [f"status {fault} 1" for fault in sorted([*HEADS, *KERNELS])] == [
        line for line in lines if line.startswith("status")
    ]


def test_a_disclaimed_type_gives_right_results_and_is_named_in_the_notes():
    with registry.supplied("faulty", faulty_targets.DisclaimsInt64):
        with pytest.warns(polyfuse.PolyfuseWarning):
            result = polyfuse.verify(lambda x: x * 3, torch.arange(4), target="faulty")
    assert result.ok and "aten.mul.Tensor runs in eager PyTorch: the device has no" in str(result)


@pytest.mark.slow
@pytest.mark.parametrize(("function", "cause"), [("sqrt", "Killed"), ("sin", "after 2 s")])
def test_a_kernel_that_dies_or_hangs_is_named_and_replays(function, cause, tmp_path):
    env, out = faulty_targets.installed(tmp_path, fragile="Fragile"), tmp_path / "out"
    app = script(tmp_path, f"import torch; torch.compile(torch.{function})(torch.ones(4))")
    keywords = {"env": env | {"POLYFUSE_TARGET": "fragile"}, "status": 1}
    found = python("-m", "polyfuse", "verify", "--timeout=2", "-o", out, app, **keywords).stderr
    assert f"died in kernel {function}" in found and cause in found
    assert cause in python("-m", "polyfuse", "replay", "--timeout=2", out, **keywords).stdout

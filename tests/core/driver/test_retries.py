import pytest
import torch

import polyfuse
from polyfuse.core.plugins import registry

CRASHES_WHEN_OPTIMISING = """#!/bin/sh
case "$*" in
*-O0*) ;;
*kernels.cpp*) echo "internal compiler error: in pass vect" >&2; exit 1 ;;
esac
exec g++ "$@"
"""


@pytest.mark.slow
def test_a_kernel_that_crashes_the_optimiser_is_built_without_it(monkeypatch, tmp_path):
    def model(x, w):
        return (x @ w).softmax(-1), x.half().isnan().any()

    compiler = tmp_path / "c++"
    compiler.write_text(CRASHES_WHEN_OPTIMISING)
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    inputs = torch.randn(64, 70), torch.randn(70, 90) / 8
    fresh = registry.supplied("fresh", registry.plugin("cpu").target_class)
    with fresh, pytest.warns(polyfuse.PolyfuseWarning, match="plainest form.*\\n.*failed"):
        report = polyfuse.explain(model, *inputs, target="fresh", strict=True)
        assert polyfuse.verify(model, *inputs, target="fresh", strict=True).ok
    assert len(report.notes) == len(report.kernels) and "plainest form" in report.notes[0]

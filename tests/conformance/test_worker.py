"""The process that runs the cases."""

import contextlib
import sys

import pytest
from polyfuse_conformance import worker
from polyfuse_conformance.records import Settings, Status


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's memory")
@pytest.mark.parametrize(("megabytes", "processes"), [(50, 2), (1000, 1)])
def test_a_process_is_replaced_once_its_driver_has_kept_too_much(
    megabytes, processes, monkeypatch, tmp_path
):
    monkeypatch.setenv("LEAKY_PROCESSES", str(tmp_path))
    monkeypatch.setattr(worker, "_MOST_GROWTH", megabytes << 20)
    names = "ir/scalar/sin/f32", "ir/scalar/cos/f32"
    with contextlib.closing(worker.Worker(Settings("faulty_targets:Leaky", cases=names))) as runner:
        assert [runner.run(name).status for name in names] == [Status.PASSED] * 2
    assert len(list(tmp_path.iterdir())) == processes

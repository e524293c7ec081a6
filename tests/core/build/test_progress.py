import io
import threading

import pytest
import torch
from processes import eventually

import polyfuse
from polyfuse.core.build import progress
from polyfuse.core.driver import compiler


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal


def tickers():
    return [thread for thread in threading.enumerate() if thread.name == "polyfuse-progress"]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compile_shows_a_line_on_a_terminal_only(monkeypatch, tmp_path, is_terminal):
    stream, optimise = Stream(is_terminal), compiler.optimise

    def slowly(*arguments):
        assert len(tickers()) == is_terminal
        eventually(lambda: not is_terminal or "optimising 1 steps" in stream.getvalue())
        return optimise(*arguments)

    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(compiler, "optimise", slowly)
    polyfuse.compile(lambda x: x + 1, target="reference", cache_dir=tmp_path)(torch.ones(2))
    assert stream.getvalue().endswith("\r\x1b[K") if is_terminal else not stream.getvalue()
    assert "\n" not in stream.getvalue() and not tickers()


def test_a_short_or_interrupted_one_leaves_nothing(monkeypatch):
    monkeypatch.setattr("sys.stderr", stream := Stream(True))
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1000)
    with pytest.raises(KeyboardInterrupt), progress.doing("outer"), progress.doing("inner"):
        raise KeyboardInterrupt
    assert not stream.getvalue() and not tickers()

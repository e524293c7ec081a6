import os

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the user's cache out of the tests, unless they name one."""
    os.environ.setdefault("POLYFUSE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def never_realigned(monkeypatch):
    """Have small misaligned inputs run the general variant, as large ones do."""
    monkeypatch.setattr("polyfuse.core.runtime.realign.MOST_COPIES", 0)

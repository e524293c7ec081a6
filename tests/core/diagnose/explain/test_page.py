import re
import shutil
import subprocess

import pytest

from polyfuse.core.diagnose.explain.report import (
    Allocation,
    CallReport,
    Graph,
    KernelReport,
    Memory,
    Remark,
    Report,
)
from polyfuse.core.ir.scalar import Origin

HOSTILE = "</script><img src=x><!-- /*SCRIPT*/"


@pytest.fixture
def page(tmp_path):
    origins = (Origin("aten.add", HOSTILE, "model.py:3"),)
    common = {"graph": 0, "origins": origins}
    timed = {
        "ir": 'origin 1 "aten.add"\ny = a + b  @1',
        "source": "a < b",
        "seconds": 1e-3,
        "bytes": 10**7,
    }
    steps = [
        KernelReport(name=f"add_{n}", inputs=(n - 1,) if n else (), **common, **timed)
        for n in range(1000)
    ]
    steps.append(CallReport(name="aten.histc", inputs=(0,), kind="fallback", **common))
    memory = Memory(8, 0, [Allocation(HOSTILE, "f32[2]", 8, None)])
    graphs = [Graph("inference", "cpu", steps, "", memory)]
    breaks = [Remark(HOSTILE, "model.py:9")]
    Report(graphs, breaks, [], [], [], {"model.py:3": "x = x + 1"}, 2e10).save(tmp_path / "x.html")
    return tmp_path / "x.html"


def test_the_page_needs_no_other_file_and_holds_no_markup_of_the_users(page):
    text = page.read_text(encoding="utf-8")
    assert not re.search(r"<(link|img)|<script[^>]* src=|https?://", text)
    assert text.count("</script>") == 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_a_thousand_kernels(page, tmp_path):
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    drawn = subprocess.run(command, capture_output=True, text=True, timeout=300).stdout
    assert (drawn.count('<button class="row'), drawn.count("<circle")) == (1001, 1001)
    assert drawn.count("<path") == 1000 and "<img" not in re.sub(r"(?s)<script.*", "", drawn)
    for shown in (
        ">a &lt; b</div>",
        ">x = x + 1<",
        "10.0 GB/s",
        "# aten.add<",
        "Graph breaks (1)",
    ):
        assert shown in drawn

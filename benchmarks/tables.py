"""Write a race's table into docs/performance.md, and draw that page's chart from all its tables.

python benchmarks/tables.py RESULTS.json      # as `gpu.py --save` wrote it on another machine
"""

import json
import math
import re
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
CHARTED = ("cpu kernels", "cuda kernels", "cpu models", "cuda models")
_BLOCK = r"(<!-- {0} -->\n)(.*?)(<!-- end -->)"

# A suite has, for each workload, seconds for eager, Inductor and Polyfuse, then the least seconds
# for its bytes, and its FLOPs.
Results = dict[str, Any]


def contenders(mode: str) -> list[str]:
    """Those of a table's columns, as `race.py` names them."""
    return ["eager", *(f"{name}:{mode}".rstrip(":") for name in ("inductor", "polyfuse"))]


def hardware(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return (
        f"{found[1] if found else 'A CPU'}, {threads} threads, {vectors}, torch {torch.__version__}"
    )


def _cell(seconds: float) -> str:
    return f"{seconds * 1e3:#.3g}".rstrip(".") if 0 < seconds < 1 else f"{seconds * 1e3:.0f}"


def ratio(lead: float) -> str:
    return f"**{lead:.2f}**" if round(lead, 2) < 1 else f"{lead:.2f}"


def table(results: Results, suite: str) -> str:
    lines = [
        "| ms a call | Eager | Inductor | Polyfuse | Floor | Over Inductor | Over the better |",
        "|---|" + "---:|" * 6,
    ]
    rows, raced = results["suites"][suite], []
    for name, (*times, moving, flops) in rows.items():
        trouble = "wrong" if times[0] > 0 else "failed"  # Eager is never wrong.
        cells = [_cell(seconds) if seconds > 0 else trouble for seconds in times]
        floor = max(moving, flops / results["flop_rate"])
        if any(seconds < floor for seconds in times):
            raise ValueError(f"{name} beats its floor, so the floor or the time is wrong")
        ratios = times[1] / times[2], min(times[:2]) / times[2]
        raced += [ratios] * (ratios[0] > 0)
        cells.append(_cell(floor) if floor > 1e-6 else "")
        cells += map(ratio, ratios)
        lines.append(f"| {name} | {' | '.join(cells)} |")
    inductor, better = zip(*raced or [(math.nan, math.nan)], strict=True)
    summary = (
        f"Over the better of eager and Inductor: geomean **{geometric_mean(better):.2f}x**, "
        f"worst {min(better):.2f}x. Over Inductor: {geometric_mean(inductor):.2f}x"
    )
    summary += f". Only {len(raced)} of {len(rows)} were raced" * (len(raced) < len(rows))
    return "\n".join([f"{summary}. {results['hardware']}.", "", *lines, ""])


def publish(results: Results) -> None:
    for suite in results["suites"]:
        replace_block(f"{results['device']} {suite}", table(results, suite))
    CHART.write_text(chart(PAGE.read_text()))


def replace_block(name: str, text: str) -> None:
    pattern = _BLOCK.format(re.escape(name))
    page, count = re.subn(pattern, lambda m: m[1] + text + m[3], PAGE.read_text(), flags=re.S)
    if not count:
        print(f"{PAGE.name} has no table for {name}", file=sys.stderr)
    PAGE.write_text(page)


def _rows(page: str, block: str) -> list[tuple[str, list[float]]]:
    """Each workload's speed against Inductor's: eager's, Polyfuse's and the floor's."""
    found = re.search(_BLOCK.format(block), page, re.S)
    rows = []
    for line in found[2].splitlines()[4:] if found else ():
        name, *cells = (cell.strip() for cell in line.strip("|").split("|"))
        if {"wrong", "failed"}.isdisjoint(cells):
            eager, inductor, *others = (float(cell or 0) for cell in cells[:4])
            rows.append((name, [inductor / x if x else 0 for x in (eager, *others)]))
    return rows


def chart(page: str) -> str:
    def place(ratio: float) -> float:
        return 255 + 42 * min(max(math.log2(ratio), -2.3), 4)

    parts, top = [], 30
    for pair in (CHARTED[:2], CHARTED[2:]):
        panels = [_rows(page, block) for block in pair]
        for column, (block, rows) in enumerate(zip(pair, panels, strict=True)):
            bottom = 40 + 16 * len(rows)
            parts.append(f'<g transform="translate({450 * column},{top})">')
            parts.append(f'<text x="10" y="14" font-weight="bold">{block}</text>')
            for ratio in (0.25, 0.5, 1, 2, 4, 8, 16):
                x, shade = place(ratio), "#333" if ratio == 1 else "#ddd"
                parts.append(f'<path d="M{x} 22V{bottom - 10}" stroke="{shade}"/>')
                parts.append(f'<text x="{x}" y="{bottom + 4}" text-anchor="middle">{ratio}x</text>')
            for number, (name, (eager, ours, floor)) in enumerate(rows):
                y, colour = 32 + 16 * number, "#27a" if ours >= 0.995 else "#c33"
                parts.append(f'<text x="150" y="{y + 4}" text-anchor="end">{name}</text>')
                parts.append(
                    f'<path d="M255 {y}H{place(ours):.1f}" stroke="{colour}" stroke-width="10"/>'
                )
                parts.append(f'<circle cx="{place(eager):.1f}" cy="{y}" r="3" fill="#e90"/>')
                if floor:
                    parts.append(f'<path d="M{place(floor):.1f} {y - 6}v12" stroke="#000"/>')
            parts.append("</g>")
        top += 56 + 16 * max(map(len, panels))
    legend = (
        "Speed against Inductor. Bar: Polyfuse, red where it loses. Dot: eager. Tick: the floor."
    )
    size, font = f'width="900" height="{top}"', 'font-family="sans-serif" font-size="12"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    background = f'<rect {size} fill="#fff"/><text x="10" y="18">{legend}</text>'
    return "\n".join([opening, background, *parts, "</svg>\n"])


if __name__ == "__main__":
    publish(json.loads(Path(sys.argv[1]).read_text()))

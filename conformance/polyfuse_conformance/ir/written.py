"""Cases that are written out in a file of IR text.

Each stands under a line `## name` that may go on with:

    quick, general, schedules   in the quick run; also unaligned and 64-bit; with every schedule
    close                       floats need not be exact
    error=0.01                  and may be off by this much besides
    generated                   only for a target with code of its own for the kernel's nodes
    needs=field                 only for a target with this capability
    n=1,2,3                     a size's value in each call
    x:-9..9                     a buffer holds whole numbers in this range
    ends:0,4,4                  a buffer holds these numbers
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from importlib import resources

from polyfuse_conformance.bench import Case
from polyfuse_conformance.ir import data
from polyfuse_conformance.ir.harness import KernelTest, Tolerance


def kernels_in(file: str) -> Iterator[tuple[str, list[str], KernelTest]]:
    """The name, the other words of the heading, and the test."""
    for section in resources.files(__package__).joinpath(file).read_text().split("## ")[1:]:
        header, text = section.strip().split("\n", 1)
        name, *words = header.split()
        yield name, words, _described(text, words)


def cases_in(file: str, group: str) -> Iterator[Case]:
    for name, words, test in kernels_in(file):
        yield test.case(f"{group}/{name}", "quick" in words)
        if "general" in words:
            yield replace(test, general=True).case(f"{group}/{name}/general", name == "strided")
        if "schedules" in words:
            yield replace(test, every_schedule=True).case(f"{group}/{name}/schedules")


def _described(text: str, words: list[str]) -> KernelTest:
    settings = dict(word.split("=") for word in words if "=" in word)
    needs, error = settings.pop("needs", None), float(settings.pop("error", 0))
    columns = [map(int, values.split(",")) for values in settings.values()]
    calls = [dict(zip(settings, row, strict=True)) for row in zip(*columns, strict=True)]
    contents = dict(word.split(":") for word in words if ":" in word)
    fillers = {name: _filler(numbers) for name, numbers in contents.items()}
    tolerance = Tolerance(ulps=256 * ("close" in words), absolute=error, either_zero=error > 0)
    return KernelTest(
        text, calls or [{}], fillers, tolerance, needs=needs, is_for_own_code="generated" in words
    )


def _filler(numbers: str) -> data.Filler:
    if ".." in numbers:
        return data.between(*map(int, numbers.split("..")))
    return data.starting_with([int(number) for number in numbers.split(",")])

"""Targets with one deliberate fault each.

`faulty_targets.Wrong` is the reference target with the fault `Wrong`, and `Wrong_cuda` is the cuda
target with it. Faults that `harm` tensors need a target whose launchers take tensors.
"""

import functools
import os
from pathlib import Path

from faulty_targets import five_failures, launches, miscompiles
from faulty_targets.fault import Fault
from polyfuse.core.plugins import registry

_FAULTS = {
    name: value
    for module in (miscompiles, launches, five_failures)
    for name, value in vars(module).items()
    if isinstance(value, type) and issubclass(value, Fault)
}
# The faults that the conformance suite must catch, each with a quick case that does.
CAUGHT_BY = {name: vars(x)["caught_by"] for name, x in _FAULTS.items() if "caught_by" in vars(x)}
_INSTALLED = {
    "wrong": "Wrong",
    "crashing": "Crashing",
    "later": "CrashingLater",
    "candidate": "CrashingCandidate",
}


@functools.cache
def __getattr__(name):
    fault, _, base = name.partition("_")
    if fault not in _FAULTS:
        raise AttributeError(name)
    real = registry.plugin(base or "reference").target_class
    return type(name, (_FAULTS[fault], real), {"__module__": __name__})


def installed(folder, **others):
    """Variables for a process in which the usual faulty targets, and `others`, are plugins."""
    record = folder / "site" / "faulty-1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    lines = [f"{name} = {__name__}:{fault}\n" for name, fault in (_INSTALLED | others).items()]
    (record / "entry_points.txt").write_text("".join(["[polyfuse.targets]\n", *lines]))
    path = str(record.parent), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")
    return {"PYTHONPATH": os.pathsep.join(filter(None, path))}

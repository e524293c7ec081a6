"""Run the cases that test_warm.py has written to a folder, and print what happened in each."""

import contextlib
import copy
import importlib
import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import polyfuse
from polyfuse.core.capture import backend


def outcome(case, run, arguments):
    """All that one call does. The model's state is put back, so that eager can make the same."""
    model, train = case.model, getattr(case, "train", False)
    state = list(model.state_dict(keep_vars=True).values()) if hasattr(model, "train") else []
    before, arguments = [tensor.detach().clone() for tensor in state], copy.deepcopy(arguments)
    with torch.set_grad_enabled(train):
        results = pytree.tree_leaves(run(*arguments))
    if train:
        leaves = [x for x in (*state, *arguments) if x.requires_grad]
        for _ in range(2):
            results += torch.autograd.grad(results[0], leaves, results[0], retain_graph=True)
    results += [*arguments, *(x.clone() for x in state), *getattr(case, "observed", list)()]
    for tensor, old in zip(state, before, strict=True):
        tensor.data.copy_(old)
    return results


def check(case, fast):
    for arguments in case.calls:
        want = outcome(case, case.model, arguments)
        torch.testing.assert_close(outcome(case, fast, arguments), want, rtol=1e-2, atol=1e-5)


def run(name):
    torch.manual_seed(0)
    torch.compiler.reset()
    case = importlib.import_module(name)
    if (options := getattr(case, "options", {})) is None:
        fast = torch.compile(case.model, backend="polyfuse", options={"target": "reference"})
    else:
        fast = polyfuse.compile(case.model, **{"target": "reference", "strict": True, **options})
    compiles = mock.patch.object(backend, "compile_program", wraps=backend.compile_program)
    with getattr(case, "within", contextlib.nullcontext()), compiles as compile:
        check(case, fast)
        start = "cold" if compile.called else "warm"
        getattr(case, "then", list)()
        check(case, fast)
    return start


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    found = {}
    for path in sorted(Path(sys.argv[1]).glob("*.py")):
        try:
            found[path.stem] = run(path.stem)
        except Exception:
            found[path.stem] = traceback.format_exc()
    print(json.dumps(found))

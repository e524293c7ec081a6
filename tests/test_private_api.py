"""Torch's private API is used only in the adapter modules, so a new release is mended there."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = "polyfuse", "conformance/polyfuse_conformance", "plugins/example/polyfuse_example"
ADAPTERS = (
    "polyfuse/core/torch_internals",
    "polyfuse/targets/cpu/native.py",
    "polyfuse/targets/cuda/internals.py",
    "polyfuse/targets/xpu/internals.py",
    "conformance/polyfuse_conformance/torch_private.py",
)
USERS_PROGRAMS = "conformance/polyfuse_conformance/programs/cases"
# Python's own, Polyfuse's own, and C++ symbols.
NOT_TORCHS = re.compile(
    r"_(exit|getframe|current_frames|target|fields|make|replace|span|polyfuse_\w+|ZN\w+)"
)
# These look public, but belong to private classes or are undocumented.
HIDDEN = re.compile(r".*\.(node\.(expr|hint)|shape_env|fw_metadata|py_kernels|sycl_queue)")


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and not NOT_TORCHS.fullmatch(name)


def is_private_path(path):
    """An operator's name is no secret, whatever it starts with."""
    first, *rest = path.split(".")
    if first != "torch" or rest[:1] == ["ops"] or not all(map(str.isidentifier, rest)):
        return False
    return "experimental" in rest or any(map(is_private, rest))


def private_uses(source):
    """Types are not known here, so a private attribute counts unless the file itself defines it."""
    nodes = list(ast.walk(ast.parse(source)))
    own, owners = set(), {"self", "cls", "super()", "aten"}
    for node in nodes:
        match node:
            case ast.FunctionDef(name) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                own.add(name)
            case ast.Assign([ast.Name(name)], ast.Attribute(ast.Attribute(_, "ops"))):
                owners.add(name)

    def is_foreign(owner, name):
        text = ast.unparse(owner)
        is_exempt = name in own or text in owners or text.startswith("torch.ops")
        return is_private(name) and not is_exempt

    def is_use(node):
        match node:
            case ast.Import(names):
                return any(is_private_path(x.name) for x in names)
            case ast.ImportFrom(module, names):
                return any(is_private_path(f"{module}.{x.name}") for x in names)
            case ast.Attribute(owner, name):
                text = ast.unparse(node)
                return is_foreign(owner, name) or is_private_path(text) or HIDDEN.fullmatch(text)
            case ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(name), *_]
            ):
                return is_foreign(owner, name)
            case ast.Constant(str(text)):
                return is_private_path(text)
        return False

    return sorted({node.lineno for node in nodes if is_use(node)})


def test_only_the_adapters_use_private_names():
    assert all((ROOT / name).exists() for name in (*PACKAGES, *ADAPTERS))
    found = [
        f"{path.relative_to(ROOT)}:{line}"
        for package in PACKAGES
        for path in sorted((ROOT / package).rglob("*.py"))
        if not any(path.is_relative_to(ROOT / place) for place in (*ADAPTERS, USERS_PROGRAMS))
        for line in private_uses(path.read_text())
    ]
    assert not found, f"move these uses into one of {ADAPTERS}"


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._pytree import tree_map",
        "from torch.fx.experimental.symbolic_shapes import guard_or_false",
        "torch.fx.experimental.proxy_tensor.make_fx(f)",
        "torch._C.DispatchKey",
        "x.untyped_storage()._cdata",
        "aten.add.Tensor._schema",
        "getattr(x, '_version', 0)",
        "size.node.hint",
        "sys.modules.get('torch._dynamo')",
    ],
)
def test_each_way_to_a_private_name_is_seen(line):
    assert private_uses(f"aten._softmax, torch.ops._dtensor, torch.__version__\n{line}") == [2]

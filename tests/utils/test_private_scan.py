"""No module but zogx/_utils/torch_private.py uses a private name of torch's."""

import ast
import functools
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import zogx
from tests.utils.test_torch_private import SOURCE, Recorder

PACKAGE = Path(zogx.__file__).parent


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@functools.cache
def inherited_names():
    """The private attributes that a class of zogx's gets from its base class in torch."""
    module = nn.Linear(1, 1)
    instances = module, module.weight, torch.optim.SGD(module.parameters()), Recorder()
    return {name for instance in instances for name in dir(instance)}


@functools.cache
def optimizers_names():
    """What zogx's optimizers offer to their subclasses, and to the minimiser."""
    optimizer = zogx.optim.CMA([nn.Parameter(torch.ones(1))], sigma=1.0)
    return set(dir(optimizer)) - inherited_names()


def private_uses(source):
    """Imports of torch's private names, and private attributes that the file does not define.

    Types are not known here, so that counts a private attribute of any object of another file's.
    """
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}
    own |= {"_asdict", "_fields", "_replace", "_make", *dir(sys)}
    own |= optimizers_names()
    own.add("_no_split_modules")  # of transformers' models
    own.add("_config")  # of MuJoCo Playground's environments
    for node in nodes:
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for name in names:
            if name.split(".")[0] == "torch" and any(map(is_private, name.split("."))):
                yield node.lineno, name

        if isinstance(node, ast.Attribute):
            owner, name = ast.unparse(node.value), node.attr
        elif (
            isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr") and node.args[1:]
        ):
            owner, name = ast.unparse(node.args[0]), str(getattr(node.args[1], "value", ""))
        else:
            continue
        if not is_private(name):
            continue
        if owner == "self":
            is_torchs = name in inherited_names() and name not in assigned_on_self(nodes) | own
        else:
            is_own = name in assigned_on_self(nodes) | own and name not in inherited_names()
            is_torchs = owner.split(".")[0] == "torch" or not is_own
        if is_torchs:
            yield node.lineno, f"{owner}.{name}"


def assigned_on_self(nodes):
    stored = (n for n in nodes if isinstance(n, ast.Attribute) and type(n.ctx) is ast.Store)
    return {node.attr for node in stored if ast.unparse(node.value) == "self"}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._C import Graph",
        "from torch.utils import _pytree as trees",
        "torch._C._nn.gelu",
        "aten._softmax",
        "tensor._version",
        "module._parameters['weight']",
        "self._forward_hooks.clear()",
        "super()._call_impl()",
        "getattr(tensor, '_base', None)",
    ],
)
def test_the_scan_finds(source):
    assert list(private_uses(source))


def test_no_other_module_uses_a_private_name():
    found = [
        f"{path.relative_to(PACKAGE.parent)}:{line}: {name}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if path not in (SOURCE, PACKAGE / "control/exported.py")  # which runs without zogx
        for line, name in private_uses(path.read_text())
    ]
    assert not found, "move these to zogx/_utils/torch_private.py:\n" + "\n".join(found)

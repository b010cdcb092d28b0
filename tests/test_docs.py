"""The docstrings' examples run, links lead somewhere, and the public names are the listed ones."""

import doctest
import inspect
import re

import pytest
import torch

import zogx
from tests.helpers import PAGES, ROOT
from zogx.integrations import mujoco
from zogx.integrations.gymnasium import Rollouts
from zogx.integrations.lightning import ForwardOnly
from zogx.integrations.transformers import RewardTrainer, Trainer
from zogx.optim import Optimizer, Population

MODULES = [zogx, zogx.control, zogx.diff, zogx.hook, zogx.nn, zogx.optim]


def public():
    found = {getattr(module, name) for module in MODULES for name in module.__all__}
    found |= {Rollouts, ForwardOnly, RewardTrainer, Trainer, mujoco.simulator}
    for owner in (Optimizer, Population, zogx.nn.ZeroOrderGradientModule):
        found |= {v for name, v in vars(owner).items() if name[0] != "_" and inspect.isfunction(v)}
    return sorted((v for v in found if not inspect.ismodule(v)), key=lambda v: v.__qualname__)


@pytest.mark.parametrize("thing", public(), ids=lambda thing: thing.__qualname__)
def test_each_public_docstring_has_an_example_that_runs(thing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "zogx": zogx}
    test = doctest.DocTestParser().get_doctest(thing.__doc__, names, thing.__qualname__, None, None)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed
    listed = rf"(auto\w+:: \S+\.|:members:.* ){thing.__name__}\b"
    assert re.search(listed, (ROOT / "docs/api.md").read_text())


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name}: {file}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors, f"{page.name}: {file}#{anchor}"


def test_the_public_modules_list_their_names():
    """Other names there are submodules or another library's. A plain module may import helpers."""
    for module in MODULES:
        home = "zogx" if hasattr(module, "__path__") else module.__name__
        own = {
            name
            for name, value in vars(module).items()
            if name[0] != "_" and getattr(value, "__module__", "").startswith(home)
        }
        assert own - {"GradientTransformation"} <= set(module.__all__) <= set(vars(module))
    assert (ROOT / "zogx/py.typed").exists()

"""Lets pickles from earlier releases find the classes and functions that they name.

A pickle names each class by its module. So when a class or a public function moves, its old module
goes into the table here.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

# Maps each current module to the old modules whose contents it holds, without their "zogx.".
_OLD_MODULES = {
    "zogx": """
        _flat _noise _optim.calibrate _optim.replay _kernels.noise
        _autograd.function _autograd.settings _drivers.calibrate _drivers.replay _utilities.flat
    """,
    "zogx.backward_graph": "_backward_graph _utilities.backward_graph",
    "zogx.optim": """
        _optim.adam _optim.adaptive _optim.algorithms _optim.sgd _optim.zero_order _optim.scheduler
        _algorithms.adam _algorithms.cma _algorithms.lmma _algorithms.pgpe _algorithms.sep_cma
        _algorithms.sgd _algorithms.snes _algorithms.zero_order _optim.optimizer _members.population
    """,
    "zogx.optim.diagnostics": "_optim.stats _optim.diagnostics",
    "zogx.hook": "_hooks _utilities.hooks",
    "zogx.nn": "_autograd.fenchel_young _autograd.module",
    "zogx.estimators.settings": "_autograd.symmetry",
    "zogx.control.policy_checks": "_control.actor",  # it imports Actor too
    "zogx.control.kernel": "_control.compiled",
    "zogx.control.normalizer": "_control.normalizer",
    "zogx.control.rollouts": "_control.rollouts",
    "zogx.control.simulator": "_control.simulator _control.swingup",
    "zogx.control.environments": "integrations._environments",
    "zogx.language.guided": "_algorithms.guided",
    "zogx.language.layers": "_guide.layers",
    "zogx.language.recording": "_guide.recording",
    "zogx.language.finetune": "_cli.finetune.training",
    "zogx.search": "_optim.minimize _minimize.loop _minimize.search",
    "zogx.search.evolution": "_minimize.evolution",
    "zogx.search.plan": "_minimize.plan",
    "zogx.search.quasi_newton": "_minimize.quasi_newton",
    "zogx.search.space": "_minimize.space",
    # Parts of optimizers and modules that are gone. At most their attributes are read.
    None: """
        _optim.keeper _optim.options _optim.ranks _optim.scratch _resolution _search.resolution
    """,
}


class _Moved(ModuleType):
    def __init__(self, name: str, home: str | None) -> None:
        super().__init__(name)
        self._home = home

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self._home), name) if self._home else SimpleNamespace


for _home, _names in _OLD_MODULES.items():
    for _name in _names.split():
        sys.modules[f"zogx.{_name}"] = _Moved(f"zogx.{_name}", _home)

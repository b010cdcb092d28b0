"""A module that release 0.2.0 pickled gives the gradient that it gave then. Never regenerate it."""

import torch

from tests import released
from tests.helpers import ROOT, assert_bits


def test_a_pickled_module_gives_the_same_gradient():
    saved = torch.load(ROOT / "tests/fixtures/0.2.0/module.pickle.pt", weights_only=False)
    assert saved["gradient"].all()
    assert_bits(released.gradient_of(saved["module"]), saved["gradient"])

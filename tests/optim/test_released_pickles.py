"""Objects that release 0.3.0 pickled open, and go on as they did. Never regenerate them."""

import pytest
import torch

from tests.released_0_3 import FOLDER, PICKLED, READS_PYTREES


def stored(file):
    return torch.load(FOLDER / "pickles" / file, weights_only=False)


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickle_gives_what_it_gave(name):
    if name in ("rollouts", "gymnasium") and not READS_PYTREES:
        pytest.skip("a later torch pickled its pytrees")
    if name == "gymnasium":
        pytest.importorskip("gymnasium")
    saved = stored(f"{name}.pt")
    found = PICKLED[name][1](saved["value"])
    torch.testing.assert_close(found, saved["result"], rtol=1e-5, atol=1e-5)


def test_a_runs_training_arguments_open():
    transformers = pytest.importorskip("transformers")
    arguments = stored("training_args.bin")
    assert isinstance(arguments, transformers.TrainingArguments) and arguments.max_steps == 2

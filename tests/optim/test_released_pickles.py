"""Objects that a release pickled open, and go on as they did. Never regenerate them."""

import pytest
import torch

from tests import released_0_3, released_0_4

RELEASES = {release.FOLDER.name: release for release in (released_0_3, released_0_4)}


def stored(version, file):
    return torch.load(RELEASES[version].FOLDER / "pickles" / file, weights_only=False)


@pytest.mark.parametrize(
    ("version", "name"), [(v, n) for v in RELEASES for n in RELEASES[v].PICKLED]
)
def test_a_pickle_gives_what_it_gave(version, name):
    if name.startswith(("rollouts", "gymnasium")) and not released_0_3.READS_PYTREES:
        pytest.skip("a later torch pickled its pytrees")
    if name == "gymnasium":
        pytest.importorskip("gymnasium")
    saved = stored(version, f"{name}.pt")
    found = RELEASES[version].PICKLED[name][1](saved["value"])
    torch.testing.assert_close(found, saved["result"], rtol=1e-5, atol=1e-5)


def test_a_runs_training_arguments_open():
    transformers = pytest.importorskip("transformers")
    arguments = stored("0.3.0", "training_args.bin")
    assert isinstance(arguments, transformers.TrainingArguments) and arguments.max_steps == 2

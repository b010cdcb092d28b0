"""The private names of transformers that the trainers rely on. A change fails here by name."""

import inspect
import re

import pytest

from tests import tiny
from tests.tiny import transformers

pytest.importorskip("accelerate")
from zogx.language import command_trainers, finetune
from zogx.language.trainer import TRANSFORMERS_PRIVATE

# What zogx passes to each method, or takes in its override, by position.
ARGUMENTS = {
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_best_model": [],
    "_issue_warnings_after_load": ["load_result"],
    "_prepare_inputs": ["inputs"],
    "_save_checkpoint": ["model", "trial"],
    "save_model": ["output_dir", "_internal_call"],
}


@pytest.mark.parametrize("name", [*TRANSFORMERS_PRIVATE, "save_model"])
def test_transformers_still_has_the_method(name):
    changed = f"transformers {transformers.__version__} has changed Trainer.{name}"
    assert hasattr(transformers.Trainer, name), changed
    parameters = inspect.signature(getattr(transformers.Trainer, name)).parameters
    assert list(parameters)[1:] == ARGUMENTS[name], changed
    assert f"self.{name}(" in inspect.getsource(transformers.Trainer), f"{changed}: it is not used"


def test_a_model_still_names_its_blocks():
    assert list(tiny.model()._no_split_modules) == ["LlamaDecoderLayer"]


def test_the_list_has_each_private_name_that_the_trainers_share_with_transformers(tmp_path):
    """This also finds a name of zogx's that a new transformers has come to use."""
    classes = {*command_trainers.Supervised.__mro__, *command_trainers.Rewarded.__mro__}
    sources = [inspect.getsource(c) for c in classes if c.__module__.startswith("zogx.")]
    used = set(re.findall(r"(?:def |self\.|super\(\)\.)(_[a-z]\w*)", "".join(sources)))
    args = finetune.OnOneDevice(tmp_path, use_cpu=True, report_to="none")
    assert used & set(dir(transformers.Trainer(tiny.model(), args))) == set(TRANSFORMERS_PRIVATE)

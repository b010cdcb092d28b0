"""How a transformers model is sharded and saved. One rank is enough for most of these."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from tests import tiny
from tests.helpers import ROOT, assert_bits, torchrun
from tests.language.test_transformers import ROWS, InOrder, arguments
from tests.tiny import transformers
from zogx.language import sharding, trainer

load_file = pytest.importorskip("safetensors.torch").load_file
pytestmark = pytest.mark.usefixtures("one_rank")
CPU, TOKENS = torch.device("cpu"), torch.tensor([[3, 4, 5]])


@pytest.mark.parametrize("names_its_blocks", [True, False])
def test_a_masked_model_keeps_its_tied_embedding_in_the_root(names_its_blocks):
    model = tiny.model("bert").eval()
    expected = model(TOKENS).logits
    if not names_its_blocks:
        model._no_split_modules = None
    sharding.shard(model, CPU)
    units = [m for m in model.modules() if isinstance(m, dist.fsdp.FSDPModule)]
    assert units == [model, *model.bert.encoder.layer]
    assert torch.equal(model(TOKENS).logits, expected)


def test_a_model_without_blocks_is_refused():
    with pytest.raises(ValueError, match="no stack of layers"):
        sharding.shard(torch.nn.Linear(2, 2), CPU)
    with pytest.raises(ValueError, match="no blocks of the classes"):
        sharding.shard(tiny.model(), CPU, ["Blok"])


def test_the_saved_config_describes_the_model_as_it_is(tmp_path):
    tiny.model("gpt2", torch.bfloat16).save_pretrained(tmp_path / "base")
    auto = transformers.AutoModelForSequenceClassification
    sharding.shard(model := auto.from_pretrained(tmp_path / "base").float(), CPU)
    sharding.save_pretrained(model, tmp_path / "saved")
    loaded = auto.from_pretrained(tmp_path / "saved")
    assert loaded.dtype == torch.float32
    assert loaded.config.architectures == ["GPT2ForSequenceClassification"]


@pytest.mark.parametrize("kind", ["bert", "mixtral"])
def test_tied_weights_and_experts_are_saved_as_without_shards(tmp_path, kind):
    (model := tiny.model(kind)).save_pretrained(tmp_path / "plain")
    sharding.shard(model, CPU)
    sharding.save_pretrained(model, tmp_path / "sharded")
    found, expected = (load_file(tmp_path / f"{n}/model.safetensors") for n in ("sharded", "plain"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_plain_module_is_saved_as_its_state_dict(tmp_path):
    model = torch.nn.Linear(2, 3)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    sharding.save_pretrained(dist.fsdp.fully_shard(model), tmp_path / "new")
    found = load_file(tmp_path / "new/model.safetensors")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_checkpoint_has_buffers_and_layers_that_are_frozen_by_now(tmp_path):
    model, fresh = tiny.model(), tiny.model()
    for each in (model, fresh):
        each.register_buffer("count", torch.tensor([float(each is model)]))
    model.lm_head.weight.requires_grad_(False).add_(1)
    expected = [tensor.clone() for tensor in model.state_dict().values()]
    sharding.shard(model, CPU)
    sharding.save_checkpoint(model, {"state": {}}, tmp_path)
    sharding.load_weights(fresh, tmp_path)
    assert_bits(list(fresh.state_dict().values()), expected)


class Marks:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_plain_values_load_from_shards_and_no_pickle_runs(tmp_path):
    dcp.save({"value": 3}, checkpoint_id=tmp_path / "plain")
    sharding.load_safely(places := {"value": 0}, tmp_path / "plain")
    assert places == {"value": 3}
    dcp.save({"value": Marks(tmp_path / "ran")}, checkpoint_id=tmp_path / "sent")
    with pytest.raises(dcp.CheckpointException, match="Weights only load failed"):
        sharding.load_safely(places, tmp_path / "sent")
    assert not (tmp_path / "ran").exists()


def test_sharing_weights_writes_only_those_that_differ():
    model = torch.nn.Linear(2, 3)
    version = model.weight._version
    with mock.patch.object(dist, "broadcast", lambda x, _: x.add_(x.ndim == 1)):
        expected = model.bias + 1
        trainer._share_first_ranks_weights(model, CPU)
    assert model.weight._version == version and torch.equal(model.bias, expected)


def test_the_best_model_cannot_be_loaded_without_its_shards(tmp_path):
    options = {"load_best_model_at_end": True, "save_only_model": True, "eval_strategy": "steps"}
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, **options)
    sharding.shard(model := tiny.model(), CPU)
    with pytest.raises(ValueError, match="needs save_only_model=False"):
        trainer.Trainer(model, args, eval_dataset=[{}])


def test_a_sharded_run_resumes_and_saves_the_model_of_a_run_without_shards(device, tmp_path):
    def saved(name, shards, resume=None):
        model = tiny.model("gpt2")
        if shards:
            sharding.shard(model, device)
        args = arguments(tmp_path / name, device=device, save_strategy="steps", save_steps=3)
        keywords = {"sigma": 0.01, "momentum": 0.5, "memory": "inference" if shards else "copy"}
        trainer = InOrder(model, args, train_dataset=ROWS, zogx_args=keywords)
        trainer.train(resume)
        trainer.save_model()
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        return list(loaded.parameters())

    expected, checkpoint = saved("plain", False), tmp_path / "sharded/checkpoint-3"
    assert not torch.equal(expected[0], next(tiny.model("gpt2").parameters()))
    assert_bits(saved("sharded", True), expected)
    assert sharding.has_shards(checkpoint)
    assert_bits(saved("resumed", True, str(checkpoint)), expected)


SHARDED_BY_TRANSFORMERS = """
import datetime, sys, torch.distributed as dist, transformers
from transformers.distributed import DistributedConfig
from zogx.language import sharding
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
config = DistributedConfig(fsdp_size=2)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], distributed_config=config)
sharding.save_pretrained(model, sys.argv[2])
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_model_that_transformers_has_sharded_is_saved_by_all_ranks(tmp_path):
    (script := tmp_path / "save.py").write_text(SHARDED_BY_TRANSFORMERS)
    torchrun(2, script, tiny.folder(tmp_path / "base"), tmp_path / "saved", PYTHONPATH=str(ROOT))
    found, expected = (load_file(tmp_path / f"{n}/model.safetensors") for n in ("saved", "base"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

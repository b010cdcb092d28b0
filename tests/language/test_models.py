"""Guided on transformers' architectures, with and without LoRA."""

import copy

import pytest
import torch

from tests import tiny
from tests.helpers import assert_bits, snapshot
from tests.tiny import transformers
from zogx.optim import Guided

TOKENS = torch.randint(3, 40, (4, 12), generator=torch.Generator().manual_seed(0))
LLAMA = "self_attn.o_proj", "mlp.down_proj"


def losses(model, steps=30, **keywords):
    optimizer, tokens = Guided(model.eval(), seed=0, **keywords), TOKENS.to(model.device)
    return [optimizer.step(lambda: model(tokens, labels=tokens).loss).item() for _ in range(steps)]


def with_lora(model, rank=8, **keywords):
    peft = pytest.importorskip("peft")
    keywords = {"target_modules": "all-linear", "lora_alpha": 2 * rank, **keywords}
    transposed = isinstance(model, transformers.GPT2LMHeadModel)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=rank, fan_in_fan_out=transposed, **keywords)
    )


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("gpt2", ("attn.c_proj", "mlp.c_proj")),
        ("gpt_neox", ("attention.dense", "mlp.dense_4h_to_h")),
        *((kind, LLAMA) for kind in ("llama", "qwen2", "qwen3", "gemma2", "gemma3_text")),
        ("mixtral", ("self_attn.o_proj",)),
        ("qwen2_moe", ("self_attn.o_proj", "mlp.shared_expert.down_proj")),
        ("bert", ("attention.output.dense", "output.dense")),
    ],
)
def test_the_upper_layers_that_add_to_the_stream_are_found_and_learn(device, kind, names):
    model = tiny.model(kind).to(device)
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    found = losses(model)
    moved = [name for name, p in model.named_parameters() if not torch.equal(p, before[name])]
    assert [name.partition(".1.")[2] for name in moved] == [f"{name}.weight" for name in names]
    assert found[-1] < found[0] - 0.3


def test_an_encoder_decoder_trains_its_decoder():
    sizes = {"vocab_size": 64, "d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2}
    config = transformers.T5Config(num_heads=2, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    before, found = snapshot(model.encoder.parameters()), losses(model)
    assert found[-1] < found[0] - 0.3
    assert_bits(list(model.encoder.parameters()), before)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_adapters_of_full_rank_take_the_steps_of_the_matrices_themselves(device, kind):
    plain = tiny.model(kind, torch.float64).to(device)
    adapted = with_lora(copy.deepcopy(plain), 64).double()
    assert losses(adapted, 4, lr=0.05) == pytest.approx(losses(plain, 4, lr=0.05), rel=1e-6)
    merged = list(adapted.merge_and_unload().parameters())
    torch.testing.assert_close(merged, list(plain.parameters()), rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rank", [None, 4])
def test_it_learns_in_each_dtype_and_at_low_rank(device, dtype, rank):
    model = tiny.model(dtype=dtype).to(device)
    found = losses(with_lora(model, rank).to(dtype) if rank else model)
    assert found[-1] < found[0] - 0.3


def test_autocast_and_a_compiled_model_take_nearly_the_plain_steps(device):
    plain = losses(tiny.model().to(device), 5, lr=0.05)
    with torch.autocast(device.type, torch.bfloat16):
        assert losses(tiny.model().to(device), 5, lr=0.05) == pytest.approx(plain, abs=0.02)
    compiled = torch.compile(tiny.model().to(device), backend="eager")
    assert losses(compiled, 5, lr=0.05) == plain


def test_gradient_checkpointing_and_inputs_that_need_gradients_change_nothing():
    (model := tiny.model()).gradient_checkpointing_enable()
    model.enable_input_require_grads()
    assert losses(model, 3) == losses(tiny.model(), 3)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"target_modules": ["q_proj", "v_proj"]}, "target_modules='all-linear'"),
        ({"use_dora": True}, "neither merged nor DoRA"),
    ],
)
def test_adapters_that_do_not_suit_are_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        Guided(with_lora(tiny.model(), **keywords))

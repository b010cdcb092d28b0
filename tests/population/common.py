import pytest
import torch
from torch.utils._pytree import tree_map

import zogx

each_rank = pytest.mark.parametrize("rank", [None, 1, 3])
SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}


def population_of(model, rank=None, **keywords):
    params = model.parameters() if hasattr(model, "parameters") else model
    keywords = {"sigma": 0.05, "num_samples": 2, "seed": 1, "low_rank": rank, **keywords}
    return zogx.optim.SGD(params, 0.1, **keywords).ask()


def one_by_one(population, run, members, join=torch.stack):
    outputs = []
    for i in members:
        with population.member(i), torch.no_grad():
            outputs.append(run(i))
    return tree_map(lambda *rows: join(rows), *outputs)


def language_model(name):
    import transformers

    if name == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES))
    if name == "roberta":
        config = transformers.RobertaConfig(intermediate_size=24, **SIZES)
        return transformers.RobertaForMaskedLM(config)
    config = transformers.LlamaConfig(intermediate_size=24, num_key_value_heads=1, **SIZES)
    model = transformers.LlamaForCausalLM(config)
    if name == "llama":
        return model
    import peft

    lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, lora)

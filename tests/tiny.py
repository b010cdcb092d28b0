"""Language models and a tokenizer that are made on the spot, so that nothing is downloaded."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
CHAT = (
    "{% for m in messages %}<s>{{ m.role + '\n' + m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def tokenizer(chat=False, masked=False):
    """A token for each byte. `chat` is True for a plain chat template, or another one."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    symbols = ["<s>", "</s>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if masked:
        ends = [("<s>", 0), ("</s>", 1)]
        core.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        mask_token="<mask>",
        chat_template=CHAT if chat is True else chat or None,
    )


def model(kind="llama", dtype=torch.float32, layers=2):
    torch.manual_seed(0)
    sizes = {"vocab_size": 259, "hidden_size": 64, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": 256}
    sizes |= {"bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.1}
    if kind != "gpt2":
        sizes["intermediate_size"] = 64
    if kind.startswith(("gemma", "qwen", "mixtral")):
        sizes |= {"num_key_value_heads": 2, "head_dim": 16}
    if kind == "gemma2":
        sizes["final_logit_softcapping"] = 2.0
    if kind == "mixtral":
        sizes["num_local_experts"] = 4
    if kind.endswith("_moe"):
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        sizes["shared_expert_intermediate_size"] = 32
    auto = (
        transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    )
    return auto.from_config(transformers.AutoConfig.for_model(kind, **sizes)).to(dtype)


def folder(path, kind="llama", chat=False, layers=2):
    model(kind, layers=layers).save_pretrained(path)
    tokenizer(chat, kind == "bert").save_pretrained(path)
    return path

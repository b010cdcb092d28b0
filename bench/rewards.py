"""A step of `RewardTrainer`, and its generation, on Llamas with random weights in bf16."""

from __future__ import annotations

import contextlib
import io
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from bench import llama
from bench.harness import Case, Config, Run, Setup, Shared

GENERATE = "generate()"
SMOL = llama.Shape(30, 9, 3, 64, 1536, 49152, tied=True)
PROMPTS, SAMPLES = 8, 8
END = 1  # the token that ends a completion


def _tokenizer(model: Any) -> Any:
    import tokenizers
    import transformers

    words = {str(token): token for token in range(model.config.vocab_size)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=str(END))


def _prompts(model: Any, count: int, length: int) -> torch.Tensor:
    return torch.randint(END + 1, model.config.vocab_size, (count, max(length, 2)))


def _generate(model: Any, prompts: torch.Tensor, new_tokens: int, **options: Any) -> Run:
    ids = prompts.to(model.device)
    options |= {"attention_mask": torch.ones_like(ids), "eos_token_id": END, "pad_token_id": END}
    return lambda: model.generate(ids, max_new_tokens=new_tokens, use_cache=True, **options)


def step(model_of: Setup, length: int, new_tokens: int, config: Config) -> Run:
    """Each run calls `train` for one step, which adds its set-up. Only the first calibrates."""
    import transformers

    from zogx.integrations.transformers import RewardTrainer

    model: Any = model_of(config)
    prompts = _prompts(model, PROMPTS, config.size(length)).tolist()
    options: dict[str, Any] = {"max_steps": 1, "per_device_train_batch_size": PROMPTS}
    options |= {"disable_tqdm": True, "use_cpu": config.device.type == "cpu", "save_strategy": "no"}
    trainer = RewardTrainer(
        model,
        transformers.TrainingArguments(tempfile.gettempdir(), **options),
        reward_funcs=lambda completion_ids: [sum(ids) % 7 for ids in completion_ids],
        train_dataset=[{"prompt": "unused", "prompt_ids": ids} for ids in prompts],
        max_new_tokens=config.size(new_tokens),
        processing_class=_tokenizer(model),
    )

    def run() -> None:
        with contextlib.redirect_stdout(io.StringIO()) as said:
            trainer.train()
        if "one member at a time" in said.getvalue():
            raise RuntimeError("the members did not run side by side")

    return run


def sampling(model_of: Setup, length: int, new_tokens: int, config: Config) -> Run:
    """Samples as many completions as a step does, and learns nothing."""
    model: Any = model_of(config)
    prompts = _prompts(model, PROMPTS, config.size(length))
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": SAMPLES}
    return _generate(model, prompts, config.size(new_tokens), **options)


def one_is_long(is_ours: bool, config: Config) -> Run:
    """One of 32 prompts has completions of 128 tokens, and the others have 8."""
    from zogx.language.generation import Generator

    model: Any = llama.build(SMOL, config)
    model.generation_config.eos_token_id = END

    def count_down(_: Any, args: Any, kwargs: Any, output: Any) -> None:
        output.logits[:, -1].scatter_(1, (kwargs["input_ids"][:, -1:] - 1).clamp(min=0), 1e4)

    model.register_forward_hook(count_down, with_kwargs=True)
    prompts, longest = _prompts(model, 32, config.size(16)), config.size(128)
    prompts[:, -1], prompts[0, -1] = END + config.size(8), END + longest
    prompts = prompts.repeat(4, 1)
    if not is_ours:
        return _generate(model, prompts, longest, do_sample=False)
    return partial(
        Generator(model, _tokenizer(model), longest).all, prompts.tolist(), config.device
    )


def step_case(name: str, model_of: Any, length: int, new_tokens: int, **options: Any) -> Case:
    ours, peer = (partial(run, model_of, length, new_tokens) for run in (step, sampling))
    title = f"Llama {name} reward step, {PROMPTS} prompts of {length} + {new_tokens} tokens"
    return Case(title, ours, {GENERATE: peer}, weigh=True, rounds=2, **options)


def cases(gpu: bool) -> Iterator[Case]:
    if gpu:
        large = Shared(partial(llama.build, llama.SHAPES["7B"]))
        yield step_case("7B", large.get, 128, 32, shared=large, in_check=True)
    yield step_case("135M", partial(llama.build, SMOL), 48, 16)
    ours, peer = partial(one_is_long, True), partial(one_is_long, False)
    name = "Llama 135M, 128 completions of which 4 are long"
    yield Case(name, ours, {GENERATE: peer}, {GENERATE: 3}, rounds=2)

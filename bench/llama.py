"""One fine-tuning step in bf16 on Llamas with random weights, for a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import zogx
from bench.harness import Case, Config, Run, Setup, Shared
from bench.language import BARE, LR, MEZO, SIGMA, Closure, step, two_passes
from bench.peers.mezo import mezo


class Shape(NamedTuple):
    layers: int
    heads: int
    key_value_heads: int
    head_width: int
    inner_width: int
    vocabulary: int = 32_000
    tied: bool = False


ONE_PASS = "a forward pass"
SHAPES = {"1B": Shape(22, 32, 4, 64, 5632), "7B": Shape(32, 32, 32, 128, 11008)}


def build(shape: Shape, config: Config, dtype: torch.dtype = torch.bfloat16) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    key_value_heads = config.size(shape.key_value_heads)
    heads = key_value_heads * (shape.heads // shape.key_value_heads)
    architecture = transformers.LlamaConfig(
        vocab_size=max(config.size(shape.vocabulary), 16),
        num_hidden_layers=config.size(shape.layers),
        hidden_size=heads * shape.head_width,
        intermediate_size=config.size(shape.inner_width),
        num_attention_heads=heads,
        num_key_value_heads=key_value_heads,
        use_cache=False,
        tie_word_embeddings=shape.tied,
    )
    with config.device:
        model = transformers.AutoModelForCausalLM.from_config(architecture, dtype=dtype)
    return model.eval()


def on_model(make: Callable[[nn.Module, Closure], Run], llama: Shared, length: int) -> Setup:
    def setup(config: Config) -> Run:
        model = llama.get(config)
        shape = 1, max(config.size(length), 2)
        tokens = torch.randint(model.config.vocab_size, shape, device=config.device)
        take_step = make(model, lambda: model(tokens, labels=tokens).loss)

        def run() -> None:
            if not math.isfinite(loss := float(take_step())):
                raise FloatingPointError(f"the loss is {loss}")

        return run

    return setup


def guided(model: nn.Module, closure: Closure) -> Run:
    """At a small rate, so that the one batch is not learnt by heart while it is timed."""
    optimizer = zogx.optim.Guided(model, 1e-4)
    return lambda: optimizer.step(closure)


def one_pass(_: nn.Module, closure: Closure) -> Run:
    return torch.no_grad()(closure)


def cases(gpu: bool) -> Iterator[Case]:
    if not gpu:
        return
    peers: dict[str, Callable[..., Run]] = {
        MEZO: partial(mezo, lr=LR, sigma=SIGMA),
        BARE: two_passes,
    }
    for size, shape in SHAPES.items():
        llama = Shared(partial(build, shape))
        for length in (512, 2048):
            for memory in ("copy", "inference"):
                is_main = (size, length, memory) == ("7B", 2048, "inference")
                yield Case(
                    f"Llama {size} step, {length:,} tokens, {memory}",
                    on_model(partial(step, memory=memory), llama, length),
                    {name: on_model(make, llama, length) for name, make in peers.items()},
                    {BARE: 1 / 1.5, MEZO: 1} if is_main else {},
                    weigh=True,
                    rounds=5,
                    shared=llama,
                    in_check=True,
                )
            if size == "7B":
                peers_of_guided = {ONE_PASS: on_model(one_pass, llama, length)}
                yield Case(
                    f"Llama {size} guided step, {length:,} tokens",
                    on_model(guided, llama, length),
                    peers_of_guided,
                    {ONE_PASS: 1 / 1.5},
                    weigh=True,
                    rounds=5,
                    shared=llama,
                    in_check=True,
                )

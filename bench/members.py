"""Many members in one batch, and the host's time in a step on a deep and narrow model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import zogx
from bench import llama
from bench.harness import Case, Config, Run, Setup, Shared
from bench.language import BARE, step, two_passes

NARROW = llama.Shape(32, 4, 4, 16, 172, vocabulary=1000)  # its arithmetic takes next to no time
SMOL = llama.Shape(30, 9, 3, 64, 1536, vocabulary=49152, tied=True)  # SmolLM2-135M
PLAIN = "a plain batch"
Work = Callable[[], Any]


def in_members(model: nn.Module, work: Work, members: int, rows: int = 1) -> Run:
    """Each run draws its factors anew."""
    settings: dict[str, Any] = {"sigma": 1e-3, "num_samples": members // 2, "low_rank": 1}
    optimizer = zogx.optim.SGD(model.parameters(), 0.1, **settings)

    def run() -> None:
        with optimizer.ask().members(rows=rows):
            work()

    return run


def plainly(_: nn.Module, work: Work) -> Run:
    return torch.no_grad()(work)


def on_mlp(make: Callable[[nn.Module, Tensor], Run]) -> Setup:
    def setup(config: Config) -> Run:
        width = config.size(1024)
        layers = nn.Linear(256, width), nn.Linear(width, width), nn.Linear(width, 16)
        model = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
        return make(model.to(config.device), torch.randn(256, 256, device=config.device))

    return setup


def on_tokens(make: Callable[[nn.Module, Work], Run], shared: Shared, rows: int) -> Setup:
    def setup(config: Config) -> Run:
        model = shared.get(config)
        tokens = torch.randint(model.config.vocab_size, (rows, 8), device=config.device)
        return make(model, lambda: model(tokens).logits.mean())

    return setup


def on_prompts(make: Callable[[nn.Module, Work], Run], shared: Shared) -> Setup:
    def setup(config: Config) -> Run:
        model, count = shared.get(config), max(config.size(16), 2)
        prompts = torch.randint(model.config.vocab_size, (4, 16), device=config.device).repeat(8, 1)
        options = {"max_new_tokens": count, "min_new_tokens": count, "use_cache": True}
        options |= {"attention_mask": torch.ones_like(prompts), "pad_token_id": 0}  # type: ignore[dict-item]
        return make(model, lambda: model.generate(prompts, do_sample=False, **options))

    return setup


def rollout(by_hand: bool) -> Setup:
    """200 steps of a policy with 32 members, whose noise is drawn once."""

    def setup(config: Config) -> Run:
        policy = nn.Sequential(nn.Linear(17, 64), nn.LayerNorm(64), nn.Tanh())
        policy.extend([nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh(), nn.Linear(64, 6)])
        params = policy.to(config.device).parameters()
        population = zogx.optim.SGD(params, 0.1, sigma=0.1, num_samples=16).ask()
        observations = torch.randn(config.size(200), 32, 17, device=config.device).unbind()

        def with_members() -> None:
            with population.members():
                for observation in observations:
                    policy(observation)

        def with_bmm() -> None:
            stacks = [x.mT if x.ndim == 3 else x.unsqueeze(1) for x in population.stack()]
            for observation in observations:
                x = observation.unsqueeze(1)
                for matrix, bias, scale, shift in (stacks[:4], stacks[4:8]):
                    x = F.layer_norm(torch.baddbmm(bias, x, matrix), (64,))
                    x = torch.addcmul(shift, x, scale).tanh()
                torch.baddbmm(stacks[9], x, stacks[8]).squeeze(1)

        return with_bmm if by_hand else with_members

    return setup


def cases(gpu: bool) -> Iterator[Case]:
    narrow = Shared(partial(llama.build, NARROW, dtype=torch.float32))
    ours = on_tokens(partial(step, memory="inference"), narrow, 1)
    peers = {BARE: on_tokens(two_passes, narrow, 1)}
    name = "narrow Llama step, inference"
    yield Case(name, ours, peers, {BARE: 0.8}, threads=1, shared=narrow)

    ours = on_tokens(partial(in_members, members=4), narrow, 4)
    name, peers = "members, low_rank=1, narrow Llama x 4", {PLAIN: on_tokens(plainly, narrow, 4)}
    yield Case(name, ours, peers, {PLAIN: 0.7}, threads=1, shared=narrow)

    name, peers = "members, policy x 32", {"bmm by hand": rollout(by_hand=True)}
    yield Case(name, rollout(by_hand=False), peers, dict.fromkeys(peers, 0.8), threads=1)

    peers = {PLAIN: on_mlp(lambda model, x: plainly(model, lambda: model(x)))}
    ours = on_mlp(lambda model, x: in_members(model, lambda: model(x), 256))
    yield Case("members, low_rank=1, MLP x 256", ours, peers, {PLAIN: 0.85})

    shape, dtype = (llama.SHAPES["1B"], torch.bfloat16) if gpu else (SMOL, torch.float32)
    large = Shared(partial(llama.build, shape, dtype=dtype))
    ours = on_prompts(partial(in_members, members=8, rows=4), large)
    name = f"members, low_rank=1, generate() on {'1B' if gpu else '135M'} x 8"
    peers = {PLAIN: on_prompts(plainly, large)}
    yield Case(name, ours, peers, {PLAIN: 1 / 1.15}, rounds=3, shared=large, in_check=True)

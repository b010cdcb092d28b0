"""The recipe by which `RewardTrainer` learns: members score the model's own better samples.

The model samples several completions of each prompt. A completion that beats the others is a
*lesson*. Each pair of members scores one lesson by the log-probability of its tokens, in one pass
with no decoding. The pair's difference is the policy gradient along its direction, so no pair ties.

Tokens that all of a prompt's samples share cannot have decided the reward, and are not scored. Only
the matrices of the middle blocks move. In the other weights, the gradients of different prompts
agree less, and noise changes the model's other behaviour more.

The constants were chosen on held-out rows of three tasks, with SmolLM2-135M-Instruct.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zogx.language.encoding import UNSCORED
from zogx.language.generation import Prompts
from zogx.language.layers import blocks_of
from zogx.language.losses import Scorer
from zogx.optim import SGD
from zogx.optim.tuning import kinds_of

PAIRS, SAMPLES, TEMPERATURE = 64, 8, 0.7
_DEPTHS = 0.4, 0.8  # the trained blocks lie between these shares of the model's depth
_NOISE = 0.08  # how far a member's log-probabilities move, as a share of their spread
_WALK = 4.0  # how far a weight wanders in a run at a constant rate, in sigmas
# Calibration takes a few rounds of a few directions, on the ends of a few prompts.
_FIRST_SHARE, _ROUNDS, _PROBES, _PROBED_ROWS, _PROBED_TOKENS = 0.04, 3, 4, 8, 32


class Lesson(NamedTuple):
    """A prompt and a completion that the model should make likelier."""

    prompt: list[int]
    tokens: list[int]
    weights: list[float]  # for each of the tokens; the last is not 0

    def row(self) -> Tensor:
        """Returns the inputs and their targets, as a `Scorer` takes them."""
        targets = [t if weight else UNSCORED for t, weight in zip(self.tokens, self.weights)]
        unscored = [UNSCORED] * (len(self.prompt) - 1)
        return torch.tensor([self.prompt + self.tokens[:-1], unscored + targets])


def advantages(completions: Sequence[list[int]], rewards: Sequence[float]) -> list[list[float]]:
    """Returns how much each token of one prompt's samples raised the reward to be expected.

    That is the mean reward of the samples that agree up to and with the token, less that of those
    that agree before it. Once a sample is alone, any of its tokens may have made the difference,
    so the rest get the advantage of the one at which it parted.
    """
    found: list[list[float]] = [[] for _ in completions]
    groups = [list(range(len(completions)))]
    for at in range(max(map(len, completions))):
        branches: list[list[int]] = []
        for group in groups:
            by_token: dict[int, list[int]] = {}
            for i in group:
                if at < len(completions[i]):
                    by_token.setdefault(completions[i][at], []).append(i)
            for branch in by_token.values():
                # Exact means, so that equal rewards give exactly 0.
                rise = _mean(rewards, branch) - _mean(rewards, group) if branch != group else 0.0
                for i in branch:
                    found[i].append(found[i][-1] if len(group) == 1 and at else rise)
                branches.append(branch)
        groups = branches
    return found


def _mean(rewards: Sequence[float], indices: list[int]) -> float:
    return statistics.mean(rewards[i] for i in indices)


def lessons_of(
    prompt: Sequence[int], completions: Sequence[list[int]], rewards: Sequence[float]
) -> list[Lesson]:
    """Returns the samples of a prompt that beat their mean. A reward of NaN is left out."""
    scored = [pair for pair in zip(completions, rewards) if not math.isnan(pair[1])]
    if not scored:
        return []
    completions, rewards = zip(*scored)
    mean, lessons = statistics.mean(rewards), []
    for tokens, reward, weights in zip(completions, rewards, advantages(completions, rewards)):
        length = max((at + 1 for at, weight in enumerate(weights) if weight), default=0)
        if reward > mean and length:
            lessons.append(Lesson(list(prompt), tokens[:length], weights[:length]))
    return lessons


def shared_out(by_prompt: Sequence[Sequence[Lesson]], pairs: int) -> list[Lesson]:
    """Returns a lesson for each pair. The prompts take turns, and so do the lessons of each."""
    useful = [lessons for lessons in by_prompt if lessons]
    places = (divmod(pair, len(useful)) for pair in range(pairs if useful else 0))
    return [useful[prompt][turn % len(useful[prompt])] for turn, prompt in places]


def trained_matrices(model: nn.Module) -> dict[str, Tensor]:
    """Returns the matrices of the middle blocks, among the blocks that have any to train.

    If some are all 0, as LoRA's second factors are at first, it returns only those.
    """
    blocks: Any = blocks_of(model)
    blocks = [[p for p in b.parameters() if p.requires_grad and p.ndim == 2] for b in blocks]
    if not (blocks := [matrices for matrices in blocks if matrices]):
        raise ValueError(f"no block of this {type(model).__name__} has a matrix to train")
    middle = blocks[int(_DEPTHS[0] * len(blocks)) : math.ceil(_DEPTHS[1] * len(blocks))]
    matrices = [matrix for block in middle for matrix in block]
    chosen = set([matrix for matrix in matrices if not matrix.any()] or matrices)
    return {name: param for name, param in model.named_parameters() if param in chosen}


def calibrated_groups(
    matrices: Mapping[str, Tensor],
    scorer: Scorer,
    prompts: Prompts,
    pace: float,
    mean_of_ranks: Callable[[Tensor], Tensor],
) -> list[dict[str, Any]]:
    """Returns a parameter group for each kind of matrix, with a sigma in proportion to its size.

    The noise is scaled until it moves the log-probabilities of random tokens after the prompts by
    `_NOISE` of their spread. `pace` is the root of the pairs in a step over the steps in the run.
    """
    kinds = kinds_of(matrices)
    generator, vocabulary = torch.Generator().manual_seed(0), len(scorer.head.weight)
    rows = [torch.tensor(ids[-_PROBED_TOKENS:]).repeat(2, 1) for ids in prompts[:_PROBED_ROWS]]
    rows = [torch.cat([row, row], 1) if row.shape[1] == 1 else row for row in rows]  # for a spread
    for row in rows:
        row[1].random_(vocabulary, generator=generator)
    batch, share = scorer.collate(rows), _FIRST_SHARE
    with torch.no_grad():
        centre = scorer.tokens(batch)[0]
    torch.clear_autocast_cache()  # which would look like a view of the weights
    for seed in range(_ROUNDS):
        groups = [{"params": kind.params, "sigma": share * kind.scale} for kind in kinds]
        options: Any = {"num_samples": _PROBES, "low_rank": 1, "memory": "inference", "seed": seed}
        population, changes = SGD(groups, 0.0, sigma=1.0, **options).ask(), []
        for member in range(0, len(population), 2):
            with population.member(member), torch.no_grad():
                changes.append(scorer.tokens(batch)[0] - centre)
        noise = mean_of_ranks(torch.cat(changes).square().mean().sqrt() / centre.std()).item()
        if not 0 < noise < math.inf:
            raise ValueError(
                f"noise in {kinds[0].name} and its like changes the model's output by {noise};"
                " check that the model uses these weights, and that its logits are finite"
            )

        share *= _NOISE / noise
    return [
        {"params": kind.params, "sigma": sigma, "lr": _WALK * sigma**2 * pace}
        | {"kind": kind.name, "names": kind.names, "recipe": "scoring"}
        for kind in kinds
        for sigma in [share * kind.scale]
    ]


def scores(scorer: Scorer, lessons: Sequence[Lesson]) -> Tensor:
    """Returns the weighted log-probability of each lesson, from one pass over all of them."""
    losses = scorer.tokens(scorer.collate([lesson.row() for lesson in lessons]))[0]
    weights = [[weight for weight in lesson.weights if weight] for lesson in lessons]
    parts = losses.cpu().double().split(list(map(len, weights)))
    return torch.stack([-part @ part.new_tensor(own) for part, own in zip(parts, weights)])

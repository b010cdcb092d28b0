"""Chooses sigma: `calibrate` measures it and the rate, and `SigmaScheduler` changes it over a run.

Each step of SGD adds noise to the weights, so over a run they take a random walk. A *walk* here is
how far one weight gets that way. Higher rates learn more, but a longer walk wears down what the
model knows. `calibrate` looks for the longest walk that the model bears. A *kind* of parameter is
all those whose names differ only in their layer's number.

1. Noise on each kind of parameter shows how steeply the loss depends on it.
2. Each kind moves in proportion to the size of its weights. One that is much steeper than the
   median matrix, such as GPT-2's tied embedding, moves less, or it would drown out the others.
3. Mirrored pairs move all kinds together. Over a short distance, one side gains what the other
   loses, and further out both get worse. The walk ends where their mean has risen by `_BEND` times
   half their difference.
4. Sigma is a fixed share of the walk, or the least that the dtype resolves. The rate makes the
   run's steps walk that far.

The constants were chosen on held-out training rows, with distilgpt2, SmolLM2-135M and DistilBERT.
"""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zogx import guards
from zogx._utils import checks, shards
from zogx.directions import METHODS, Directions, Group, method_named
from zogx.kernels import draw_seed, step_seeds
from zogx.optim import inputs
from zogx.optim.diagnostics import coarsest
from zogx.population.evaluator import Draw
from zogx.population.inference import OnReadEvaluator
from zogx.population.sharded import InGathersEvaluator, reshard

# How far weights are moved, relative to their kind's scale.
_PROBE, _NUDGE = 0.05, 1e-3  # to measure the loss's slope, and its rounding
_FIRST_WALK, _IDLE_WALK = 0.1, 0.1  # the first guess, and the walk of a kind that has no effect yet
_WALKS = 1e-4, 0.35  # the least and the most
_PROBES, _PAIRS = 3, 10  # evaluations for each kind, and mirrored pairs for all kinds together

_LEEWAY = 1.5  # how much steeper than the median matrix a kind may be, as slopes are rough
_BEND = 1.3  # at the end of the walk, the loss's even part over its odd part
_SIGMAS_IN_A_WALK = 6
SHORTEST_RUN = 100  # steps; a shorter run gets the same rate, and so walks less far
_FASTEST_PACE = 0.5  # in walks a step; beyond it gradient descent itself may be unstable


class _Kind(NamedTuple):
    """The parameters whose names differ only in their layer's number."""

    name: str
    names: list[str]
    params: list[Tensor]
    size: float  # the root mean square, or 0

    @property
    def scale(self) -> float:
        """The unit in which this kind of weight's perturbation is measured."""
        return self.size or 1.0


def _without_layer_numbers(names: Iterable[str]) -> dict[str, str]:
    """Drops the layer's index from each name, so that one kind of weight has one name.

    A number is a layer's if it stands alone, or has many values: ln_1 and ln_2 keep theirs.
    """
    parts = {name: re.split(r"(\d+)", f".{name}.") for name in names}
    values: dict[tuple[Any, ...], set[str]] = {}
    for pieces in parts.values():
        for at in range(1, len(pieces), 2):
            values.setdefault((at, *pieces[::2]), set()).add(pieces[at])
    for pieces in parts.values():
        for at in range(1, len(pieces), 2):
            stands_alone = pieces[at - 1].endswith(".") and pieces[at + 1].startswith(".")
            if stands_alone or len(values[(at, *pieces[::2])]) > 4:
                pieces[at] = "*"
    return {name: "".join(pieces)[1:-1] for name, pieces in parts.items()}


def kinds_of(trained: Mapping[str, Tensor]) -> list[_Kind]:
    names: dict[str, list[str]] = {}
    for name, kind in _without_layer_numbers(trained).items():
        names.setdefault(kind, []).append(name)
    params: dict[str, list[Tensor]] = {kind: [trained[n] for n in names[kind]] for kind in names}
    return [_Kind(kind, names[kind], params[kind], _size(params[kind])) for kind in names]


def _size(params: list[Tensor]) -> float:
    """Estimates the root mean square from a sample of elements, alike on any number of threads."""
    values: list[float] = []
    for param in params:
        if param.numel():
            places = torch.arange(0, param.numel(), param.numel() // 2048 | 1, device=param.device)
            sample = shards.whole(param).detach()[torch.unravel_index(places, param.shape)]
            values += sample.flatten().tolist()
    return _rms(values) if values else 0.0


def _rms(values: Iterable[float]) -> float:
    return math.sqrt(statistics.fmean(value * value for value in values))


class _Probe:
    """Evaluates the closure with noise added to each kind, and never writes a weight."""

    def __init__(self, kinds: list[_Kind], closure: Callable[[], Any], seed: int) -> None:
        self._params = [param for kind in kinds for param in kind.params]
        groups = [inputs.checked_group({"params": kind.params}) for kind in kinds]
        self._groups = inputs.trained_groups(groups, lambda _: 0.0)
        self._closure, self._seed, self._count = closure, seed, 0
        is_sharded = shards.any_in(self._params)
        self._evaluator = InGathersEvaluator(lambda _: None) if is_sharded else OnReadEvaluator()
        self._evaluator.reset(self._params)
        self.dtypes, self.centre = self._evaluator.dtypes, 0.0
        (self.centre,) = self.changes([0.0] * len(kinds))
        if math.isinf(self.centre):
            raise ValueError("the closure's loss is not finite at the model's own weights; mend it")

    def changes(self, moves: Sequence[float], sides: int = 1) -> list[float]:
        """Returns how the loss changes along a new direction, on one side or two.

        `moves` has the size of each kind's noise. A loss that is not finite gives infinity.
        """
        self._count += 1
        seed = step_seeds(self._seed, self._count, 0)[0]
        directions = Directions(METHODS["antithetic"], seed, "rademacher")
        groups = [Group(g.params, g.leaves, move) for g, move in zip(self._groups, moves)]
        torch_seed = step_seeds(self._seed, 0, 0)[1]  # the same dropout in all evaluations
        draw = Draw(self._params, groups, directions, 2, range(sides), torch_seed)
        with guards.signals_deferred():
            try:
                losses = map(float, inputs.losses_of_members(self._closure, self._evaluator, draw))
            finally:
                self._evaluator.release()
        return [loss - self.centre if math.isfinite(loss) else math.inf for loss in losses]


def _typical_change(
    probe: _Probe, size: float, shares: list[float], count: int, name: str
) -> tuple[float, float]:
    """Returns the loss's typical change when each kind moves by `size` times its share.

    If the loss is not finite there, a smaller size is tried. The size used is the second result.
    """
    for tried in (size / 16**attempt for attempt in range(4)):
        moves = [tried * share for share in shares]
        if math.isfinite(change := _rms(probe.changes(moves)[0] for _ in range(count))):
            return change, tried
    raise ValueError(f"the loss is not finite once {name} moves a little; freeze it")


def _slope(probe: _Probe, kinds: list[_Kind], kind: _Kind) -> float:
    """Returns the loss's typical change for a unit of noise on this kind alone."""
    alone = [float(other is kind) for other in kinds]
    change, move = _typical_change(probe, _PROBE * kind.scale, alone, _PROBES, kind.name)
    return change / move


def _slopes(probe: _Probe, kinds: list[_Kind]) -> list[float]:
    """Measures the slope of the loss for each kind of weight.

    The two steepest are measured twice, since a low guess would let them drown out the rest.
    """
    slopes = [_slope(probe, kinds, kind) for kind in kinds]
    for i in sorted(range(len(kinds)), key=lambda i: slopes[i] * kinds[i].scale)[-2:]:
        slopes[i] = _rms([slopes[i], _slope(probe, kinds, kinds[i])])
    return slopes


def _shares(kinds: list[_Kind], slopes: list[float]) -> list[float]:
    """Returns how far each kind of weight moves, relative to the others.

    Each kind moves by its scale, or less if it would affect the loss more than matrices do.
    """
    effects = [(kind, slope * kind.scale) for kind, slope in zip(kinds, slopes) if slope]
    if not effects:
        raise ValueError(
            "the loss does not change when the parameters move. The closure has to run the model;"
            " and a loss that is made of steps needs a sigma of your own choice."
        )
    of_matrices = [effect for kind, effect in effects if kind.params[0].ndim > 1]
    most = _LEEWAY * statistics.median(of_matrices or [effect for _, effect in effects])
    return [
        kind.scale * min(most / (slope * kind.scale), 1.0) ** 1.25 if slope else 0.0
        for kind, slope in zip(kinds, slopes)
    ]


def _reach(probe: _Probe, shares: list[float], slope: float, noise: float) -> tuple[float, float]:
    """Returns how many shares the weights can move before the loss bends, and its slope per share.

    `slope` is what the kinds' own slopes predict, and `noise` is the rounding of the loss.
    """
    reach, seen = _FIRST_WALK, []
    predicted, bend = slope, 0.0
    for _ in range(_PAIRS):
        plus, minus = probe.changes([reach * share for share in shares], sides=2)
        if not math.isfinite(plus + minus):
            reach /= 3
            continue
        seen.append((reach, (plus - minus) / (2 * reach), (plus + minus) / (2 * reach**2)))
        near = [sample for sample in seen if reach / 2 <= sample[0] <= 2 * reach]
        slope = _rms([predicted, _rms(odd for _, odd, _ in near)])
        bend = max(statistics.fmean(even for _, _, even in near), 0.0)
        wanted = max(_BEND * slope / bend, math.sqrt(3 * noise / bend)) if bend else math.inf
        wanted = min(max(wanted, reach / 4, _WALKS[0]), 4 * reach, _WALKS[1])
        reach = wanted if len(near) > 3 else reach * (wanted / reach) ** 0.7
    return reach, max(slope, reach * bend / _BEND)


def calibrate(
    model: nn.Module,
    closure: Callable[[], Any],
    *,
    steps: int,
    num_samples: int = 1,
    method: str = "antithetic",
    seed: int | None = None,
) -> list[dict[str, Any]]:
    """Returns parameter groups for plain ``zogx.optim.SGD``, each with a ``sigma`` and an ``lr``.

    It measures how the loss responds to noise on each *kind* of parameter, which is a name without
    its layer number. That takes three calls of the closure for each kind and 29 more, without
    gradients and in inference memory. The weights and torch's random state stay as they are.

    Args:
        closure: Returns the loss of one batch, the same at each call, of the size to train on.
        steps: The length of the run. A longer one gets lower rates.
        num_samples, method: As the optimizer will have them.
        seed: By default it follows from the state of torch's generator.

    Returns:
        One group for each kind that is not frozen. It also has the ``kind``, and the ``names``.

    Example:
        >>> model, x = torch.nn.Linear(4, 1), torch.randn(32, 4)
        >>> def closure():
        ...     return (model(x) - x[:, :1]).square().mean()
        >>> groups = zogx.calibrate(model, closure, steps=300)
        >>> [group["kind"] for group in groups]
        ['weight', 'bias']
        >>> optimizer = zogx.optim.SGD(groups, lr=0, sigma=1)
        >>> losses = [optimizer.step(closure) for _ in range(300)]
        >>> bool(losses[-1] < losses[0] / 2)
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {checks.describe(model)}; pass the nn.Module itself")
    if not callable(closure):
        raise TypeError(
            f"closure is {checks.describe(closure)}; pass a function that gives the loss"
        )
    steps = max(checks.integer("steps", steps, 1), SHORTEST_RUN)
    pace = min(math.sqrt(checks.integer("num_samples", num_samples, 1, 24) / steps), _FASTEST_PACE)
    sees_level = method_named(method) == METHODS["naive"]
    if seed is None:
        seed = draw_seed(torch.default_generator.clone_state())
    seed = checks.integer("seed", seed, 0, 64)
    reshard(model.modules())
    inputs.checked_group({"params": list(model.parameters())})

    kinds = kinds_of({name: p for name, p in model.named_parameters() if p.requires_grad})
    probe = _Probe(kinds, closure, seed)
    slopes = _slopes(probe, kinds)
    shares = _shares(kinds, slopes)
    predicted = math.hypot(*(share * slope for share, slope in zip(shares, slopes)))
    noise, _ = _typical_change(probe, _NUDGE, shares, 2, "one of the parameters")
    reach, slope = _reach(probe, shares, predicted, noise)

    # A kind with no effect yet, such as LoRA's A, gets one as the others move.
    walks = [reach * share or _IDLE_WALK * (k.size or reach) for k, share in zip(kinds, shares)]
    least = [_least_sigma(kind, probe.dtypes) for kind in kinds]
    sigmas = [max(walk / _SIGMAS_IN_A_WALK, floor) for walk, floor in zip(walks, least)]
    spread = math.hypot(*(a * b for a, b in zip(sigmas, slopes))) * slope / predicted
    spread = math.hypot(spread, noise, probe.centre * sees_level)
    return [
        {"params": kind.params, "lr": walk * pace * sigma / spread, "sigma": sigma}
        | {"kind": kind.name, "names": kind.names}
        for kind, walk, sigma in zip(kinds, walks, sigmas)
    ]


def _least_sigma(kind: _Kind, dtypes: dict[Tensor, torch.dtype]) -> float:
    """Returns the least sigma that moves a weight of the usual size to another number."""
    limits = [torch.finfo(coarsest(param, dtypes)) for param in kind.params]
    return max(max(limit.eps * kind.size, limit.tiny) for limit in limits)


class SigmaScheduler:
    """Sets each group's sigma to its first value times ``fn(step)``, as ``LambdaLR`` sets ``lr``.

    Call ``step()`` after each of the optimizer's. The first values are kept in the groups, as
    ``"initial_sigma"``.

    Example:
        >>> optimizer = zogx.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1, sigma=0.5)
        >>> scheduler = zogx.optim.SigmaScheduler(optimizer, lambda step: 0.5**step)
        >>> scheduler.step()
        >>> scheduler.get_last_sigma()
        [0.25]
    """

    def __init__(self, optimizer: torch.optim.Optimizer, fn: Callable[[int], float]) -> None:
        groups = getattr(optimizer, "param_groups", [{}])
        if not all("sigma" in group for group in groups):
            raise TypeError(f"optimizer is {checks.describe(optimizer)}; pass one of zogx's")
        if any("sigma" in state for state in optimizer.state.values()):
            raise TypeError(
                f"{type(optimizer).__name__} adapts sigma itself; SigmaScheduler is for SGD, Adam"
                " and ZeroOrder"
            )
        if not callable(fn):
            raise TypeError(f"fn must be a function of the step, but is {checks.describe(fn)}")
        self.optimizer, self._fn = optimizer, fn
        self._go_to(0)

    def _go_to(self, step: int) -> None:
        factor = checks.positive(f"fn({step})", self._fn(step))
        groups = self.optimizer.param_groups
        first = [group.get("initial_sigma", group["sigma"]) for group in groups]
        sigmas = [checks.setting("sigma", float(x) * factor, or_zero=False) for x in first]
        for group, initial, sigma in zip(groups, first, sigmas):
            group.update(initial_sigma=initial, sigma=sigma)
        self.last_epoch = step

    def step(self) -> None:
        self._go_to(self.last_epoch + 1)

    def get_last_sigma(self) -> list[float]:
        return [group["sigma"] for group in self.optimizer.param_groups]

    get_last_lr = get_last_sigma  # the name under which trainers ask a scheduler for its values

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if set(state_dict) != {"last_epoch"}:
            raise ValueError(
                f"this state dict has the entries {list(state_dict)}; pass a SigmaScheduler's"
            )
        self._go_to(checks.integer("last_epoch", state_dict["last_epoch"]))

"""CMA-ES with diagonal decoding and negative weights."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx.directions import Group
from zogx.optim.inputs import Settings
from zogx.optim.strategy import (
    LARGEST_EXPONENT,
    Adapted,
    Flat,
    FlatState,
    Generation,
    Strategy,
    by_ranking,
)

_LARGEST_SIZE = 4096  # at this many elements, CMA's three matrices take 400 MB
_PATHS = "sigma_path", "correlation_path", "diagonal_path"
_LEAST_EIGENVALUE = 1e-14


class CMA(Strategy):
    """CMA-ES with a full covariance, for up to 4,096 elements. It has no learning rate to choose.

    The members are x + s D sqrt(C) z_i, with a step size s, a diagonal D and a correlation C. The
    better half moves x, as in :class:`SepCMA`. D and C grow along the better members' steps and
    shrink along the worse ones', each at its own rate. So it is as quick as ``SepCMA`` where the
    elements are independent, and learns any rotation where they are not.

    The state's ``sigma`` is s D. The first parameter group holds C in fp64, on the first
    parameter's device. A step also stores the population, and two more matrices of that size. The
    method is from Akimoto and Hansen 2020. The arguments are those of :class:`SNES`.

    Example:
        >>> x = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = zogx.optim.CMA([x], sigma=1.0, seed=0)
        >>> for _ in range(100):
        ...     loss = optimizer.step(lambda: x.sum() ** 2 + 1e4 * (x[0] - x[1]) ** 2)
        >>> bool(x.abs().max() < 1e-3)
        True
    """

    _name = "CMA"

    @staticmethod
    def _defaults(size: int) -> dict[str, Any]:
        check_size(size)
        return {"correlation": None}

    @staticmethod
    def _state_names(group: Settings) -> Sequence[str]:
        return "sigma", *_PATHS

    @classmethod
    def _flat_init(cls, sigma: Tensor) -> FlatState:
        return super()._flat_init(sigma) | _identity(len(sigma), sigma.device)

    @staticmethod
    def _flat_ask(generation: Generation) -> Generation:
        flat, state, members = generation.flat, generation.state, generation.members
        z = generation.noise(0, members, torch.float64)
        steps = (z @ state["root"]).mul_(state["sigma"])
        clipped = []
        if generation.bounds:  # the update must use the members' steps after clipping
            is_clipped = z.new_zeros(members, dtype=torch.bool)
            parts = steps.split(flat.sizes, 1)
            for leaf, param, part in zip(flat.leaves, map(Tensor.detach, flat.params), parts):
                if leaf in generation.bounds:
                    unclipped = part.reshape(members, *param.shape).to(param.device) + param
                    inside = generation.bounds[leaf].clip(unclipped.clone())
                    part.copy_((inside - param).view(part.shape))
                    is_clipped |= (inside != unclipped).view(part.shape).any(1).to(z.device)
            z = (steps / state["sigma"] @ state["inverse"]).renorm(2, 0, math.sqrt(flat.size) + 3)
            clipped = is_clipped.nonzero()[:, 0].tolist()
        return _Correlated(**vars(generation), z=z, steps=steps, clipped=clipped)

    @staticmethod
    def _flat_tell(generation: _Correlated, losses: list[float], settings: Settings) -> Adapted:
        by_rank = _constants(max(generation.flat.size, 1), len(losses)).weights
        signed = generation.with_failed(by_ranking(losses, by_rank))
        if len(set(losses)) == len(losses):
            positive = [max(weight, 0.0) for weight in signed]
        else:  # members that tie share their positive weights too
            positive = generation.with_failed(by_ranking(losses, [max(w, 0.0) for w in by_rank]))
        # A negative weight counts a step at full length, so clipped ones would ruin C.
        for member in generation.clipped:
            signed[member] = max(signed[member], 0.0)
        state = generation.state
        if generation.flat.dtype != torch.float64:
            state = state | {name: state[name].double() for name in ("sigma", *_PATHS)}
        return _adapted(state, generation.z, positive, signed, len(losses))

    def _flat_state(self, flat: Flat) -> FlatState:
        """Adds the correlation to the state. It is reset when the trained parameters change."""
        check_size(flat.size)
        group = self.param_groups[0]
        saved = group.get("correlation")
        if not saved or saved["leaves"] != flat.leaves or len(saved["root"]) != flat.size:
            saved = {**_identity(flat.size, flat.device), "leaves": flat.leaves}
        moved = {k: v.to(flat.device) if isinstance(v, Tensor) else v for k, v in saved.items()}
        group["correlation"] = moved
        return super()._flat_state(flat) | moved

    def _write_update(self, flat: Flat, moved: list[Tensor], new: FlatState) -> None:
        super()._write_update(flat, moved, new)
        group = self.param_groups[0]
        group["correlation"] = {name: new[name] for name in group["correlation"]}


@dataclasses.dataclass(kw_only=True)
class _Correlated(Generation):
    """Holds a generation with all its members' steps from the mean, computed in one product."""

    z: Tensor
    steps: Tensor
    clipped: list[int]  # the members whose steps were clipped to the bounds

    @functools.cached_property
    def _steps_by_leaf(self) -> dict[int, Tensor]:
        return dict(zip(self.flat.leaves, self.steps.split(self.flat.sizes, 1)))

    def stack(self) -> Tensor:
        return self.steps + self.flat.params[0]

    def write_part(
        self,
        out: Sequence[Tensor],
        group: Group,
        member: int,
        *,
        rows: int = 0,
        offsets: Sequence[int] = (),
        factors: Sequence[Tensor] = (),
    ) -> None:
        for i, (target, param, leaf) in enumerate(zip(out, group.params, group.leaves)):
            first = offsets[i] if offsets else 0
            steps = self._steps_by_leaf[leaf][member : member + max(rows, 1)]
            steps = steps[:, first : first + param.numel()]
            with torch.inference_mode():  # this mode may write to any tensor
                target.copy_(steps.reshape(target.shape).to(param.device) + param)
        self.clip(out, group, offsets)


def check_size(size: int, instead: str = "zogx.optim.LMMA") -> None:
    if size > _LARGEST_SIZE:
        raise ValueError(
            f"CMA-ES keeps matrices of n x n, and n is {size:,}, above its limit of"
            f" {_LARGEST_SIZE:,}; use {instead}, which takes linear memory"
        )


class _Rates(NamedTuple):
    """Holds the learning rates of C or of D: for the evolution path, rank one and rank mu."""

    path: float
    one: float
    mu: float


class _Constants(NamedTuple):
    weights: list[float]  # by rank; the positive ones add up to 1
    mu: float
    c_s: float
    d_s: float
    correlation: _Rates
    diagonal: _Rates


@functools.lru_cache(16)
def _constants(n: int, members: int) -> _Constants:
    raw = [math.log((members + 1) / 2) - math.log(i) for i in range(1, members + 1)]
    better, worse = [w for w in raw if w > 0], [w for w in raw if w < 0]
    mu, mu_worse = (math.fsum(x) ** 2 / math.fsum(w * w for w in x) for x in (better, worse))

    def rates(degrees_of_freedom: float) -> _Rates:
        one = 1 / (2 * (degrees_of_freedom / n + 1) * (n + 1) ** 0.75 + mu / 2)
        rank_mu = min((mu + 1 / mu - 2 + members / (2 * (members + 5))) * one, 1 - one)
        return _Rates(math.sqrt(mu * one) / 2, one, rank_mu)

    full, c_s = rates(n * (n + 1) / 2), (mu + 2) / (n + mu + 5)
    negative = min(1 + full.one / full.mu, 1 + 2 * mu_worse / (mu + 2)) / -math.fsum(worse)
    weights = [w / math.fsum(better) if w > 0 else w * negative for w in raw]
    d_s = 1 + c_s + 2 * max(0, math.sqrt((mu - 1) / (n + 1)) - 1)
    return _Constants(weights, mu, c_s, d_s, full, rates(n))


def _identity(n: int, device: torch.device) -> dict[str, Any]:
    """Returns the initial state for C = I: its square root, the root's inverse, and counters."""
    eye = torch.eye(n, dtype=torch.float64, device=device)
    matrices = {"root": eye, "inverse": eye, "change": torch.zeros_like(eye)}
    return {**matrices, "waited": 0, "damping": 1.0, "gammas": [0.0, 0.0, 0.0]}


def decomposed(covariance: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """Splits a covariance into its standard deviations, and the state of its correlation."""
    deviations = covariance.diagonal().sqrt()
    values, vectors = torch.linalg.eigh(covariance / torch.outer(deviations, deviations))
    roots = values.clamp_(min=_LEAST_EIGENVALUE).sqrt_()
    smallest, *_, largest = roots.tolist() * 2
    matrices = {"root": (vectors * roots) @ vectors.T, "inverse": (vectors / roots) @ vectors.T}
    damping = max(1.0, largest / smallest - 1)
    rest = {"change": torch.zeros_like(vectors), "waited": 0, "damping": damping}
    return deviations, {**matrices, **rest}


def _adapted(
    state: FlatState, z: Tensor, positive: list[float], signed: list[float], members: int
) -> Adapted:
    """Does one CMA-ES update. Returns the shift of the mean, and the new sigma, paths and C.

    The members were sigma * (z @ root) from the mean; `members` sets the rates. The `positive`
    weights are for the mean, and the `signed` ones for the covariance. sigma is the step size times
    the diagonal D, and the paths of C and D are stored divided by D.
    """
    n = z.shape[1]
    constants, new = _constants(n, members), dict(state)
    # This differs from constants.mu where members tie, so sigma does not shrink on a plateau.
    mu = 1 / math.fsum(w * w for w in positive)
    lengths = torch.linalg.vector_norm(z, dim=1).tolist()
    scaled = [w * n / max(r * r, 1e-30) if w < 0 else w for w, r in zip(signed, lengths)]
    for_mean, for_spread = z.new_tensor([positive, scaled])
    mean = for_mean @ z
    step = state["root"] @ mean
    spread = (z.T * for_spread) @ z

    c, gammas = constants.c_s, state["gammas"]
    path = new[_PATHS[0]] = (state[_PATHS[0]] * (1 - c)).add_(
        mean, alpha=math.sqrt(c * (2 - c) * mu)
    )
    length = float(path @ path) ** 0.5
    new["gammas"] = [(1 - c) ** 2 * gammas[0] + c * (2 - c)]  # each path's expected variance
    chi = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n * n))
    growth = min(c / constants.d_s * (length / chi - math.sqrt(new["gammas"][0])), LARGEST_EXPONENT)
    h = length**2 / new["gammas"][0] < (2 + 4 / (n + 1)) * n

    terms = []  # for C and for D: the whitened path, and the update's mean under random selection
    both_rates = constants.correlation, constants.diagonal
    for name, gamma, rates in zip(_PATHS[1:], gammas[1:], both_rates):
        c = rates.path
        new[name] = (state[name] * (1 - c)).add_(step, alpha=h * math.sqrt(c * (2 - c) * mu))
        new["gammas"].append(gamma := (1 - c) ** 2 * gamma + h * c * (2 - c))
        expected = rates.one * gamma + rates.mu * math.fsum(signed)
        terms.append((state["inverse"] @ new[name], expected))

    (v, expected), rates = terms[1], constants.diagonal
    exponent = (spread.diagonal() * rates.mu).addcmul_(v, v, value=rates.one).sub_(expected)
    factor = exponent.mul_(0.5 / state["damping"]).clamp_(-1, 1).exp_()

    (v, expected), rates = terms[0], constants.correlation
    change = state["change"].add(spread, alpha=rates.mu).addr_(v, v, alpha=rates.one)
    new["change"] = change
    change.diagonal().sub_(expected)
    new["waited"] += 1
    if new["waited"] * 2 * n * (rates.one + rates.mu) >= 1:  # C is due for a decomposition
        if torch.linalg.vector_norm(change) > 0.75:  # a smaller norm bounds the eigenvalues
            change *= 0.75 / max(-float(torch.linalg.eigvalsh(change)[0]), 0.75)
        change.diagonal().add_(1)
        deviations, correlation = decomposed(state["root"] @ change @ state["root"])
        factor *= deviations
        new |= correlation

    for name in _PATHS[1:]:
        new[name] /= factor
    new["sigma"] = factor.mul_(state["sigma"]).mul_(math.exp(growth))
    return step.mul_(state["sigma"]), new

"""CMA-ES with diagonal decoding and negative weights."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx.directions import Bounds, Directions, Group, Options
from zogx.optim.algorithm import Settings, State, Step, Update
from zogx.optim.strategy import (
    LARGEST_EXPONENT,
    Coefficients,
    Part,
    Strategy,
    StrategyOptimizer,
    StrategyUpdate,
    by_ranking,
)

LARGEST_SIZE = 4096  # at which its three matrices take 400 MB
PATHS = "sigma_path", "correlation_path", "diagonal_path"
_LEAST_EIGENVALUE = 1e-14


def check_size(size: int, instead: str) -> None:
    if size > LARGEST_SIZE:
        raise ValueError(
            f"CMA-ES keeps matrices of n x n, and n is {size:,}, above its limit of"
            f" {LARGEST_SIZE:,}; use {instead}, which takes linear memory"
        )


class _Rates(NamedTuple):
    """The rates of a matrix or of the diagonal: of its path, of rank one, and of rank mu."""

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
    mu, mu_worse = (math.fsum(own) ** 2 / math.fsum(w * w for w in own) for own in (better, worse))

    def rates(free: float) -> _Rates:
        one = 1 / (2 * (free / n + 1) * (n + 1) ** 0.75 + mu / 2)
        many = min((mu + 1 / mu - 2 + members / (2 * (members + 5))) * one, 1 - one)
        return _Rates(math.sqrt(mu * one) / 2, one, many)

    full, c_s = rates(n * (n + 1) / 2), (mu + 2) / (n + mu + 5)
    negative = min(1 + full.one / full.mu, 1 + 2 * mu_worse / (mu + 2)) / -math.fsum(worse)
    weights = [w / math.fsum(better) if w > 0 else w * negative for w in raw]
    d_s = 1 + c_s + 2 * max(0, math.sqrt((mu - 1) / (n + 1)) - 1)
    return _Constants(weights, mu, c_s, d_s, full, rates(n))


def weights_for(losses: list[float], n: int) -> Coefficients:
    """Returns each member's weight in the move, and in the covariance, where it may be negative."""
    weights = _constants(n, len(losses)).weights
    signed = by_ranking(losses, weights)
    if len(set(losses)) == len(losses):
        return [max(weight, 0.0) for weight in signed], signed
    return by_ranking(losses, [max(weight, 0.0) for weight in weights]), signed


def identity(n: int, device: torch.device) -> dict[str, Any]:
    """Returns the first state of the correlation C: its root, that root's inverse, and the rest."""
    eye = torch.eye(n, dtype=torch.float64, device=device)
    matrices = {"root": eye, "inverse": eye, "change": torch.zeros_like(eye)}
    return {**matrices, "waited": 0, "damping": 1.0, "gammas": [0.0, 0.0, 0.0]}


def decomposed(covariance: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """Splits a covariance into its standard deviations, and the state of its correlation."""
    deviations = covariance.diagonal().sqrt()
    values, vectors = torch.linalg.eigh(covariance / torch.outer(deviations, deviations))
    roots = values.clamp_(min=_LEAST_EIGENVALUE).sqrt_()
    least, *_, most = roots.tolist() * 2
    matrices = {"root": (vectors * roots) @ vectors.T, "inverse": (vectors / roots) @ vectors.T}
    rest = {"change": torch.zeros_like(vectors), "waited": 0, "damping": max(1.0, most / least - 1)}
    return deviations, {**matrices, **rest}


def adapted(
    state: Mapping[str, Any], z: Tensor, weights: Coefficients, members: int
) -> tuple[Tensor, dict[str, Any]]:
    """Returns the centre's move, and the next state, which has `sigma`, the `PATHS` and C's.

    The members were sigma * (z @ root) from the centre, and `members` of them count. sigma is the
    step size times the diagonal D, and the last two paths are stored divided by D.
    """
    n, (positive, signed) = z.shape[1], weights
    constants, new = _constants(n, members), dict(state)
    # It differs from mu only where members tie, and keeps sigma from shrinking on a plateau.
    mu = 1 / math.fsum(w * w for w in positive)
    lengths = torch.linalg.vector_norm(z, dim=1).tolist()
    scaled = [w * n / max(r * r, 1e-30) if w < 0 else w for w, r in zip(signed, lengths)]
    for_move, for_spread = z.new_tensor([positive, scaled])
    mean = for_move @ z
    step, spread = state["root"] @ mean, (z.T * for_spread) @ z

    c, gammas = constants.c_s, state["gammas"]
    path = new[PATHS[0]] = (state[PATHS[0]] * (1 - c)).add_(mean, alpha=math.sqrt(c * (2 - c) * mu))
    length, new["gammas"] = float(path @ path) ** 0.5, [(1 - c) ** 2 * gammas[0] + c * (2 - c)]
    chi = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n * n))
    growth = min(c / constants.d_s * (length / chi - math.sqrt(new["gammas"][0])), LARGEST_EXPONENT)
    h = length**2 / new["gammas"][0] < (2 + 4 / (n + 1)) * n

    terms = []  # for C and for D: the whitened path, and what is expected of the whole change
    for name, gamma, rates in zip(
        PATHS[1:], gammas[1:], (constants.correlation, constants.diagonal)
    ):
        c = rates.path
        new[name] = (state[name] * (1 - c)).add_(step, alpha=h * math.sqrt(c * (2 - c) * mu))
        new["gammas"].append(gamma := (1 - c) ** 2 * gamma + h * c * (2 - c))
        expected = rates.one * gamma + rates.mu * math.fsum(signed)
        terms.append((state["inverse"] @ new[name], expected))

    (v, expected), rates = terms[1], constants.diagonal
    exponent = (spread.diagonal() * rates.mu).addcmul_(v, v, value=rates.one).sub_(expected)
    factor = exponent.mul_(0.5 / state["damping"]).clamp_(-1, 1).exp_()

    (v, expected), rates = terms[0], constants.correlation
    change = new["change"] = (
        state["change"].add(spread, alpha=rates.mu).addr_(v, v, alpha=rates.one)
    )
    change.diagonal().sub_(expected)
    new["waited"] += 1
    if new["waited"] * 2 * n * (rates.one + rates.mu) >= 1:  # by then C has moved a little
        if torch.linalg.vector_norm(change) > 0.75:  # or no eigenvalue can be below -0.75
            change *= 0.75 / max(-float(torch.linalg.eigvalsh(change)[0]), 0.75)
        change.diagonal().add_(1)
        deviations, correlation = decomposed(state["root"] @ change @ state["root"])
        factor, new = factor.mul_(deviations), {**new, **correlation}

    for name in PATHS[1:]:
        new[name] /= factor
    new["sigma"] = factor.mul_(state["sigma"]).mul_(math.exp(growth))
    return step.mul_(state["sigma"]), new


@dataclasses.dataclass(kw_only=True)
class _Correlated(Directions):
    """A step's members, whose offsets from the parameters are computed together and kept."""

    group: MutableMapping[str, Any]  # the first, which holds the correlation
    columns: dict[int, slice]  # of each leaf, in `z` and `offsets`
    z: Tensor
    offsets: Tensor
    is_clipped: list[bool]  # for each member
    next_correlation: dict[str, Any] | None = None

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
            own = self.offsets[member : member + max(rows, 1), self.columns[leaf]]
            own = own.narrow(1, offsets[i] if offsets else 0, param.numel())
            with torch.inference_mode():  # which may write to any tensor
                target.copy_(own.reshape(target.shape).to(param.device) + param)
        self.clip(out, group, offsets)


class _Cma(Strategy):
    name, method, vectors = "CMA", "naive", PATHS

    @staticmethod
    def defaults(size: int) -> dict[str, Any]:
        check_size(size, "zogx.optim.LMMA")
        return {"correlation": None}

    def distribution(
        self,
        param_groups: Sequence[Any],
        groups: Sequence[Group],
        state: State,
        options: Options,
        seed: int,
        bounds: Mapping[int, Bounds],
    ) -> Directions:
        plain = super().distribution(param_groups, groups, state, options, seed, bounds)
        params = {leaf: p.detach() for g in groups for p, leaf in zip(g.params, g.leaves)}
        columns, self._size, device = {}, 0, next(iter(params.values())).device
        for leaf, param in params.items():
            columns[leaf] = slice(self._size, self._size + param.numel())
            self._size += param.numel()
        check_size(self._size, "zogx.optim.LMMA")
        correlation = _correlation_of(param_groups[0], list(params), self._size, device)

        z = torch.empty(options.members, self._size, dtype=torch.float64, device=device)
        for leaf, own in columns.items():
            plain.write_noise(part := torch.empty_like(z[:, own].contiguous()), leaf, 0)
            z[:, own] = part
        sigma = torch.cat([plain.sigmas[leaf].flatten().to(z) for leaf in params])
        offsets = z @ correlation["root"] * sigma
        is_clipped = z.new_zeros(len(z), dtype=torch.bool)
        if bounds:  # it learns from the steps that the members really take
            for leaf, param in ((leaf, params[leaf]) for leaf in bounds):
                own, shape = columns[leaf], (len(z), param.numel())
                free = offsets[:, own].reshape(len(z), *param.shape).to(param.device) + param
                clipped = bounds[leaf].clip(free.clone())
                offsets[:, own] = (clipped - param).view(shape)
                is_clipped |= (clipped != free).view(shape).any(1).to(device)
            z = (offsets / sigma @ correlation["inverse"]).renorm(2, 0, math.sqrt(self._size) + 3)
        fields: dict[str, Any] = {"group": param_groups[0], "columns": columns}
        fields["is_clipped"] = is_clipped.tolist()
        return _Correlated(**vars(plain), **fields, z=z, offsets=offsets)

    def coefficients(self, losses: Tensor) -> Coefficients:
        return weights_for(losses.tolist(), max(self._size, 1))

    def advance(self, parts: list[Part], coefficients: Coefficients, step: int) -> None:
        drawn = parts[0].directions
        assert isinstance(drawn, _Correlated)
        columns = torch.arange(self._size, device=drawn.z.device)
        places = [torch.cat([columns[drawn.columns[leaf]] for leaf in p.leaves]) for p in parts]
        state = dict(drawn.group["correlation"])
        for name in ("sigma", *PATHS):
            state[name] = torch.empty_like(drawn.z[0])
            for part, own in zip(parts, places):
                state[name][own] = part[name].to(drawn.z)
        # A negative weight counts a step at full length, so clipped ones would ruin C.
        positive, signed = parts[0].coefficients
        signed = [max(w, 0.0) if cut else w for w, cut in zip(signed, drawn.is_clipped)]
        move, new = adapted(state, drawn.z, (positive, signed), len(coefficients[0]))
        for part, own in zip(parts, places):
            part.move(move[own].to(part.first))
            part.scale_sigma((new["sigma"] / state["sigma"])[own].to(part.first))
            part.after |= {name: new[name][own].to(part.first) for name in PATHS}
        drawn.next_correlation = {name: new[name] for name in drawn.group["correlation"]}

    def update(self, step: Step) -> Update:
        return _CmaUpdate(self, step)


def _correlation_of(
    group: MutableMapping[str, Any], leaves: list[int], n: int, device: torch.device
) -> Settings:
    """Returns the stored correlation on this device. It starts anew for other parameters."""
    own = group.get("correlation")
    if not own or own["leaves"] != leaves or len(own["root"]) != n:
        own = {**identity(n, device), "leaves": leaves}
    group["correlation"] = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in own.items()}
    return group["correlation"]


class _CmaUpdate(StrategyUpdate):
    def apply(self) -> None:
        super().apply()
        drawn = self._step.directions
        if isinstance(drawn, _Correlated) and drawn.next_correlation:
            drawn.group["correlation"] = drawn.next_correlation


class CMA(StrategyOptimizer):
    """CMA-ES with a full covariance, for up to 4,096 elements. It has no learning rate to choose.

    The members are x + s D sqrt(C) z_i, with a step size s, a diagonal D and a correlation C. The
    better half moves x, as in :class:`SepCMA`. D and C grow along the better members' steps and
    shrink along the worse ones', each at its own rate. So it is as quick as ``SepCMA`` where the
    elements are independent, and learns any rotation where they are not.

    The state's ``sigma`` is s D. The first group holds C in fp64, on the first parameter's device.
    A step also stores the population, and two more matrices of that size. The method is from
    Akimoto and Hansen 2020. The arguments are those of :class:`SNES`.

    Example:
        >>> x = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = zogx.optim.CMA([x], sigma=1.0, seed=0)
        >>> for _ in range(100):
        ...     loss = optimizer.step(lambda: x.sum() ** 2 + 1e4 * (x[0] - x[1]) ** 2)
        >>> bool(x.abs().max() < 1e-3)
        True
    """

    _algorithm = _Cma

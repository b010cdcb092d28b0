"""The limited-memory matrix adaptation evolution strategy."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx.directions import Bounds, Directions, Group, Options, run_of
from zogx.optim.algorithm import Settings, State
from zogx.optim.strategy import (
    LARGEST_EXPONENT,
    Coefficients,
    Part,
    Strategy,
    StrategyOptimizer,
    by_ranking,
    default_members,
    dot_on_device,
    log_weights,
    size_of,
)

_DRAWN_AT_ONCE = 1 << 22  # elements of noise


def _names(group: Settings) -> list[str]:
    """Returns the names of the learnt vectors M_j in a parameter's state."""
    return [f"learnt_{j}" for j in range(group["learnt"])]


def _size(elements: int, members: int) -> int:
    """Returns the n of the learning rates: at least twice the members, or they would pass 1."""
    return max(elements, 2 * members)


@dataclasses.dataclass(kw_only=True)
class _Stretched(Directions):
    """Writes member i as x + sigma (kept z_i + sum(shares[i, j] M_j)), and stores no population."""

    noise: Directions  # writes the first two terms
    learnt: Mapping[int, list[Tensor]]  # the M_j, by leaf
    shares: Tensor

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
        self.noise.write_part(out, group, member, rows=rows, offsets=offsets)
        shares = self.shares[member : member + rows] if rows else self.shares[member]
        for i, (target, param, leaf) in enumerate(zip(out, group.params, group.leaves)):
            sigma, *learnt = (
                run_of(whole, param, offsets[i]) if offsets else whole
                for whole in (self.sigmas[leaf], *self.learnt[leaf])
            )
            total = sigma.new_zeros(target.shape)
            # One term at a time, so that a member has the same bits however it is asked for.
            for share, vector in zip(shares.to(sigma).unbind(-1), learnt):
                total += share.view(-1, *[1] * param.ndim) * vector if rows else share * vector
            with torch.inference_mode():  # which may write to any tensor
                target.add_(total.mul_(sigma))
        self.clip(out, group, offsets)


class _Lmma(Strategy):
    name, method = "LMMA", "naive"

    @staticmethod
    def defaults(size: int) -> dict[str, Any]:
        return {"learnt": default_members(size)}  # the number of vectors M_j

    def state_names(self, group: Settings) -> Sequence[str]:
        return "sigma", "sigma_path", *_names(group)

    def settings(self, group: Settings) -> dict[str, Any]:
        return {"learnt": group["learnt"]}

    def distribution(
        self,
        param_groups: Sequence[Settings],
        groups: Sequence[Group],
        state: State,
        options: Options,
        seed: int,
        bounds: Mapping[int, Bounds],
    ) -> Directions:
        if len({group["learnt"] for group in param_groups}) > 1:
            raise ValueError("the groups differ in 'learnt', which LMMA sets itself; leave it out")
        plain = super().distribution(param_groups, groups, state, options, seed, {})
        params = {leaf: param for g in groups for param, leaf in zip(g.params, g.leaves)}
        names = _names(param_groups[0])[: max(state[param]["step"] for param in params.values())]
        learnt = {leaf: [state[param][name] for name in names] for leaf, param in params.items()}
        with_noise, with_learnt = _products(plain, learnt, options.members, len(names))

        # The map from z to d, on the coefficients of d = kept z + shares @ M.
        n = _size(sum(param.numel() for param in params.values()), options.members)
        kept, shares = 1.0, torch.zeros_like(with_noise)
        for j in range(len(names)):
            rate, along = 1 / (1.5**j * n), kept * with_noise[:, j] + shares @ with_learnt[j]
            kept, shares = kept * (1 - rate), shares * (1 - rate)
            shares[:, j] = rate * along
        noise = dataclasses.replace(plain, sigmas={i: x * kept for i, x in plain.sigmas.items()})
        fields: dict[str, Any] = vars(plain) | {"bounds": bounds}
        return _Stretched(**fields, noise=noise, learnt=learnt, shares=shares)

    def coefficients(self, losses: Tensor) -> Coefficients:
        weights = by_ranking(losses.tolist(), log_weights(len(losses), (len(losses) + 1) / 2))
        return weights, weights

    def advance(self, parts: list[Part], coefficients: Coefficients, step: int) -> None:
        weights, names, elements = coefficients[0], _names(parts[0].settings), size_of(parts)
        n, members = _size(elements, len(weights)), len(weights)
        mu = 1 / math.fsum(w * w for w in weights)

        # d is linear in z, so sum(w d) follows from sum(w z).
        moves = [part.first for part in parts]
        for j, name in enumerate(names[: step - 1]):
            rate, vectors = 1 / (1.5**j * n), [part[name] for part in parts]
            along = rate * _total(list(map(dot_on_device, vectors, moves)))
            moves = [d * (1 - rate) + m * along.to(d) for d, m in zip(moves, vectors)]

        c_s, squares = 2 * members / n, []
        rates = {"sigma_path": c_s} | {name: members / (4**j * n) for j, name in enumerate(names)}
        for part, move in zip(parts, moves):
            part.move(part["sigma"] * move)
            z = part.first
            if part.blocked is not None:  # as in SepCMA
                z = z * ~part.blocked
                squares.append(part.blocked.sum())
            for name, c in rates.items():
                part.after[name] = part[name] * (1 - c) + z * math.sqrt(mu * c * (2 - c))
            path = part.after["sigma_path"]
            squares.append(dot_on_device(path, path))
        growth = (c_s / 2 * (_total(squares) / elements - 1)).clamp_(max=LARGEST_EXPONENT).exp_()
        for part in parts:
            part.scale_sigma(growth.to(part.first))


def _total(numbers: list[Tensor]) -> Tensor:
    """Adds up the parts' numbers, on the device of the first."""
    return sum((number.to(numbers[0].device) for number in numbers[1:]), numbers[0])


def _products(
    directions: Directions, learnt: Mapping[int, list[Tensor]], members: int, count: int
) -> tuple[Tensor, Tensor]:
    """Returns the dot products of the learnt vectors with each member's z, and with each other."""
    device = next(iter(directions.sigmas.values())).device
    with_noise = torch.zeros(members, count, dtype=torch.float64, device=device)
    with_learnt = with_noise.new_zeros(count, count)
    for leaf, vectors in learnt.items() if count else ():
        matrix = torch.stack(vectors).view(count, -1)
        rows = max(_DRAWN_AT_ONCE // max(matrix.shape[1], 1), 1)
        with torch.autocast(matrix.device.type, enabled=False):
            with_learnt += (matrix @ matrix.T).to(device)
            for start in range(0, members, rows):
                z = matrix.new_empty(min(rows, members - start), matrix.shape[1])
                directions.write_noise(z, leaf, start)
                with_noise[start : start + rows] += (z @ matrix.T).to(device)
    return with_noise, with_learnt


class LMMA(StrategyOptimizer):
    """An evolution strategy that learns a few directions to stretch along, in linear memory.

    It suits rotated, ill-conditioned functions of hundreds of elements or more. With n elements, it
    keeps 4 + 3 ln n vectors M_j, each of the parameters' size. Member i is x + sigma d_i, where d_i
    begins as z_i, and for each j in turn becomes::

        d_i = (1 - c_j) d_i + c_j M_j (M_j . d_i),  with c_j = 1 / (1.5**j n)

    With :class:`SepCMA`'s weights w_i, their mu, and L members, a step is::

        z = sum(w_i z_i),  x = x + sigma sum(w_i d_i)
        M_j = (1 - c) M_j + sqrt(mu c (2 - c)) z,  with c = L / (4**j n)
        p = (1 - c) p + sqrt(mu c (2 - c)) z,  with c = 2 L / n
        sigma = sigma exp(c / 2 * (|p|**2 / n - 1))

    In the rates, n is at least 2 L. The method is from Loshchilov, Glasmachers and Beyer 2019. The
    arguments are those of :class:`SNES`.

    Example:
        >>> x = torch.nn.Parameter(torch.ones(30))
        >>> optimizer = zogx.optim.LMMA([x], sigma=0.5, seed=0)
        >>> for _ in range(200):
        ...     loss = optimizer.tell(optimizer.ask().stack()[0].square().sum(1))
        >>> bool(x.abs().max() < 0.01)
        True
    """

    _algorithm = _Lmma

    def _install(self, *loaded: Any) -> None:
        super()._install(*loaded)
        self.defaults["learnt"] = self.param_groups[0]["learnt"]  # for groups that are added later

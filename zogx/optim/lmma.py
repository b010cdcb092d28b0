"""The limited-memory matrix adaptation evolution strategy."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zogx.directions import Bounds, Directions, Group, run_of
from zogx.optim import state_dict as stored
from zogx.optim import strategy
from zogx.optim.inputs import Settings
from zogx.optim.strategy import Adapted, FlatState, Generation, Strategy, dot

_DRAWN_AT_ONCE = 1 << 22  # elements of noise


class LMMA(Strategy):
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

    _name = "LMMA"

    @staticmethod
    def _defaults(size: int) -> dict[str, Any]:
        return {"learnt": strategy.default_members(size)}  # the number of vectors M_j

    @staticmethod
    def _state_names(group: Settings) -> Sequence[str]:
        return "sigma", "sigma_path", *(f"learnt_{j}" for j in range(group["learnt"]))

    @staticmethod
    def _flat_ask(generation: Generation) -> Generation:
        flat, state = generation.flat, generation.state
        learnt = [state[name] for name in _learnt_names(state)[: state["step"]]]
        with_noise, with_learnt = _products(generation, learnt)

        # The map from z to d, on the coefficients of d = kept z + shares @ M.
        n = max(flat.size, 2 * generation.members)  # a smaller n would give rates above 1
        kept, shares = 1.0, torch.zeros_like(with_noise)
        for j in range(len(learnt)):
            rate = 1 / (1.5**j * n)
            along = kept * with_noise[:, j] + shares @ with_learnt[j]
            kept, shares = kept * (1 - rate), shares * (1 - rate)
            shares[:, j] = rate * along
        source = generation.method, generation.seed, generation.distribution
        plain = Directions(*source, sigmas=flat.by_leaf(state["sigma"] * kept))
        parts = [flat.by_leaf(vector) for vector in learnt]
        return _Stretched(**vars(generation), plain=plain, learnt=parts, shares=shares)

    @staticmethod
    def _flat_tell(generation: Generation, losses: list[float], settings: Settings) -> Adapted:
        state, members, size = generation.state, len(losses), max(generation.flat.size, 1)
        names, n = _learnt_names(state), max(size, 2 * members)
        weights = strategy.by_ranking(losses, strategy.log_weights(members, (members + 1) / 2))
        mu = 1 / math.fsum(w * w for w in weights)

        # d is linear in z, so sum(w d) follows from sum(w z).
        z = d = generation.sums(weights, weights)[0]
        for j, name in enumerate(names[: state["step"]]):
            rate = 1 / (1.5**j * n)
            d = d * (1 - rate) + state[name] * (rate * dot(state[name], d)).to(d)
        shift = state["sigma"] * d
        by_chance: Any = 0
        if (blocked := generation.blocked(shift)) is not None:  # as in SepCMA
            z, by_chance = z * ~blocked, blocked.sum()

        c_s = 2 * members / n
        rates = {"sigma_path": c_s} | {name: members / (4**j * n) for j, name in enumerate(names)}
        new = {
            name: state[name] * (1 - c) + z * math.sqrt(mu * c * (2 - c))
            for name, c in rates.items()
        }
        squared_length = by_chance + dot(new["sigma_path"], new["sigma_path"])
        exponent = (c_s / 2 * (squared_length / size - 1)).clamp_(max=strategy.LARGEST_EXPONENT)
        return shift, new | {"sigma": state["sigma"] * exponent.exp_().to(z)}

    def _directions(self, groups: list[Group], seed: int, bounds: dict[int, Bounds]) -> Directions:
        if len({group["learnt"] for group in self.param_groups}) > 1:
            raise ValueError("the groups differ in 'learnt', which LMMA sets itself; leave it out")
        return super()._directions(groups, seed, bounds)

    def _install(self, loaded: stored.Loaded) -> None:
        super()._install(loaded)
        self.defaults["learnt"] = self.param_groups[0]["learnt"]  # for groups that are added later


@dataclasses.dataclass(kw_only=True)
class _Stretched(Generation):
    """Writes member i as x + sigma (kept z_i + sum(shares[i, j] M_j)), and stores no population."""

    plain: Directions  # writes the first two terms
    learnt: list[dict[int, Tensor]]  # each M_j, by leaf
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
        self.plain.write_part(out, group, member, rows=rows, offsets=offsets)
        shares = self.shares[member : member + rows] if rows else self.shares[member]
        for i, (target, param, leaf) in enumerate(zip(out, group.params, group.leaves)):
            sigma, *learnt = (
                run_of(parts[leaf], param, offsets[i]) if offsets else parts[leaf]
                for parts in (self.sigmas, *self.learnt)
            )
            total = sigma.new_zeros(target.shape)
            # One term at a time, so that a member has the same bits however it is asked for.
            for share, vector in zip(shares.to(sigma).unbind(-1), learnt):
                total += share.view(-1, *[1] * param.ndim) * vector if rows else share * vector
            with torch.inference_mode():  # this mode may write to any tensor
                target.add_(total.mul_(sigma))
        self.clip(out, group, offsets)


def _learnt_names(state: FlatState) -> list[str]:
    """Returns the names of the vectors M_j, in order."""
    return [name for name in state if name.startswith("learnt_")]


def _products(generation: Generation, learnt: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the dot products of the learnt vectors with each member's z, and with each other."""
    flat, members = generation.flat, generation.members
    with_noise = torch.zeros(members, len(learnt), dtype=torch.float64, device=flat.device)
    if not learnt:
        return with_noise, with_noise[:0]
    matrix = torch.stack(learnt)
    rows = max(_DRAWN_AT_ONCE // max(flat.size, 1), 1)
    with torch.autocast(flat.device.type, enabled=False):
        for start in range(0, members, rows):
            z = generation.noise(start, min(rows, members - start), flat.dtype)
            with_noise[start : start + rows] = z @ matrix.T
        return with_noise, (matrix @ matrix.T).double()

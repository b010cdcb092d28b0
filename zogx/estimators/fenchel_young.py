"""The Fenchel-Young loss of a solver whose scores are perturbed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zogx._utils import checks, torch_private
from zogx.directions import METHODS, Directions
from zogx.estimators import gumbel
from zogx.estimators.function import refuse_vmap_of_a_solver, with_signature
from zogx.estimators.noise import refuse_sigma_that_rounds_away
from zogx.estimators.objective import name_of, refuse_nan
from zogx.estimators.settings import NAMED
from zogx.kernels import compute_dtype, draw_seed


class FenchelYoungLoss(nn.Module):
    """Trains scores so that a solver's solutions for them are the given ones.

    The solver returns the solution y with the greatest ``(scores * y).sum()``, such as a ranking,
    an assignment or a path. It is run on ``num_samples`` perturbed copies of the scores. The loss
    is the mean of how much its solutions outscore the given one on those copies, so its gradient
    is simply their mean minus the given one. With Gumbel noise and an argmax, it is on average
    ``sigma`` times the cross-entropy of ``scores / sigma``.

    Args:
        solver: Takes a batch of scores, and returns a tensor or an array of the same shape.
        sigma: The size of a perturbation. The learnt scores grow in proportion to it.
        num_samples: The number of perturbed copies.
        distribution: ``"normal"``, ``"gumbel"``, ``"rademacher"`` or ``"uniform"``.
        maximize: False if the solver finds the least sum, as for costs.
        vectorized: The solver takes all copies at once, along a new axis 0.
        reduction: Of the rows' losses: ``"mean"``, ``"sum"`` or ``"none"``.

    Example:
        >>> def best_one(scores):
        ...     return torch.nn.functional.one_hot(scores.argmax(-1), 3)
        >>> loss = zogx.nn.FenchelYoungLoss(best_one, sigma=0.1, num_samples=8, vectorized=True)
        >>> scores = torch.tensor([[0.0, 5.0, 1.0]], requires_grad=True)
        >>> loss(scores, torch.tensor([[0, 0, 1]])).backward()
        >>> scores.grad
        tensor([[ 0.,  1., -1.]])
    """

    def __init__(
        self,
        solver: Callable[[Tensor], Any],
        *,
        sigma: float,
        num_samples: int,
        distribution: str = "normal",
        maximize: bool = True,
        vectorized: bool = False,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        if not callable(solver):
            raise TypeError(f"solver must be a function, but is {checks.describe(solver)}")
        self.solver, self.sigma, self.num_samples = solver, sigma, num_samples
        self.distribution, self.maximize = distribution, maximize
        self.vectorized, self.reduction = vectorized, reduction
        self._check_settings()

    def _check_settings(self) -> None:
        """They are attributes, which may change between calls."""
        checks.positive("sigma", self.sigma)
        checks.integer("num_samples", self.num_samples, 1, 24)
        checks.choice("distribution", self.distribution, NAMED)
        checks.flag("maximize", self.maximize)
        checks.flag("vectorized", self.vectorized)
        checks.choice("reduction", self.reduction, ("mean", "sum", "none"))

    @torch_private.uncompiled
    def forward(self, scores: Tensor, best_solutions: Tensor) -> Tensor:
        """Takes both with the rows along axis 0. A single vector is one row."""
        self._check_settings()
        if not (isinstance(scores, Tensor) and scores.is_floating_point() and scores.ndim):
            raise TypeError(f"scores is {checks.describe(scores)}; give a floating-point batch")
        if getattr(best_solutions, "shape", None) != scores.shape:
            raise ValueError(
                f"best_solutions is {checks.describe(best_solutions)}; give the solver's form of"
                f" them, of the scores' shape {list(scores.shape)}"
            )
        losses, _ = _WithGradient.apply(self._terms, scores, _as_tensor(best_solutions))
        if self.reduction == "none":
            return losses.flatten(1).sum(1) if scores.ndim > 1 else losses.sum()
        is_mean = self.reduction == "mean" and scores.ndim > 1
        return losses.sum() / len(scores) if is_mean else losses.sum()

    def _terms(self, scores: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each score's part of the loss, and its gradient."""
        points = self._points(scores.detach().to(compute_dtype(scores)))
        solutions = self._solved(points)
        gaps = (solutions - best.to(points)).mul_(1 if self.maximize else -1)
        # A score may be infinite, as a mask is, where no solution goes.
        losses = (points * gaps).masked_fill_(points.isinf() & (gaps == 0), 0).mean(0)
        if losses.sum() < 0:  # the given solutions beat the solver's
            copies = slice(None if self.vectorized else 1)
            self._refuse_the_wrong_direction(points[copies], solutions[copies])
        return losses, gaps.mean(0)

    def _refuse_the_wrong_direction(self, points: Tensor, solutions: Tensor) -> None:
        """Tells a solver that goes the wrong way from one that is only approximate.

        It solves again with the scores mirrored within their range. The solutions of any solver
        that maximises move toward the scores that have grown.
        """
        finite = points.isfinite()
        lowest, highest = points[finite].aminmax()
        change = (lowest + highest - 2 * points).where(finite, 0)
        mirrored = (points + change).clamp(lowest, highest).where(finite, points)
        agreement = (change * (self._solved(mirrored) - solutions)).sum()
        if agreement < 0 if self.maximize else agreement > 0:
            raise ValueError(
                f"maximize is {self.maximize}, but {name_of(self.solver)} finds the"
                f" {'least' if self.maximize else 'greatest'} sum of scores; pass"
                f" maximize={not self.maximize}"
            )

    def _points(self, scores: Tensor) -> Tensor:
        if scores.is_cpu:
            refuse_sigma_that_rounds_away(scores, self.sigma)
        noise, seed = scores.new_empty((self.num_samples, *scores.shape)), draw_seed()
        if self.distribution == "gumbel":  # whose sign decides what it smooths a solver into
            gumbel.write(seed, noise, 0, 0)
        else:
            Directions(METHODS["naive"], seed, self.distribution).write_noise(noise, 0, 0)
        sigma = float(self.sigma) if self.maximize else -float(self.sigma)
        return torch.add(scores, noise, alpha=sigma, out=noise)

    def _solved(self, points: Tensor) -> Tensor:
        def solve(given: Tensor) -> Tensor:
            found = self.solver(given.clone())  # which may write to it
            if getattr(found, "shape", None) != given.shape:
                raise RuntimeError(
                    f"{name_of(self.solver)} returned {checks.describe(found)} for scores of shape"
                    f" {list(given.shape)}; return a solution of that shape, such as a 0 or 1 for"
                    " each score"
                )
            return _as_tensor(found).to(given, copy=not self.vectorized)

        solutions = solve(points) if self.vectorized else torch.stack(list(map(solve, points)))
        refuse_nan(solutions, name_of(self.solver))
        return solutions


def _as_tensor(values: Any) -> Tensor:
    """Copies an array, since torch takes none with negative strides."""
    return values if isinstance(values, Tensor) else torch.as_tensor(values.copy())


class _WithGradient(torch.autograd.Function):
    """Takes a function that returns elementwise values and their derivatives."""

    vmap = staticmethod(refuse_vmap_of_a_solver)

    @staticmethod
    @with_signature
    def forward(terms: Callable[..., Any], scores: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
        return terms(scores, best)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor | None, second: Tensor | None) -> tuple[Any, ...]:
        if second is not None:
            raise RuntimeError("FenchelYoungLoss has no second derivative; detach its gradient")
        return None, None if incoming is None else incoming * ctx.saved_tensors[0], None

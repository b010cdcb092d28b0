"""Modules whose gradients need no backpropagation through their forward pass."""

from __future__ import annotations

import contextvars
import functools
import inspect
import math
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zogx import guards, kernels
from zogx._utils import checks, snapshot, torch_private
from zogx.estimators import call, with_gradient
from zogx.estimators.arguments import Arguments
from zogx.estimators.objective import name_of, refuse_nan
from zogx.estimators.settings import (
    NAMED,
    Settings,
    SigmaCheck,
    SymmetryCheck,
    refuse_sigma_that_rounds_away,
)
from zogx.kernels import compute_dtype, draw_seed, noise

__all__ = ["FenchelYoungLoss", "ZeroOrderGradientModule"]

_SETTINGS = list(inspect.signature(Settings).parameters)[1:]  # all but the distribution
_settings_of = operator.attrgetter(*_SETTINGS)

# The forward methods that `_estimated` has made, which a subclass inherits as they are.
_wrappers: weakref.WeakSet[Callable[..., Tensor]] = weakref.WeakSet()

# The ids of the modules whose forward is running. A nested call of one's forward is not estimated.
_running: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("zogx", default=())

# The module that is being called, and its state before its pre-hooks ran.
_before_hooks: contextvars.ContextVar[tuple[nn.Module | None, list[snapshot.Saved]]]
_before_hooks = contextvars.ContextVar("zogx")


class ZeroOrderGradientModule(nn.Module):
    """A module whose ``forward`` gets an estimated gradient, as from :func:`zogx.zero_order`.

    The gradient reaches the parameters and every input that needs one. The decorator's settings,
    ``argnums`` aside, are class keywords. Subclasses inherit them, and each is an attribute that
    may change between calls. Buffers and other attributes change once in a call, however many
    evaluations it makes. With ``batch_dims``, the inputs get their estimate by rows, and the
    parameters its sum. ``smooth`` and ``vectorized`` always perturb the trained parameters, or in
    a module without parameters, the first floating-point input. No other input may need a gradient.

    Example:
        >>> class Hinge(zogx.nn.ZeroOrderGradientModule, method="antithetic", num_samples=32):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.offset = torch.nn.Parameter(torch.zeros(()))
        ...     def forward(self, x):
        ...         return (x > self.offset).float().mean()
        >>> module = Hinge()
        >>> module.sigma = 0.5
        >>> module(torch.randn(100)).backward()
        >>> bool(module.offset.grad < 0)
        True
    """

    distribution: Any = "normal"
    method: str = "naive"
    num_samples: int = 1
    sigma: float = 1.0
    generator: torch.Generator | None = None
    chunk_size: int | None = None
    scalar_output: bool = True
    batch_dims: int = 0
    smooth: bool = False
    vectorized: bool = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        for name in ("distribution", *_SETTINGS):
            if name in keywords:
                value = keywords.pop(name)
                setattr(cls, name, staticmethod(value) if callable(value) else value)
        try:
            super().__init_subclass__(**keywords)
        except TypeError as error:
            raise TypeError(
                f"{cls.__name__} has the class keywords {list(keywords)}; the settings are"
                f" distribution, {', '.join(_SETTINGS)}"
            ) from error
        Settings(cls.distribution, *_settings_of(cls))
        if cls.forward is not nn.Module.forward and cls.forward not in _wrappers:
            cls.forward = _estimated(cls.forward)

    @torch_private.uncompiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not _may_perturb(self):
            return super().__call__(*args, **kwargs)
        with guards.signals_deferred():
            with torch.inference_mode(False):  # as in the evaluations, which restore this state
                token = _before_hooks.set((self, snapshot.save([self], owner=type(self))))
            try:
                with guards.signals_allowed():
                    return super().__call__(*args, **kwargs)
            finally:
                _before_hooks.reset(token)

    def sample(self, sample_shape: torch.Size = torch.Size()) -> Tensor | float:  # noqa: B008
        """Draws standard normal noise. Override it to use a sampler of your own.

        Example:
            >>> class Heavy(zogx.nn.ZeroOrderGradientModule):
            ...     def sample(self, sample_shape=torch.Size()):
            ...         return torch.distributions.Laplace(0.0, 1.0).sample(sample_shape)
            >>> Heavy().sample((2,)).shape
            torch.Size([2])
        """
        return noise(torch.empty(sample_shape), draw_seed(self.generator))


def _settings(module: ZeroOrderGradientModule) -> Settings:
    # Of `distribution` and `sample`, the one that was set nearer to the instance wins.
    scopes = map(vars, (module, *type(module).__mro__))
    nearest = next(scope for scope in scopes if "distribution" in scope or "sample" in scope)
    distribution = module.distribution if "distribution" in nearest else module.sample
    return Settings(distribution, *_settings_of(module))


def _may_perturb(module: ZeroOrderGradientModule) -> bool:
    return bool(torch.is_grad_enabled() or module.smooth or module.vectorized)


def _estimated(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps a subclass's forward method, so that it gets an estimated gradient."""

    @torch_private.uncompiled
    @functools.wraps(forward)
    def estimated(self: ZeroOrderGradientModule, /, *args: Any, **kwargs: Any) -> Tensor:
        if id(self) in _running.get():  # as in super().forward()
            return forward(self, *args, **kwargs)
        settings, places = _settings(self), range(len(args) + len(kwargs))
        arguments = Arguments(args, kwargs, places, settings.always_perturbs, self)
        with guards.signals_deferred(), arguments:
            token = _running.set((*_running.get(), id(self)))
            try:
                return _call(self, forward, arguments, settings)
            finally:
                _running.reset(token)

    _wrappers.add(estimated)
    return estimated


def _call(
    module: ZeroOrderGradientModule,
    forward: Callable[..., Tensor],
    arguments: Arguments,
    settings: Settings,
) -> Tensor:
    """Calls `forward` as `zero_order` would, with all of its arguments in `argnums`."""
    if torch.is_grad_enabled() and not (arguments.variables.tensors or arguments.parameters):
        raise RuntimeError(
            f"{type(module).__name__} has no parameters, and no input needs a gradient, so there"
            " is nothing to differentiate; add one, or call it under torch.no_grad()"
        )
    called, state = _before_hooks.get((None, []))
    if called is not module:  # forward was called directly, so no hook has run
        state = []
    if arguments.variables.tensors and any(saved.has_changed() for saved in state):
        raise RuntimeError(
            f"a pre-hook has changed {type(module).__name__}, as pruning does, but hooks do not run"
            " for its perturbed evaluations, so the gradient would miss what they derive; put the"
            " hook on a layer inside the module, or use torch.nn.utils.parametrize"
        )
    sigma_check = vars(module).setdefault("_zogx_sigma", SigmaCheck())
    by_sampler = vars(module).setdefault("_zogx_symmetry", {})
    symmetry_check = by_sampler.setdefault(name_of(module.distribution), SymmetryCheck())
    return call(
        types.MethodType(forward, module), arguments, settings, sigma_check, symmetry_check, state
    )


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
        self.solver = solver
        self.sigma = sigma
        self.num_samples = num_samples
        self.distribution = distribution
        self.maximize = maximize
        self.vectorized = vectorized
        self.reduction = reduction
        self._check_settings()

    def _check_settings(self) -> None:
        """Checks the settings, which are attributes and may change between calls."""
        checks.positive("sigma", self.sigma)
        checks.integer("num_samples", self.num_samples, 1, 24)
        checks.choice("distribution", self.distribution, NAMED)
        checks.flag("maximize", self.maximize)
        checks.flag("vectorized", self.vectorized)
        checks.choice("reduction", self.reduction, ("mean", "sum", "none"))

    @torch_private.uncompiled
    def forward(self, scores: Tensor, best_solutions: Tensor) -> Tensor:
        """Returns the loss. Both arguments have their rows along axis 0; a vector is one row."""
        self._check_settings()
        if not (isinstance(scores, Tensor) and scores.is_floating_point() and scores.ndim):
            raise TypeError(f"scores is {checks.describe(scores)}; give a floating-point batch")
        if getattr(best_solutions, "shape", None) != scores.shape:
            raise ValueError(
                f"best_solutions is {checks.describe(best_solutions)}; give the solver's form of"
                f" them, of the scores' shape {list(scores.shape)}"
            )
        return with_gradient(self._loss, _chain_rule, scores, _as_tensor(best_solutions))[0]

    def _loss(self, scores: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the loss, and its gradient."""
        points = self._points(scores.to(compute_dtype(scores)))
        solutions = self._solved(points)
        has_rows = scores.ndim > 1
        count = len(points) * (len(scores) if self.reduction == "mean" and has_rows else 1)
        scale = (1 if self.maximize else -1) / max(count, 1)
        terms, gradient = _fenchel_young(points, solutions, best.to(points), scale)
        if math.isnan(number := (loss := terms.sum()).item()):
            refuse_nan(solutions, name_of(self.solver))
        if number < 0:  # the given solutions beat the solver's
            copies = slice(None if self.vectorized else 1)
            self._refuse_the_wrong_direction(points[copies], solutions[copies])
        return terms.flatten(1).sum(1) if self.reduction == "none" and has_rows else loss, gradient

    def _refuse_the_wrong_direction(self, points: Tensor, solutions: Tensor) -> None:
        """Tells a solver that goes the wrong way from one that is only approximate.

        It solves again with the scores mirrored within their range. The solutions of any solver
        that maximises move toward the scores that have grown.
        """
        finite = points.isfinite()
        lowest, highest = points[finite].aminmax()
        change = (lowest + highest - 2 * points).where(finite, 0)
        mirrored = (points + change).clamp(lowest, highest).where(finite, points)
        refuse_nan(others := self._solved(mirrored), name_of(self.solver))
        agreement = (change * (others - solutions)).sum()
        if agreement < 0 if self.maximize else agreement > 0:
            raise ValueError(
                f"maximize is {self.maximize}, but {name_of(self.solver)} finds the"
                f" {'least' if self.maximize else 'greatest'} sum of scores; pass"
                f" maximize={not self.maximize}"
            )

    def _points(self, scores: Tensor) -> Tensor:
        if scores.is_cpu:
            refuse_sigma_that_rounds_away(scores, self.sigma)
        # For costs the noise is mirrored, so that Gumbel noise smooths an argmin into a softmin.
        sigma = float(self.sigma) if self.maximize else -float(self.sigma)
        out = kernels.empty_stacks([scores], rows := int(self.num_samples))
        kernels.points(out, [scores], draw_seed(), self.distribution, [0], sigma, 0, rows, False)
        return out[0]

    def _solved(self, points: Tensor) -> Tensor:
        def solve(given: Tensor) -> Tensor:
            solution = self.solver(kernels.copied(given))  # the solver may write to its input
            if getattr(solution, "shape", None) != given.shape:
                raise RuntimeError(
                    f"{name_of(self.solver)} returned {checks.describe(solution)} for scores of"
                    f" shape {list(given.shape)}; return a solution of that shape, such as a 0 or 1"
                    " for each score"
                )
            return _as_tensor(solution).to(given, copy=not self.vectorized)

        return solve(points) if self.vectorized else torch.stack(list(map(solve, points)))


@kernels.quicker
def _fenchel_young(points: Tensor, solutions: Tensor, best: Tensor, scale: float) -> Any:
    """Returns each score's part of the loss, and its gradient."""
    gaps = solutions - best
    # A score may be infinite, as a mask is, where no solution goes.
    terms = (points * gaps).masked_fill_(points.isinf() & (gaps == 0), 0)
    return terms.sum(0).mul_(scale), gaps.sum(0).mul_(scale)


def _chain_rule(incoming: Tensor, derivatives: Tensor) -> list[Tensor]:
    if incoming.ndim:  # one for each row
        incoming = incoming.reshape(-1, *[1] * (derivatives.ndim - 1))
    return [incoming * derivatives]


def _as_tensor(values: Any) -> Tensor:
    """Converts an array to a tensor by a copy, since torch takes none with negative strides."""
    return values if isinstance(values, Tensor) else torch.as_tensor(values.copy())

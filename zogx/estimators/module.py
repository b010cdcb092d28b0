"""A module whose forward is differentiated by zero_order."""

from __future__ import annotations

import contextvars
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zogx._utils import random_state, signals, snapshot, torch_private, trees
from zogx._utils.resolution import ResolutionCheck
from zogx.estimators import locks
from zogx.estimators.arguments import Arguments
from zogx.estimators.function import call, rewound_if_interrupted
from zogx.estimators.objective import name_of
from zogx.estimators.settings import Settings
from zogx.estimators.symmetry import SymmetryCheck
from zogx.kernels import draw_seed, noise

_Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # args and kwargs

_SETTINGS = list(inspect.signature(Settings).parameters)[1:]  # all but the distribution

_wrappers: weakref.WeakSet[Callable[..., Tensor]] = weakref.WeakSet()

# The ids of the modules whose forward is running. A nested call of one's forward is not estimated.
_running: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("zogx", default=())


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
        Settings(cls.distribution, *(getattr(cls, name) for name in _SETTINGS))
        if cls.forward is not nn.Module.forward and cls.forward not in _wrappers:
            cls.forward = _estimated(cls.forward)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch_private.has_forward_hooks(self):
            return _call_with_hooks(self, super().__call__, args, kwargs)
        return super().__call__(*args, **kwargs)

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
    return Settings(distribution, *(getattr(module, name) for name in _SETTINGS))


def _may_perturb(module: ZeroOrderGradientModule) -> bool:
    return bool(torch.is_grad_enabled() or module.smooth or module.vectorized)


def _estimated(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @torch_private.uncompiled
    @functools.wraps(forward)
    def estimated(self: ZeroOrderGradientModule, /, *args: Any, **kwargs: Any) -> Tensor:
        if id(self) in _running.get():  # as in super().forward()
            return forward(self, *args, **kwargs)
        modules = list(self.modules())
        work = functools.partial(_call, self, modules, forward, (args, kwargs))
        return signals.defer_interrupts(locks.run_locked, modules, _may_perturb(self), work)

    _wrappers.add(estimated)
    return estimated


def _call(
    module: ZeroOrderGradientModule,
    modules: list[nn.Module],
    forward: Callable[..., Tensor],
    inputs: _Inputs,
) -> Tensor:
    def run(args: Any, kwargs: Any) -> Tensor:
        return forward(module, *args, **kwargs)

    run.__qualname__, settings = forward.__qualname__, _settings(module)
    arguments = Arguments(inputs, {}, (0, 1), modules, True, settings.in_any_mode)
    if torch.is_grad_enabled() and not (arguments.variables or arguments.parameters):
        raise RuntimeError(
            f"{type(module).__name__} has no parameters, and no input needs a gradient, so there"
            " is nothing to differentiate; add one, or call it under torch.no_grad()"
        )
    state, hooks, before = None, None, _before_hooks.get()
    if arguments.variables and before and before.module is module:
        state = before.state
        if any(saved.has_changed() for saved in state):
            hooks = _pre_hook_repeater(before, inputs)
    if hooks and settings.vectorized:
        raise RuntimeError(
            f"a hook changes {type(module).__name__} before each call, as pruning does, which"
            " cannot be done for many points at once; set vectorized=False"
        )

    resolution = vars(module).setdefault("_zogx_resolution", ResolutionCheck())
    checks = vars(module).setdefault("_zogx_symmetry", {})
    symmetry = checks.setdefault(name_of(module.distribution), SymmetryCheck())
    token = _running.set((*_running.get(), id(module)))
    try:
        return call(settings, resolution, symmetry, run, arguments, state, hooks)
    finally:
        _running.reset(token)


class _BeforeHooks(NamedTuple):
    """The state before a module's pre-hooks, which may derive its weights, as pruning does."""

    module: nn.Module
    state: list[snapshot.Saved]
    random: random_state.RandomState
    inputs: _Inputs


_before_hooks: contextvars.ContextVar[_BeforeHooks | None]
_before_hooks = contextvars.ContextVar("zogx", default=None)


@torch_private.uncompiled
def _call_with_hooks(
    module: ZeroOrderGradientModule, run: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Locks the module and saves its state before its hooks run, since they read the parameters."""
    modules, generators = list(module.modules()), random_state.generators_for(module.parameters())
    call_it = functools.partial(signals.allow_interrupts, functools.partial(run, *args, **kwargs))

    def work() -> Any:
        before = None
        if _may_perturb(module):
            random = random_state.RandomState(generators)
            before = _BeforeHooks(module, snapshot.save(modules), random, (args, kwargs))
        token = _before_hooks.set(before)
        try:
            return rewound_if_interrupted(generators, call_it)
        finally:
            _before_hooks.reset(token)

    return signals.defer_interrupts(locks.run_locked, modules, _may_perturb(module), work)


def _pre_hook_repeater(before: _BeforeHooks, inputs: _Inputs) -> Callable[..., None]:
    """Returns a function that runs the pre-hooks again, with the same random numbers.

    They see the perturbed inputs, unless they replaced the inputs themselves.
    """
    given, passed = (list(map(id, trees.flatten(x)[0])) for x in (before.inputs, inputs))
    fixed, random = None if given == passed else before.inputs, before.random

    def repeat(*inputs: Any) -> None:
        with random_state.forked(random.generators):
            random.restore()
            torch_private.run_pre_hooks(before.module, *(fixed or inputs))

    return repeat

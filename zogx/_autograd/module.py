"""A module whose forward is differentiated by zero_order."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zogx._autograd.arguments import wants_gradient
from zogx._autograd.function import call
from zogx._autograd.settings import Settings
from zogx._base import torch_private, trees
from zogx._kernels.noise import draw_seed, noise
from zogx._search.resolution import ResolutionCheck

_SETTINGS = ("method", "num_samples", "sigma", "generator", "chunk_size", "scalar_output")

# The modules whose own forward is running. A call of super().forward() there is a plain one.
_running: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("zogx", default=())
_wrappers: weakref.WeakSet[Callable[..., Tensor]] = weakref.WeakSet()


class ZeroOrderGradientModule(nn.Module):
    """A module whose ``forward`` gets an estimated gradient, as from :func:`zogx.zero_order`.

    The gradient reaches the parameters and every input that needs one. The decorator's settings,
    ``argnums`` aside, are class keywords. Subclasses inherit them, and each is an attribute that
    may change between calls. Perturbed evaluations work on copies of the buffers.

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


def _estimated(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @torch_private.uncompiled
    @functools.wraps(forward)
    def estimated(self: ZeroOrderGradientModule, /, *args: Any, **kwargs: Any) -> Tensor:
        if id(self) in _running.get():
            return forward(self, *args, **kwargs)
        settings, params = _settings(self), list(self.parameters())
        leaves = [*params, *trees.flatten((args, kwargs))[0]]
        needed = torch.is_grad_enabled()
        needed = needed and any(
            isinstance(leaf, Tensor) and wants_gradient(leaf) for leaf in leaves
        )
        if torch.is_grad_enabled() and not params and not needed:
            raise RuntimeError(
                f"{type(self).__name__} has no parameters, and no input needs a gradient, so there"
                " is nothing to differentiate; add one, or call it under torch.no_grad()"
            )
        state = _ModuleCall(self, forward, params)
        buffers = [buffer.detach().clone() for buffer in state.buffers] if needed else []
        resolution = vars(self).setdefault("_zogx_resolution", ResolutionCheck())
        arguments = params, args, kwargs, buffers
        return call(settings, resolution, (state.original, state.repeat), arguments, {}, (0, 1, 2))

    _wrappers.add(estimated)
    return estimated


class _ModuleCall:
    """Runs a module's forward as a function of its parameters, in the state that a call found."""

    def __init__(
        self, module: nn.Module, forward: Callable[..., Tensor], params: list[Any]
    ) -> None:
        self.buffers = list(module.buffers())
        self._module, self._forward = module, forward
        parts = list(module.modules())
        self._modes = [(vars(part), "training", part.training) for part in parts]
        self._param_slots = _slots([part._parameters for part in parts], params)
        self._buffer_slots = _slots([part._buffers for part in parts], self.buffers)
        norms = [part for part in parts if isinstance(part, nn.modules.batchnorm._NormBase)]
        self._statistics = {
            id(b) for part in norms for b in part.buffers() if b.is_floating_point()
        }

    def original(self, params: list[Tensor], args: Any, kwargs: Any, _: Any) -> Tensor:
        return self._run([(d, name, params[i]) for d, name, i in self._param_slots], args, kwargs)

    def repeat(self, params: list[Tensor], args: Any, kwargs: Any, buffers: list[Tensor]) -> Tensor:
        copies = [buffer.clone() for buffer in buffers]
        if self._statistics and torch._C._are_functorch_transforms_active():
            # Under vmap each point writes statistics of its own, so they must be batched too.
            leaves = [*params, *trees.flatten((args, kwargs))[0]]
            points = filter(lambda leaf: isinstance(leaf, Tensor), leaves)
            if (
                point := next(filter(torch._C._functorch.is_batchedtensor, points), None)
            ) is not None:
                for i, copy in enumerate(copies):
                    if id(self.buffers[i]) in self._statistics:
                        copies[i] = point.new_zeros(copy.shape).to(copy).copy_(copy)
        swaps: list[Any] = [(d, name, params[i]) for d, name, i in self._param_slots]
        swaps += [(d, name, copies[i]) for d, name, i in self._buffer_slots]
        return self._run(swaps + self._modes, args, kwargs)

    def _run(self, swaps: list[tuple[Any, str, Any]], args: Any, kwargs: Any) -> Tensor:
        token = _running.set((*_running.get(), id(self._module)))
        try:
            with _swapped(swaps):
                return self._forward(self._module, *args, **kwargs)
        finally:
            _running.reset(token)


def _slots(holders: list[Any], tensors: list[Any]) -> list[tuple[Any, str, int]]:
    """Every place that holds one of the tensors; a tied one has several."""
    index = {id(tensor): i for i, tensor in enumerate(tensors)}
    return [(d, name, index[id(t)]) for d in holders for name, t in d.items() if t is not None]


@contextlib.contextmanager
def _swapped(swaps: list[tuple[Any, str, Any]]) -> Iterator[None]:
    before = [holder[name] for holder, name, _ in swaps]
    try:
        for holder, name, value in swaps:
            holder[name] = value
        yield
    finally:
        for (holder, name, _), value in zip(swaps, before):
            holder[name] = value

"""The decorator, and the autograd Function behind it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, ParamSpec

import torch
from torch import Tensor, nn

from zogx._autograd import turns
from zogx._autograd.arguments import Arguments, refuse_forward_mode
from zogx._autograd.containers import modules_in
from zogx._autograd.estimate import Estimate, as_value, rewound_if_interrupted
from zogx._autograd.module_state import ModuleFunction, ModuleState, parts_of
from zogx._autograd.objective import Function, Objective, PlainFunction
from zogx._autograd.relay import Relay
from zogx._autograd.settings import Samplable, Sampler, Settings
from zogx._base import checks, interrupts, random_state, torch_private
from zogx._kernels.noise import draw_seed
from zogx._search.resolution import ResolutionCheck

P = ParamSpec("P")


def _refuse_vmap(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a zero_order gradient cannot be taken under torch.vmap or jacrev; loop over the batch, or"
        " let the objective take all of it, with scalar_output=False"
    )


def _needs_relay(value: Tensor) -> bool:
    return not value.is_cpu


def _with_signature(forward: Any) -> Any:
    """`apply` asks for it each time, and working it out takes longer than a small evaluation."""
    forward.__signature__ = inspect.signature(forward)
    return forward


class _ZeroOrder(torch.autograd.Function):
    vmap = staticmethod(_refuse_vmap)
    jvp: Any = staticmethod(refuse_forward_mode)

    @staticmethod
    @_with_signature
    def forward(estimate: Estimate, relay: Relay, *tensors: Tensor) -> Tensor:
        return estimate.value(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.estimate, ctx.relay = inputs[0], inputs[1] if _needs_relay(output) else None
        if ctx.relay is None:
            ctx.save_for_backward(*_to_save(ctx.estimate, inputs[2:]))
        else:
            ctx.set_materialize_grads(False)  # the cotangent goes to the relay

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.relay is None:
            gradients = _differentiate(ctx.estimate, cotangent, *ctx.saved_tensors)
        else:
            gradients = ctx.relay.collect()
        return None, None, *gradients, *[None] * (len(ctx.needs_input_grad) - 2 - len(gradients))


class _Gradient(torch.autograd.Function):
    """A Function of its own, so that torch.func unwraps its tensors, and so that it can refuse."""

    vmap = staticmethod(_refuse_vmap)

    @staticmethod
    @_with_signature
    def forward(estimate: Estimate, cotangent: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(estimate.gradient(tensors, cotangent))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """There is nothing to keep."""

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> NoReturn:
        raise RuntimeError(
            "zero_order has no second derivative. Detach its gradient, or estimate the gradient of"
            " the outer objective with zero_order too."
        )


@torch_private.uncompiled
def _differentiate(estimate: Estimate, *tensors: Tensor) -> tuple[Tensor, ...]:
    is_traced = (
        torch.is_grad_enabled()
        or any(map(torch_private.functorch.is_functorch_wrapped_tensor, tensors))
        or torch.autograd.forward_ad.unpack_dual(tensors[0]).tangent is not None
        or torch_private.functorch.maybe_current_level() is not None
    )
    run = _Gradient.apply if is_traced else _Gradient.forward  # which saves a tenth of a small call
    return interrupts.sheltered(run, estimate, *tensors)


def _to_save(estimate: Estimate, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    originals = estimate.objective.originals
    return [originals.get(i, x) for i, x in enumerate(tensors)] if originals else tensors


def call(
    settings: Settings,
    resolution: ResolutionCheck,
    function: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    argnums: Sequence[int],
) -> Tensor:
    """Evaluates the function, and leaves autograd a node that estimates. It must be sheltered."""
    arguments, tensors = Arguments.split(args, kwargs, argnums)

    def work() -> Tensor:
        seed = draw_seed(settings.generator)  # in any grad mode, or checkpointing would go wrong
        if arguments.leaves:
            objective = Objective(function, arguments, tensors)
            return _apply(Estimate(settings, seed, objective, resolution), tensors)
        with torch.no_grad():
            output = interrupts.exposed(lambda: function.first(*args, **kwargs))
            return as_value(output, settings)

    own = [] if settings.generator is None else [settings.generator]
    return rewound_if_interrupted(random_state.generators_for(tensors) + own, work)


def _apply(estimate: Estimate, tensors: Sequence[Tensor]) -> Tensor:
    relay = Relay(functools.partial(_differentiate, estimate))
    value = _ZeroOrder.apply(estimate, relay, *tensors)
    if _needs_relay(value):
        value = relay.attach(value, _to_save(estimate, tensors))
    estimate.objective.originals.clear()
    return value


def _call_on_modules(
    settings: Settings,
    resolution: ResolutionCheck,
    function: Callable[..., Tensor],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    argnums: Sequence[int],
    parts: list[nn.Module],
) -> Tensor:
    """The modules' parameters are numbered after all other tensors."""
    bound = ModuleFunction(function, ModuleState(parts))
    args = bound.parameters, bound.buffers, *args
    argnums = *(at + 2 for at in argnums), 0
    return bound.calling(lambda: call(settings, resolution, bound, args, kwargs, argnums))


def _positions(argnums: Sequence[int], count: int) -> list[int]:
    if not all(-count <= number < count for number in argnums):
        raise ValueError(
            f"argnums is {tuple(argnums)}, but the call has {count} positional argument(s); pass"
            " those that it names by position"
        )
    positions = [number % count for number in argnums]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums is {tuple(argnums)}; name each argument once")
    return positions


def zero_order(
    distribution: str | Samplable | Sampler = "normal",
    method: str = "naive",
    argnums: int | Sequence[int] = (0,),
    num_samples: int = 1,
    sigma: float = 1.0,
    *,
    generator: torch.Generator | None = None,
    chunk_size: int | None = None,
    scalar_output: bool = True,
    batch_dims: int = 0,
) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """Returns a decorator that gives any function an estimated gradient.

    A call evaluates the function once. Backward evaluates it at perturbed points, with the call's
    random and autocast state, and takes the mean over the samples of ``w * z``::

        naive       w = f(x + sigma z) / sigma
        forward     w = (f(x + sigma z) - f(x)) / sigma
        antithetic  w = (f(x + sigma z) - f(x - sigma z)) / (2 sigma)

    Args:
        distribution: ``"normal"``, ``"rademacher"``, ``"uniform"`` or a scalar
            ``torch.distributions.Normal`` of mean 0, all of which are fused. Or else a
            :class:`Samplable` or a function of a shape, whose draws are used as they come.
        method: ``"naive"``, ``"forward"`` or ``"antithetic"``.
        argnums: The positional arguments to differentiate. Each may be a tensor, a module,
            or a pytree or dataclass of those.
        num_samples: The number of directions, below 2**32.
        sigma: The size of a perturbation.
        generator: Where each call's seed is drawn from; by default, torch's own generator.
        chunk_size: Evaluate so many points at a time, under ``torch.vmap``.
        scalar_output: If false, allow any tensor, and estimate its vector-Jacobian product.
        batch_dims: So many leading axes are rows, and each row of the output depends only on that
            row of the perturbed arguments. The output is then one loss for each row, and the
            estimate's error does not grow with their number.

    Example:
        >>> @zogx.zero_order("rademacher", "antithetic", sigma=0.5)
        ... def staircase(x):
        ...     return x.round().sum()
        >>> x = torch.tensor([0.25], requires_grad=True)
        >>> staircase(x).backward()
        >>> x.grad
        tensor([1.])
    """
    options = (
        distribution,
        method,
        num_samples,
        sigma,
        generator,
        chunk_size,
        scalar_output,
        batch_dims,
    )
    Settings(*options)  # now, for its errors, and at each call, since a Normal's scale may change
    given = argnums if isinstance(argnums, (tuple, list, range)) else [argnums]
    numbers = [checks.integer("argnums", number, -(1 << 31), 31) for number in given]
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError(f"argnums is {argnums}; name at least one argument, and each only once")

    def decorate(function: Callable[P, Tensor], /, *extra: Any) -> Callable[P, Tensor]:
        if extra or not callable(function):
            raise TypeError(
                f"zero_order(...) decorates a function, but got {checks.describe(function)}; write"
                " @zogx.zero_order() with its parentheses"
            )
        resolution = ResolutionCheck()

        @torch_private.uncompiled
        def estimated(*args: Any, **kwargs: Any) -> Tensor:
            positions = _positions(numbers, len(args))
            how, what = (Settings(*options), resolution), (args, kwargs, positions)
            modules = [module for at in positions for module in modules_in(args[at], at)]
            if not modules:
                return interrupts.sheltered(call, *how, PlainFunction(function), *what)
            parts = parts_of(modules)
            work = functools.partial(
                _call_on_modules, *how, function, args, kwargs, positions, parts
            )
            return interrupts.sheltered(turns.take, parts, True, work)

        # A module's attributes are not copied onto the wrapper.
        return functools.update_wrapper(estimated, function, updated=())

    return decorate

"""The `zero_order` decorator, and the autograd Function that runs the estimator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, ParamSpec

import torch
from torch import Tensor

from zogx._utils import checks, random_state, signals, snapshot, torch_private
from zogx._utils.resolution import ResolutionCheck
from zogx.estimators import locks
from zogx.estimators.arguments import (
    Arguments,
    modules_in,
    needs_gradient,
    put,
    refuse_forward_mode,
)
from zogx.estimators.estimator import Estimator, as_value
from zogx.estimators.noise import refuse_sigma_that_rounds_away
from zogx.estimators.objective import Objective
from zogx.estimators.settings import Samplable, Sampler, Settings
from zogx.estimators.symmetry import SymmetryCheck
from zogx.kernels import draw_seed

P = ParamSpec("P")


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
    smooth: bool = False,
    vectorized: bool = False,
) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """Returns a decorator that gives any function an estimated gradient.

    A call that needs a gradient evaluates the function at ``x``, and then at perturbed points
    with the same random state. The gradient is the mean of ``w * z`` over the directions ``z``::

        naive       w = f(x + sigma z) / sigma
        forward     w = (f(x + sigma z) - f(x)) / sigma
        antithetic  w = (f(x + sigma z) - f(x - sigma z)) / (2 sigma)

    Args:
        distribution: ``"normal"``, ``"rademacher"``, ``"uniform"``, ``"gumbel"`` or a scalar
            ``torch.distributions.Normal`` of mean 0, none of which is stored. Or else a
            :class:`Samplable` or a function of a shape, whose draws are used as they come, and
            must be symmetric about 0.
        method: ``"naive"``, ``"forward"`` or ``"antithetic"``.
        argnums: The positional arguments to differentiate. Each may be a tensor, a module,
            or a pytree or dataclass of those.
        num_samples: The number of directions, below 2**32.
        sigma: The size of a perturbation.
        generator: Where each call's seed is drawn from; by default, torch's own generator.
        chunk_size: Evaluate so many points at a time: under ``torch.vmap``, unless ``vectorized``.
        scalar_output: If false, allow any tensor, and estimate its vector-Jacobian product.
        batch_dims: So many leading axes are rows, and each row of the output depends only on that
            row of the perturbed arguments. The output is then one loss for each row, and the
            estimate's error does not grow with their number.
        smooth: Return the mean of the perturbed outputs, in any grad mode. That is the function
            whose gradient is estimated, which suits a solver.
        vectorized: The function takes many points at once along a new axis 0, as plain tensors,
            and returns an output for each. A module's trained parameters get that axis too.
            Arguments that are not perturbed come as they are.

    Example:
        >>> @zogx.zero_order("rademacher", "antithetic", sigma=0.5)
        ... def staircase(x):
        ...     return x.round().sum()
        >>> x = torch.tensor([0.25], requires_grad=True)
        >>> staircase(x).backward()
        >>> x.grad
        tensor([1.])
    """
    options = distribution, method, num_samples, sigma, generator, chunk_size, scalar_output
    make_settings = functools.partial(Settings, *options, batch_dims, smooth, vectorized)
    make_settings()  # now, for its errors, and in each call, since a Normal's scale may change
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
        resolution, symmetry = ResolutionCheck(), SymmetryCheck()

        @torch_private.uncompiled
        def estimated(*args: Any, **kwargs: Any) -> Tensor:
            positions = _positions(numbers, len(args))
            settings = make_settings()
            always = settings.in_any_mode
            roots = [module for at in positions for module in modules_in(args[at], at, always)]
            modules = list({id(m): m for root in roots for m in root.modules()}.values())

            def work() -> Tensor:
                arguments = Arguments(args, kwargs, positions, modules, in_any_mode=always)
                return call(settings, resolution, symmetry, function, arguments)

            if modules:
                return signals.defer_interrupts(locks.run_locked, modules, True, work)
            return signals.defer_interrupts(work)

        # A module's attributes are not copied onto the wrapper.
        return functools.update_wrapper(estimated, function, updated=())

    return decorate


def _positions(argnums: Sequence[int], count: int) -> list[int]:
    """Returns `argnums` as positions from 0 in a call with `count` positional arguments."""
    if not all(-count <= number < count for number in argnums):
        raise ValueError(
            f"argnums is {tuple(argnums)}, but the call has {count} positional argument(s); pass"
            " those that it names by position"
        )
    positions = [number % count for number in argnums]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums is {tuple(argnums)}; name each argument once")
    return positions


def call(
    settings: Settings,
    resolution: ResolutionCheck,
    symmetry: SymmetryCheck,
    function: Callable[..., Any],
    arguments: Arguments,
    module_state: list[snapshot.Saved] | None = None,
    pre_hooks: Callable[..., None] | None = None,
) -> Tensor:
    """Returns the function's value, with an estimated gradient if it needs one.

    Ctrl-C must be deferred, and the modules locked. `Objective` describes the last two arguments.
    """
    tensors = arguments.variables + arguments.others

    def work() -> Tensor:
        seed = draw_seed(settings.generator)  # in any grad mode, or checkpointing would go wrong
        if not arguments.variables and settings.in_any_mode:
            raise TypeError(
                "smooth and vectorized need a floating-point tensor to perturb, and the call has"
                " none; pass one, in a place that argnums names"
            )
        if not arguments.variables:
            plain_call = functools.partial(function, *arguments.args, **arguments.kwargs)
            with torch.no_grad():
                return as_value(signals.allow_interrupts(plain_call), settings)
        estimator = Estimator(settings, seed, symmetry)
        wants_gradient = any(map(needs_gradient, arguments.variables))
        state = module_state or snapshot.save(arguments.modules)

        def forward(*plain: Tensor) -> tuple[Tensor, ...]:
            _check_sigma(plain[: len(arguments.variables)], settings, resolution)
            return estimator.forward(
                Objective(function, arguments, plain, state, pre_hooks), wants_gradient
            )

        try:
            if not wants_gradient:  # outside of inference mode, where tensors count their writes
                if any(map(torch_private.functorch.is_batchedtensor, tensors)):
                    refuse_vmap_of_a_solver()
                with torch.inference_mode(False), torch.no_grad():
                    return forward(*(x.detach() for x in tensors))[0]
            return _ZeroOrder.apply(estimator, forward, *tensors)[0]
        finally:
            put(arguments.variable_slots, arguments.variables)
            put(arguments.other_slots, arguments.others)

    own = [] if settings.generator is None else [settings.generator]
    return rewound_if_interrupted(random_state.generators_for(tensors) + own, work)


def rewound_if_interrupted(generators: list[torch.Generator], work: Callable[[], Any]) -> Any:
    """Runs `work`, and rewinds the generators on Ctrl-C, so that a retry gives the same result."""
    random = random_state.RandomState(generators)
    try:
        result = work()
        signals.allow_interrupts()
    except (KeyboardInterrupt, SystemExit):
        random.restore()
        raise
    return result


def _check_sigma(variables: Sequence[Tensor], settings: Settings, gate: ResolutionCheck) -> None:
    """Refuses a sigma that rounds away.

    The check waits for a GPU, so there it runs only in the first call and when sigma has halved.
    """
    sigma = settings.sigma * settings.noise_scale
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    is_due = gate.is_due(sigma) and not is_capturing
    for variable in variables:
        if is_due or variable.is_cpu:
            refuse_sigma_that_rounds_away(variable, sigma)
    if is_due:
        gate((variable, sigma) for variable in variables)


def _refuse_vmap(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a zero_order gradient cannot be taken under torch.vmap or jacrev; loop over the batch, or"
        " let the objective take all of it, with scalar_output=False"
    )


def refuse_vmap_of_a_solver(*_: Any) -> NoReturn:
    raise RuntimeError(
        "smooth, vectorized and FenchelYoungLoss do not run under torch.vmap; let the solver take"
        " the whole batch"
    )


def with_signature(forward: Any) -> Any:
    """Caches the signature, which `apply` would otherwise work out, slowly, in every call."""
    forward.__signature__ = inspect.signature(forward)
    return forward


class _ZeroOrder(torch.autograd.Function):
    """Returns the value, and then the tensors that are saved for the backward pass."""

    vmap = staticmethod(_refuse_vmap)
    jvp: Any = staticmethod(refuse_forward_mode)

    @staticmethod
    @with_signature
    def forward(_: Estimator, forward: Callable[..., Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        return forward(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.estimator = inputs[0]
        ctx.save_for_backward(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = () if incoming is None else _gradients(ctx.estimator, incoming, *saved)
        return None, None, *gradients, *[None] * (len(ctx.needs_input_grad) - 2 - len(gradients))


class _Backward(torch.autograd.Function):
    """The backward pass as a Function, which unwraps torch.func's tensors and has no derivative."""

    vmap = staticmethod(_refuse_vmap)

    @staticmethod
    @with_signature
    def forward(estimator: Estimator, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(estimator.backward(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Saves nothing, since this Function has no derivative."""

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> NoReturn:
        raise RuntimeError(
            "zero_order has no second derivative. Detach its gradient, or estimate the gradient of"
            " the outer objective with zero_order too."
        )


@torch_private.uncompiled
def _gradients(estimator: Estimator, *tensors: Tensor) -> tuple[Tensor, ...]:
    is_traced = (
        torch.is_grad_enabled()
        or any(map(torch_private.functorch.is_functorch_wrapped_tensor, tensors))
        or torch.autograd.forward_ad.unpack_dual(tensors[0]).tangent is not None
        or torch_private.functorch.maybe_current_level() is not None
    )
    run = _Backward.apply if is_traced else _Backward.forward  # apply is a tenth of a small call
    return run(estimator, *tensors)

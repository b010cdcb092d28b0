"""The `zero_order` decorator, and the autograd Function that gives a call its gradient.

estimator.py  the three formulas, and the evaluation of the perturbed points
noise.py      makes the points, and sums the directions with their weights
objective.py  evaluates the user's function, each time from the same state
arguments.py  finds the tensors to perturb, and puts the points in their place
settings.py   checks the settings, and that sigma and a user's noise suit the formulas
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, ParamSpec

import torch
from torch import Tensor

from zogx import guards
from zogx._utils import checks, snapshot, torch_private
from zogx._utils.torch_private import functorch
from zogx.estimators.arguments import Arguments, is_transformed, is_variable, refuse_forward_mode
from zogx.estimators.estimator import Estimator, as_value, forward_of_layer
from zogx.estimators.noise import Noise
from zogx.estimators.objective import Objective
from zogx.estimators.settings import Samplable, Sampler, Settings, SigmaCheck, SymmetryCheck
from zogx.kernels import drawn_seed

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
        chunk_size: Evaluate this many points at once: under ``torch.vmap``, unless ``vectorized``.
        scalar_output: If false, allow any tensor, and estimate its vector-Jacobian product.
        batch_dims: This many leading axes are rows, and each row of the output depends only on that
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
    first_settings = make_settings()
    may_change = type(distribution) is not str or isinstance(sigma, Tensor)  # between calls
    given = argnums if isinstance(argnums, (tuple, list, range)) else [argnums]
    numbers = tuple(checks.integer("argnums", number, -(1 << 31), 31) for number in given)
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError(f"argnums is {argnums}; name at least one argument, and each only once")

    def decorate(function: Callable[P, Tensor], /, *extra: Any) -> Callable[P, Tensor]:
        if extra or not callable(function):
            raise TypeError(
                f"zero_order(...) decorates a function, but got {checks.describe(function)}; write"
                " @zogx.zero_order() with its parentheses"
            )
        sigma_check, symmetry_check = SigmaCheck(), SymmetryCheck()

        @torch_private.uncompiled
        def estimated(*args: Any, **kwargs: Any) -> Tensor:
            settings = make_settings() if may_change else first_settings
            positions = _positions(numbers, len(args))
            with guards.signals_deferred():
                if settings.is_one_batch and len(args) == 1 and not kwargs and is_variable(args[0]):
                    return _call_layer(function, args[0], settings, sigma_check)
                with Arguments(args, kwargs, positions, settings.always_perturbs) as arguments:
                    return call(function, arguments, settings, sigma_check, symmetry_check)

        # A module's attributes are not copied onto the wrapper.
        return functools.update_wrapper(estimated, function, updated=())

    return decorate


@functools.lru_cache(256)
def _positions(argnums: tuple[int, ...], count: int) -> list[int]:
    """Returns `argnums` as positions from 0 in a call with `count` positional arguments."""
    if not all(-count <= number < count for number in argnums):
        raise ValueError(
            f"argnums is {argnums}, but the call has {count} positional argument(s); pass"
            " those that it names by position"
        )
    positions = [number % count for number in argnums]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums is {argnums}; name each argument once")
    return positions


def call(
    function: Callable[..., Any],
    arguments: Arguments,
    settings: Settings,
    sigma_check: SigmaCheck,
    symmetry_check: SymmetryCheck,
    module_state: list[snapshot.Saved] | None = None,
) -> Tensor:
    """Returns the function's value, with an estimated gradient if it needs one.

    It is called in the block of `arguments`. A caller that has already saved the modules' state
    passes it as `module_state`.
    """
    variables = arguments.variables.tensors
    tensors = variables + arguments.others.tensors
    if settings.always_perturbs and not variables:
        raise TypeError(
            "smooth and vectorized need a floating-point tensor to perturb, and the call has none;"
            " pass one, in a place that argnums names"
        )

    def forward(*plain: Tensor) -> tuple[Tensor, ...]:
        sigma_check(plain[: len(variables)], settings.sigma * settings.noise_scale)
        objective = Objective(function, arguments, plain, generators, module_state)
        return estimator.forward(objective, arguments.wants_gradient)

    generators = guards.generators_for(tensors)
    with _new_seed(generators, settings.generator) as seed:
        if not variables:
            with torch.no_grad(), guards.signals_allowed():
                return as_value(function(*arguments.args, **arguments.kwargs), settings)
        estimator = Estimator(settings, seed, symmetry_check)
        if arguments.wants_gradient:
            backward = functools.partial(_gradients, estimator.backward)
            return with_gradient(forward, backward, *tensors)[0]
        if any(map(functorch.is_batchedtensor, tensors)):
            _refuse_vmap()
        with torch.inference_mode(False), torch.no_grad():  # inference tensors have no version
            return forward(*(x.detach() for x in tensors))[0]


def _call_layer(function: Any, x: Tensor, settings: Settings, sigma_check: SigmaCheck) -> Tensor:
    """Does what `call` does, for a function of one variable that takes all points at once."""
    generators = guards.generators_for([x])
    with _new_seed(generators, settings.generator) as seed:
        sigma_check([x], settings.sigma * settings.noise_scale)
        noise = Noise(settings, seed, [x], [0], [False])
        forward = functools.partial(forward_of_layer, function, settings, noise, generators)
        return with_gradient(forward, functools.partial(_gradients, noise.gradients), x)[0]


@contextlib.contextmanager
def _new_seed(generators: list[Any], source: torch.Generator | None) -> Iterator[Tensor]:
    """Draws a call's seed in any grad mode, so that both passes of a checkpoint draw alike."""
    random = guards.RandomState([*generators, source] if source else generators)
    try:
        yield drawn_seed(source)
        guards.handle_pending_signals()
    except (KeyboardInterrupt, SystemExit):
        random.restore()  # so that a retry gives the same result
        raise


def _refuse_vmap(*_: Any) -> NoReturn:
    raise RuntimeError(
        "estimated gradients, smooth, vectorized and FenchelYoungLoss do not run under torch.vmap"
        " or jacrev; loop over the batch, or let the function take all of it, which in zero_order"
        " needs scalar_output=False"
    )


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError(
        "zero_order and FenchelYoungLoss have no second derivative. Detach the gradient, or"
        " estimate the gradient of the outer objective with zero_order too."
    )


def with_gradient(forward: Any, backward: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Applies `WithGradient`. Outside of torch.func it skips the slow binding of defaults."""
    if is_transformed(tensors):
        return WithGradient.apply(forward, backward, *tensors)
    return super(torch.autograd.Function, WithGradient).apply(forward, backward, *tensors)


class WithGradient(torch.autograd.Function):
    """Makes two functions the forward and backward pass: `apply(forward, backward, *tensors)`.

    `forward` gets the tensors without the wrappers of torch.func. It returns the value, and then
    the tensors to save. `backward` gets the incoming gradient and the saved tensors, and returns
    the gradients of the leading tensors. Any other tensor gets none.
    """

    vmap = staticmethod(_refuse_vmap)
    jvp: Any = staticmethod(refuse_forward_mode)

    @staticmethod
    def forward(forward: Callable[..., Any], _: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(forward(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.run_backward = inputs[1]
        ctx.save_for_backward(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor | None, *of_saved: Tensor | None) -> tuple[Any, ...]:
        if any(gradient is not None for gradient in of_saved):
            _refuse_second_derivative()
        gradients = () if incoming is None else ctx.run_backward(incoming, *ctx.saved_tensors)
        return None, None, *gradients, *[None] * (len(ctx.needs_input_grad) - 2 - len(gradients))


@torch_private.uncompiled
def _gradients(backward: Callable[..., Any], *tensors: Tensor) -> Sequence[Tensor]:
    """Runs an estimate's backward pass, which needs plain tensors and has no derivative.

    Where autograd or torch.func follows it, it runs as a Function, which sees to both. Elsewhere
    that would only add a tenth to the time of a small call.
    """
    if torch.is_grad_enabled() or is_transformed(tensors):
        return WithGradient.apply(backward, _refuse_second_derivative, *tensors)
    return backward(*tensors)

"""members(): many members in one ordinary batch, and the check that a model keeps them apart.

Each member has equally many rows of the batch. A weight is a stack of the members' values, or at
low rank one shared matrix with a pair of factors for each member. by_rows.py has the layers.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zogx import guards, kernels
from zogx._utils import snapshot, torch_private
from zogx._utils.torch_private import pytree
from zogx.directions import METHODS, Directions, Group, LowRankDirections, directions_for
from zogx.population import buffers, operators, stacks
from zogx.population.by_rows import Kept, Rows, RowsWeight, UnsuitedError
from zogx.population.evaluator import Draw, Evaluator
from zogx.population.interception import (
    Args,
    Given,
    Interceptor,
    Keywords,
    Source,
    StandIn,
    Weight,
    sources_of,
)

KEPT_BYTES = {"cpu": 1 << 30, "cuda": 4 << 30}  # the budget for noise that is drawn once and kept
_SAMPLE = 1 << 16  # about this many elements of each output are compared
_LEAK = 0.01  # the share of the change in a member's rows that rounding may cause in other rows

Factors = tuple[Tensor, Tensor]  # left and right, each [member, rank, length]
# By a module's name, its call and its output: [member, element] for each axis that may be the rows.
Outputs = dict[tuple[str, int, int], list[Tensor]]


class RefusalError(RuntimeError):
    """A function cannot run inside members()."""


@contextlib.contextmanager
def in_one_batch(draw: Draw, members: range, rows: int, evaluator: Evaluator) -> Iterator[None]:
    """Implements the block of members(). It must be entered and left with Ctrl-C deferred."""
    interceptor = Interceptor(draw.params, draw.groups)
    reader = _RowsReader(interceptor, len(members), rows)
    modes = contextlib.ExitStack()
    batch_norm = _BatchNormByMember(reader)
    called: set[nn.Module] = set()

    def watch_modules() -> None:
        batch_norm.enter_once(modes, evaluator.buffers)
        for layer in evaluator.buffers.large_layers or ():  # a WeakSet is slow to start iterating
            if not layer.weight.requires_grad:
                modes.enter_context(layer.register_forward_pre_hook(contiguous_input))

    def check_first_call(model: nn.Module, args: Args, kwargs: Keywords) -> None:
        if model in called:
            return
        with guards.signals_deferred():
            called.update(model.modules())  # so that the check's passes do not come back here
            evaluator.buffers.add(model)
            watch_modules()
            trained = draw.trained_ids().intersection(map(id, model.parameters()))
            if len(members) > 1 and not trained <= evaluator.verified:
                try:
                    _check_for_leaks(model, args, kwargs, draw, reader, weights)
                except BaseException:
                    called.clear()  # so that a second try is checked too
                    raise
                evaluator.verified |= trained

    # Blocks that start at different members must not repeat each other's draws.
    seed = (draw.torch_seed + members.start) % (1 << 64)
    try:
        with torch.no_grad():
            weights = reader.weights(draw.directions, interceptor.groups, members)
            interceptor.assign(weights)
            with (
                evaluator.restoring_buffers(draw),
                guards.forked(guards.generators_for(draw.params), seed),
                interceptor.eagerly(reader, evaluator.warn_once),
                modes,
            ):
                watch_modules()
                if not buffers.has_all(evaluator.verified, draw.groups):
                    modes.enter_context(torch_private.before_module_calls(check_first_call))
                yield
                if not reader.was_read and members.stop > draw.directions.method.baseline:
                    raise RuntimeError(
                        "members() ended, and no torch operator read a trained parameter, so its"
                        " results are not the members'. Run the model that the optimizer was made"
                        " for, not a copy."
                    )
    except RuntimeError as error:
        if reader.refusal and str(reader.refusal) not in str(error):  # TorchScript drops it
            raise RuntimeError(str(reader.refusal)) from error
        raise
    finally:
        reader.close()


def contiguous_input(_: nn.Module, args: Args) -> Args:
    """A pre-hook for a frozen layer, by whose matrix torch would multiply a slice row by row."""
    return tuple(x.contiguous() if type(x) is Tensor else x for x in args)


class _RowsReader(Rows):
    """Computes each function by its rule in operators.py, and refuses one that has none."""

    is_open = True
    was_read = False
    refusal: RuntimeError | None = None  # the last one that was raised into C++

    def close(self) -> None:
        """Lets go of the parameters, since a tensor derived from one may outlive the block."""
        self.interceptor.close()
        del self.interceptor
        self.is_open = False
        self.refusal = None

    def weights(
        self, directions: Directions, groups: list[Group], members: Sequence[int]
    ) -> list[Weight]:
        """Returns, for each of the groups' parameters, its weight for these members."""
        noise = _Noise(directions, groups, members)
        weights: list[Weight] = []
        for source in sources_of(groups):
            if source.leaf in noise.kept:
                draw = functools.partial(noise.value, source)
                weights.append(Kept(self, source.base, draw, source))
            else:
                kind = _LowRank if directions.has_factors(source.base) else _Drawn
                weights.append(kind(self, source.base, source, noise))
        return weights

    def alias(self, tensor: Tensor) -> Weight:
        return _Alias(self, tensor)

    def function(self, func: Any, args: Args, kwargs: Keywords, given: Given) -> Any:
        if not self.is_open:
            raise RuntimeError(
                f"{_name_of(func)} got a tensor that was derived from a parameter inside members(),"
                " and is valid only there; derive it again in each block"
            )
        self.was_read = True
        if self.interceptor.alias_mode:
            return self.interceptor.on_weights(self.apply_rule, func, args, kwargs)
        return self.apply_rule(func, args, kwargs)

    def apply_rule(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        try:
            # For a small policy, the general way to a layer takes longer than its product.
            if func is F.linear and len(args) == 3 and type(args[0]) is Tensor and not kwargs:
                x, matrix, bias = args
                is_vector = bias is None or (isinstance(bias, Weight) and bias.base.ndim == 1)
                if is_vector and isinstance(matrix, Weight) and matrix.base.ndim == 2:
                    return matrix.linear(x, bias)
            rule = operators.HANDLERS.get(func)
            result = operators.lazily(func, args, kwargs) if rule and rule.lazy else None
            if result is None and rule and rule.by_rows:
                result = None if "out" in kwargs else rule.by_rows(self, func, *args, **kwargs)
        except UnsuitedError as error:
            raise _refusal(func, str(error)) from None
        if result is None:
            raise _refusal(func, "it uses a parameter in a way that has no form by rows")
        return result

    def operator(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        self.refusal = _refusal(
            func, "it reads a parameter through a kept view, TorchScript or C++"
        )
        raise self.refusal


def _refusal(func: Any, reason: str) -> RuntimeError:
    return RefusalError(
        f"{_name_of(func)} cannot run inside members(): {reason}. population.member() evaluates any"
        " model, one member at a time."
    )


def _name_of(func: Any) -> str:
    name = torch.overrides.resolve_name(func) or getattr(func, "__qualname__", None) or str(func)
    return name.removesuffix(".__get__")


class _BatchNormByMember(TorchFunctionMode):
    """Keeps the members' batch statistics apart, also in a layer with no trained parameter."""

    def __init__(self, reader: _RowsReader) -> None:
        super().__init__()
        self._reader = reader
        self._is_entered = False

    def enter_once(self, modes: contextlib.ExitStack, tracked: buffers.Buffers) -> None:
        """Enters this mode if the model has a batch norm. Any mode slows all functions down."""
        if tracked.has_batch_norm and not self._is_entered:
            self._is_entered = True
            modes.enter_context(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        has_stand_in = any(issubclass(cls, StandIn) for cls in types)  # which gets there anyway
        if func is F.batch_norm and kwargs["training"] and not has_stand_in:
            return self._reader.apply_rule(func, args, kwargs)
        return func(*args, **kwargs)


class _Noise:
    """Some members' noise. It is kept within `KEPT_BYTES`, and the rest is drawn at each read."""

    def __init__(self, directions: Directions, groups: list[Group], members: Sequence[int]) -> None:
        self.directions, self.members = directions, members
        self._values: dict[int, Tensor] = {}  # by leaf
        self._factors: dict[int, Factors] = {}
        self._room = KEPT_BYTES[next(p for group in groups for p in group.params).device.type]
        if directions.low_rank:
            groups = stacks.select(groups, lambda param: not directions.has_factors(param))
        params = [param for group in groups for param in group.params]
        if (size := len(members) * sum([param.nbytes for param in params])) <= self._room:
            self._room -= size
        else:  # the smallest are kept
            smallest = sorted(params, key=lambda param: param.nbytes)
            kept = {param for param in smallest if self._takes(len(members) * param.nbytes)}
            groups = stacks.select(groups, kept.__contains__)
        self._groups, self.kept = groups, {leaf for group in groups for leaf in group.leaves}
        if not directions.low_rank:  # at low rank, a model may read none of them
            self._values = _values(directions, groups, members)
        # The low-rank kernel draws its own factors, for members that are in order.
        self.for_kernel: tuple[int, ...] = ()
        if isinstance(members, range) and directions.low_rank <= kernels.library.MOST_FUSED_RANK:
            method = directions.method
            source = kernels.signed(directions.seed), kernels.DISTRIBUTIONS[directions.distribution]
            layout = method.sides, members.start - method.baseline, len(members)
            self.for_kernel = *source, directions.low_rank, *layout

    def value(self, source: Source) -> Tensor:
        """Returns the members' values of a `kept` parameter. The first call draws all of them."""
        if not self._values:
            with torch_private.outside_transforms():
                self._values = _values(self.directions, self._groups, self.members)
        return self._values[source.leaf]

    def _takes(self, size: int) -> bool:
        fits = size <= self._room
        self._room -= size * fits
        return fits

    def factors(self, source: Source) -> Factors:
        """Returns the members' factors of a matrix, in its dtype."""
        if (factors := self._factors.get(source.leaf)) is None:
            assert isinstance(self.directions, LowRankDirections)
            members: Any = self.members
            drawn = members if isinstance(members, range) else range(max(members) + 1)
            with torch_private.outside_transforms():
                both = self.directions.member_factors(*source, drawn)
            chosen = both if drawn is members else [x[members] for x in both]
            factors = left, right = chosen[0].to(source.base), chosen[1].to(source.base)
            if self._takes(left.nbytes + right.nbytes):
                self._factors[source.leaf] = factors
        return factors


def _values(
    directions: Directions, groups: list[Group], members: Sequence[int]
) -> dict[int, Tensor]:
    """Does what `stacks.values` does, but members may repeat, as in the check for leaks."""
    if isinstance(members, range):
        return stacks.values(directions, groups, members)
    drawn = stacks.values(directions, groups, range(max(members) + 1))
    return {leaf: stack[members] for leaf, stack in drawn.items()}


class _Drawn(RowsWeight):
    """A weight whose members' values are too large to keep, and are drawn a few at a time.

    Its base is the parameter, or a transposed or cast form of it.
    """

    source: Source

    def __init__(
        self, reader: Rows, base: Tensor, source: Source, noise: _Noise, is_transposed: bool = False
    ) -> None:
        self.reader, self.base, self.source = reader, base, source
        self._noise, self._is_transposed = noise, is_transposed

    def _draw(self, part: slice) -> Tensor:
        param, leaf, sigma = self.source
        alone = [Group([param], [leaf], sigma)]
        values = _values(self._noise.directions, alone, self._noise.members[part])[leaf]
        return (values.mT if self._is_transposed else values).to(self.base.dtype)

    def stacked(self) -> Tensor:
        return self._draw(slice(None))

    def by_parts(self, compute: Callable[[slice, Tensor], Tensor]) -> Tensor:
        size = max(stacks.CHUNK_BYTES[self.base.device.type] // max(self.base.nbytes, 1), 1)
        return stacks.in_chunks(lambda i: compute(i, self._draw(i)), self.reader.members, size)

    def transposed(self) -> Weight:
        flipped = not self._is_transposed
        return type(self)(self.reader, self.base.t(), self.source, self._noise, flipped)


class _LowRank(_Drawn):
    """A member's matrix is ``base + left.T @ right``. Only elementwise uses build it."""

    def _factors(self) -> Factors:
        left, right = (x.to(self.base.dtype) for x in self._noise.factors(self.source))
        return (right, left) if self._is_transposed else (left, right)

    def linear(self, x: Tensor, bias: Tensor | Weight | None) -> Tensor:
        members, base = self._noise.for_kernel, self.base
        if members and (given := self.reader.for_kernels(x, base.dtype)) is not None:
            given = given.contiguous()  # torch would multiply some other layouts row by row
            _, leaf, sigma = self.source
            shift, bias_leaf, bias_sigma = bias, 0, 0.0
            if isinstance(bias, Weight):  # the kernel draws a whole parameter's noise too
                source = bias.source if bias.base.shape[0] == base.shape[0] else None
                shift, bias_leaf, bias_sigma = source or (None, 0, 0.0)
            out = F.linear(given, base, shift)  # type: ignore[arg-type]
            kernels.add_low_rank(
                out, given, *members, leaf, sigma, self._is_transposed, bias_leaf, bias_sigma
            )
            return bias.add_to(out) if shift is None and isinstance(bias, Weight) else out
        x, shape = self.reader.vectors(x)
        left, right = self._factors()
        if base is self.source.base and not (
            base.is_inference() or torch_private.is_transforming()
        ):
            base.requires_grad_()  # so that autocast casts it once, as it does the parameter
        out = F.linear(x, base, None if isinstance(bias, Weight) else bias)
        _add_product(out, torch.bmm(x, right.mT), left)
        if isinstance(bias, RowsWeight):
            out.add_(bias.aligned(2))
        return out.view(*shape, out.shape[2])

    def lookup(self, indices: Tensor) -> Tensor:
        indices, shape = self.reader.indices(indices)
        left, right = self._factors()
        out = F.embedding(indices, self.base)  # first, since it checks their range
        places = indices.long().unsqueeze(1).expand(*left.shape[:2], -1)
        _add_product(out, left.gather(2, places).mT, right)
        return out.view(*shape, out.shape[2])

    def cast(self, dtype: torch.dtype) -> Weight:
        return _LowRank(
            self.reader, self.base.to(dtype), self.source, self._noise, self._is_transposed
        )


def _add_product(out: Tensor, coefficients: Tensor, factor: Tensor) -> None:
    """Adds `coefficients @ factor` to `out`, for each member."""
    if factor.dtype != out.dtype:  # under autocast
        factor = factor.to(out.dtype)
    (out.addcmul_ if factor.shape[1] == 1 else out.baddbmm_)(coefficients, factor)


class _Alias(RowsWeight):
    """A tensor that shares a parameter's memory, and was made before the block."""

    def stacked(self) -> NoReturn:
        raise UnsuitedError("it reads a parameter through a view that was made beforehand")


def shared_out(inputs: Any, members: int) -> tuple[Any, int, int]:
    """Returns a copy of verify()'s inputs as a batch, with its members and the rows of each.

    An input has its rows on its first axis that is as long as the first input. Rows that the
    members cannot share out are repeated, for two of them.
    """
    tensors = (x for x in pytree.tree_leaves(inputs) if isinstance(x, Tensor) and x.ndim)
    rows = len(next(tensors, ()))
    if not rows:
        raise ValueError("verify() needs an input with rows on axis 0; pass the model a batch")
    if rows % members == 0:
        return pytree.tree_map_only(Tensor, torch.clone, inputs), members, rows // members

    def twice(x: Tensor) -> Tensor:
        return torch.cat([x, x], x.shape.index(rows)) if rows in x.shape else x.clone()

    return pytree.tree_map_only(Tensor, twice, inputs), 2, rows


def _check_for_leaks(
    model: nn.Module,
    args: Args,
    kwargs: Keywords,
    draw: Draw,
    reader: _RowsReader,
    weights: list[Weight],
) -> None:
    """Raises if one member's weights change another member's rows. It then puts `weights` back.

    The model runs on the same batch with the same weights for all members, and then with other
    weights for half of them. The remaining rows meet the same kernels on the same numbers, so their
    outputs must not change. The check uses a sigma far above the weights' rounding error.
    """
    interceptor, count = reader.interceptor, reader.members
    eps = coarsest_eps(draw.params)
    low_rank = draw.directions.low_rank or None
    directions = directions_for(METHODS["naive"], 0, "rademacher", low_rank, {})
    groups = interceptor.paused(_with_large_sigmas, interceptor.groups, eps)
    # Two levels reach the tensors in a cache of transformers', and stop short of a trainer's data.
    save = functools.partial(snapshot.save, is_wanted=buffers.is_worth_copying, depth=2)
    state = interceptor.paused(save, (model, args, kwargs))

    def restore() -> None:
        for saved in state:  # only what has changed, since the rest may be read-only
            # A write to a GPU's tensor may not show, since its values are not compared.
            if saved.has_changed() or getattr(saved.target, "is_cuda", False):
                saved.restore()

    def run(members: list[int]) -> Outputs:
        interceptor.replace_weights(interceptor.paused(reader.weights, directions, groups, members))
        try:
            with guards.forked(guards.generators_for(draw.params)):
                return record(model, args, kwargs, draw.trained_ids(), count, reader.total)
        finally:
            interceptor.replace_weights(weights)
            interceptor.paused(restore)

    alike = run([0] * count)
    # Halves show a transposition or a flip, and alternation shows a mix-up of neighbours.
    for changed in ([int(i < count // 2) for i in range(count)], [i % 2 for i in range(count)]):
        name = _first_leak(alike, run(changed), changed, eps)
        # A model that does not repeat itself, as when it draws from NumPy, cannot be checked.
        if name is not None and _first_leak(alike, run([0] * count), changed, eps) is None:
            where = repr(name) if name else "the model itself"
            cls = type(dict(model.named_modules())[name])
            raise RuntimeError(
                "this model does not suit members(): one member's weights change another member's"
                f" rows in the output of {where}, a {cls.__name__}. Each trained layer needs the"
                " rows on axis 0 and in order, and no layer may mix them. Use population.member()"
                " for it."
            )


def coarsest_eps(params: list[Tensor]) -> float:
    """Returns the epsilon of the coarsest arithmetic that the model may use, at least fp32's."""
    dtypes = {torch.float32, *(param.dtype for param in params if param.is_floating_point())}
    for device in {param.device.type for param in params} & {"cpu", "cuda"}:
        if torch.is_autocast_enabled(device):
            dtypes.add(torch.get_autocast_dtype(device))
        if device == "cuda":  # TF32 is as coarse
            dtypes.add(torch.float16)
    return max(torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1)


def _with_large_sigmas(groups: list[Group], eps: float) -> list[Group]:
    """Returns a group for each parameter, with a sigma in proportion to its root mean square."""
    share = max(2 * math.sqrt(eps), 0.05)
    singles = []
    for group in groups:
        for base, leaf in zip(group.params, group.leaves):
            rms = base.detach().flatten()[:_SAMPLE].double().square().mean().sqrt().item()
            singles.append(Group([base], [leaf], share * rms if 0 < rms < math.inf else share / 10))
    return singles


def record(
    model: nn.Module, args: Args, kwargs: Keywords, ids: Container[int], members: int, rows: int
) -> Outputs:
    """Runs the model on a batch of `rows` rows in all, and returns samples of its modules' outputs.

    It takes the modules that hold a parameter with one of the `ids`, in the order of their calls.
    """
    outputs = {}
    calls: collections.Counter[nn.Module] = collections.Counter()
    names = {module: name for name, module in model.named_modules()}

    def hook(module: nn.Module, _: Any, output: Any) -> None:
        calls[module] += 1
        tensors = [(i, x) for i, x in enumerate(pytree.tree_leaves(output)) if _is_dense_float(x)]
        for i, x in tensors:
            axes = [axis for axis, size in enumerate(x.shape) if size % rows == 0]
            # Later outputs, such as a recurrent state, may have the rows on any axis.
            is_first = i == tensors[0][0]
            if is_first and len(axes) > 1 and not any(map(_is_time_first, module.modules())):
                axes = axes[:1]
            outputs[names[module], calls[module], i] = [_sample(x, axis, members) for axis in axes]

    with guards.signals_deferred(), contextlib.ExitStack() as hooks, _WithoutRejectionSampling():
        for module in names:
            is_trained = any(id(param) in ids for param in module.parameters())
            if is_trained and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(hook))
        with guards.signals_allowed():
            model(*args, **kwargs)
    return outputs


# How many random numbers these take depends on their arguments, so one row shifts another's draws.
_MEANS: dict[str, Callable[..., Tensor]] = {
    "_standard_gamma": lambda shape, *_: shape.clone(),
    "_sample_dirichlet": lambda weights, *_: weights / weights.sum(-1, keepdim=True),
    "poisson": lambda rate, *_: rate.round(),
    "binomial": lambda count, chance, *_: (count * chance).round(),
}


class _WithoutRejectionSampling(TorchFunctionMode):
    """Makes each of torch's rejection samplers return its mean."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mean = _MEANS.get(getattr(func, "__name__", ""))
        return mean(*args) if mean and args else func(*args, **(kwargs or {}))


def _is_dense_float(x: Any) -> bool:
    is_dense = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
    return is_dense and x.is_floating_point() and x.numel() > 0


def _is_time_first(module: nn.Module) -> bool:
    return isinstance(module, (nn.RNNBase, nn.MultiheadAttention)) and not module.batch_first


def _sample(x: Tensor, axis: int, members: int) -> Tensor:
    """Returns some elements of each member, as a copy. An odd stride reaches all columns."""
    stride = min(x.numel() // _SAMPLE, x.numel() // members // 256) | 1
    return x.detach().movedim(axis, 0).reshape(members, -1)[:, ::stride].nan_to_num(0, 0, 0)


def _first_leak(before: Outputs, after: Outputs, changed: list[int], eps: float) -> str | None:
    """Returns the first module whose output has changed in rows whose weights have not."""

    def leaks(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape:
            return False
        is_changed = torch.tensor(changed, dtype=torch.bool, device=a.device)
        errors = (a.double() - b.double()).square().mean(1)
        rounding = (2 * max(eps, torch.finfo(a.dtype).eps)) ** 2 * a.double().square().mean()
        allowed = torch.maximum(_LEAK**2 * errors[is_changed].mean(), rounding)
        return bool(errors[~is_changed].mean() > allowed)

    for key, samples in before.items():
        if (by_axis := list(map(leaks, samples, after.get(key, [])))) and all(by_axis):
            return key[0]
    return None

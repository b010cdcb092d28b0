"""members(): many members in one ordinary batch, in which each has rows of its own."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zogx._utils import random_state, signals, torch_private
from zogx._utils.torch_private import pytree
from zogx.directions import METHODS, Directions, Group, directions_for
from zogx.population import buffers, interception, operators, stacks
from zogx.population.by_rows import Rows, RowsWeight, UnsuitedError
from zogx.population.evaluator import Draw, Evaluator
from zogx.population.factors import Factored
from zogx.population.interception import Args, Interceptor, Keywords, Source, StandIn, Weight
from zogx.population.snapshot import Snapshot
from zogx.population.stacks import Empty

KEPT_BYTES = {"cpu": 1 << 30, "cuda": 4 << 30}  # of noise that is drawn once for the whole block


class _Noise:
    """A block's noise. That of the smallest parameters is kept, and the rest drawn at each read."""

    def __init__(
        self, directions: Directions, groups: list[Group], members: Sequence[int], empty: Empty
    ) -> None:
        self._directions, self._members = directions, members
        bases = [base for group in groups for base in group.params]
        sizes = [len(members) * stacks.member_bytes(directions, base) for base in bases]
        budget = KEPT_BYTES[bases[0].device.type]
        if sum(sizes) > budget:
            order = sorted(range(len(bases)), key=sizes.__getitem__)
            totals = itertools.accumulate(sizes[i] for i in order)
            kept = {bases[i] for i, total in zip(order, totals) if total <= budget}
            groups = stacks.select(groups, kept.__contains__)
        full = stacks.select(groups, lambda param: not directions.has_factors(param))
        thin = stacks.select(groups, directions.has_factors)
        self.kept_values = stacks.values(directions, full, members, empty)
        self.kept_factors = stacks.factors(directions, thin, members, empty)

    def values(self, source: Source, part: slice) -> Tensor:
        return self._draw(stacks.values, source, self._members[part])

    def factors(self, source: Source) -> tuple[Tensor, Tensor]:
        return self._draw(stacks.factors, source, self._members)

    def _draw(self, draw: Callable[..., Any], source: Source, members: Sequence[int]) -> Any:
        group = Group([source.base], [source.leaf], source.sigma)
        return draw(self._directions, [group], members)[source.leaf]


class _Drawn(RowsWeight):
    """A weight whose members' values are too large to keep, and are drawn a few at a time."""

    def __init__(self, reader: Rows, base: Tensor, draw: Callable[[slice], Tensor]) -> None:
        self.reader, self.base, self._draw = reader, base, draw

    def stacked(self) -> Tensor:
        return self._draw(slice(None))

    def by_parts(self, compute: Callable[[slice, Tensor], Tensor]) -> Tensor:
        size = max(stacks.CHUNK_BYTES[self.base.device.type] // max(self.base.nbytes, 1), 1)
        return stacks.in_chunks(lambda i: compute(i, self._draw(i)), self.reader.members, size)

    def transposed(self) -> Weight:
        return _Drawn(self.reader, self.base.t(), lambda part: self._draw(part).mT)


class _LowRank(_Drawn):
    """A member's matrix is ``base + left.T @ right``. Only elementwise uses build it."""

    def __init__(
        self,
        reader: Rows,
        base: Tensor,
        draw: Callable[[slice], Tensor],
        get_factors: Callable[[], tuple[Tensor, Tensor]],
    ) -> None:
        self.reader, self.base, self._draw, self._factors = reader, base, draw, get_factors

    def linear(self, x: Tensor, bias: Tensor | Weight | None) -> Tensor:
        x, shape = self.reader.vectors(x)
        shared_bias = None if isinstance(bias, Weight) else bias
        out = Factored(self.base, *self._factors()).linear(x, shared_bias)
        if isinstance(bias, RowsWeight):
            out.add_(bias.aligned(2))
        return out.view(*shape, out.shape[2])

    def lookup(self, indices: Tensor) -> Tensor:
        indices, shape = self.reader.indices(indices)
        out = Factored(self.base, *self._factors()).lookup(indices)
        return out.view(*shape, out.shape[2])

    def transposed(self) -> Weight:
        return _LowRank(
            self.reader, self.base.t(), lambda i: self._draw(i).mT, lambda: self._factors()[::-1]
        )

    def cast(self, dtype: torch.dtype) -> Weight:
        def cast_factors() -> tuple[Tensor, Tensor]:
            left, right = self._factors()
            return left.to(dtype), right.to(dtype)

        base = self.base.to(dtype)
        return _LowRank(self.reader, base, lambda i: self._draw(i).to(dtype), cast_factors)


class _Alias(RowsWeight):
    """A tensor that shares a parameter's memory, and was made before the block."""

    def stacked(self) -> NoReturn:
        raise UnsuitedError("it reads a parameter through a view that was made beforehand")


class _RowsReader(Rows):
    def __init__(self, interceptor: Interceptor, members: int, rows: int) -> None:
        super().__init__(members, rows)
        self.interceptor: Interceptor | None = interceptor
        self.was_read = False
        self.refusal: RuntimeError | None = None  # the last one that was raised into C++

    def weights(
        self, directions: Directions, groups: list[Group], members: Sequence[int], empty: Empty
    ) -> list[Weight]:
        """Returns, for each of the groups' parameters, its weight for these members."""
        noise = _Noise(directions, groups, members, empty)
        sources = (Source(*pair, g.sigma) for g in groups for pair in zip(g.params, g.leaves))
        return [self._weight(source, directions, noise) for source in sources]

    def _weight(self, source: Source, directions: Directions, noise: _Noise) -> Weight:
        base, leaf = source.base, source.leaf
        if leaf in noise.kept_values:
            return self.weight_of(noise.kept_values[leaf], base)
        draw = functools.partial(noise.values, source)
        if not directions.has_factors(base):
            return _Drawn(self, base, draw)
        if not base.is_inference():
            base.requires_grad_()  # so that autocast casts it once, as it does the parameter
        kept = noise.kept_factors.get(leaf)
        return _LowRank(self, base, draw, lambda: kept or noise.factors(source))

    def function(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        if self.interceptor is None:
            raise RuntimeError(
                f"{interception.name_of(func)} got a tensor that was derived from a parameter"
                " inside members(), and is valid only there; derive it again in each block"
            )
        self.was_read = True
        if func is F.linear and not kwargs and not self.interceptor.checks_every_operator:
            result = self._usual_linear(*args)
            if result is not None:
                return result
        return self.interceptor.answer(self, self.read, func, args, kwargs)

    def _usual_linear(self, x: Any, matrix: Any, bias: Any = None) -> Tensor | None:
        """Computes a layer whose parameters are all trained, or returns None for any other case.

        For a small policy, the general way takes longer than the product.
        """
        weight, shift = getattr(matrix, "zogx_weight", None), getattr(bias, "zogx_weight", None)
        if type(x) is not Tensor or not (
            weight and weight.reader is self and weight.base.ndim == 2
        ):
            return None
        if bias is not None and not (shift and shift.reader is self and shift.base.ndim == 1):
            return None
        try:
            return weight.linear(x, shift)
        except UnsuitedError as error:
            raise _refusal(F.linear, str(error)) from None

    def read(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        try:
            result = operators.thin(func, args, kwargs)
            if result is None and (rule := operators.HANDLERS.get(func)) and rule.by_rows:
                result = None if "out" in kwargs else rule.by_rows(self, func, *args, **kwargs)
        except UnsuitedError as error:
            raise _refusal(func, str(error)) from None
        if result is None:
            raise _refusal(func, "it uses a parameter in a way that has no form by rows")
        return result

    def operator(self, func: Any, args: Args, kwargs: Keywords) -> Any:
        if interception.reads_no_element(func):
            return interception.on_bases(func, args, kwargs)
        self.refusal = _refusal(
            func, "it reads a parameter through a kept view, TorchScript or C++"
        )
        raise self.refusal


class RefusalError(RuntimeError):
    """A function cannot run inside members()."""


def _refusal(func: Any, reason: str) -> RuntimeError:
    return RefusalError(
        f"{interception.name_of(func)} cannot run inside members(): {reason}. population.member()"
        " evaluates any model, one member at a time."
    )


class _BatchNormByMember(TorchFunctionMode):
    """Keeps the members' batch statistics apart, also in a layer with no trained parameter."""

    def __init__(self, reader: _RowsReader) -> None:
        super().__init__()
        self._reader = reader

    @signals.defers_interrupts
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        has_stand_in = any(issubclass(kind, StandIn) for kind in types)  # which gets there anyway
        if func is F.batch_norm and kwargs["training"] and not has_stand_in:
            return self._reader.read(func, args, kwargs)
        return func(*args, **kwargs)


class _Block:
    """One use of members(). It checks each model that is called for the first time."""

    def __init__(self, draw: Draw, members: range, rows: int, evaluator: Evaluator) -> None:
        self._draw, self._buffers = draw, evaluator.buffers
        self.interceptor = Interceptor(draw.params, draw.groups)
        self.reader = _RowsReader(self.interceptor, len(members), rows)
        self.modes = contextlib.ExitStack()
        self._has_batch_norm = False
        self._called: set[nn.Module] = set()

    def keep_statistics_apart(self) -> None:
        if self._buffers.has_batch_norm and not self._has_batch_norm:
            self._has_batch_norm = True
            self.modes.enter_context(_BatchNormByMember(self.reader))

    @signals.defers_interrupts
    def check(self, verified: set[int], model: nn.Module, args: Args, kwargs: Keywords) -> None:
        """Raises if a model that has a parameter outside of `verified` mixes up the members."""
        if model in self._called:
            return
        self._called.update(model.modules())
        self._buffers.add(model)
        self.keep_statistics_apart()
        trained = {id(param) for group in self._draw.groups for param in group.params}
        own = trained.intersection(map(id, model.parameters()))
        if own - verified and self.reader.members > 1:
            try:
                check(model, args, kwargs, self._draw, self.reader, self.interceptor)
            except BaseException:
                self._called.clear()  # so that a second try is checked too
                raise
            verified |= own


@contextlib.contextmanager
def in_one_batch(
    draw: Draw, members: range, rows: int, evaluator: Evaluator, verified: set[int]
) -> Iterator[None]:
    """The block of members(). It must be entered and left with Ctrl-C deferred."""
    block = _Block(draw, members, rows, evaluator)
    interceptor, reader = block.interceptor, block.reader
    # Blocks that start at different members must not repeat each other's draws.
    seed = (draw.torch_seed + members.start) % (1 << 64)
    with evaluator.scratch.lease() as lease, torch.no_grad():
        try:
            interceptor.assign(
                reader.weights(draw.directions, interceptor.groups, members, lease.empty)
            )
            with (
                evaluator.restoring_buffers(draw),
                random_state.forked(random_state.generators_for(draw.params), seed),
                interceptor.eagerly(reader, functools.partial(_Alias, reader), evaluator.warn_once),
                block.modes as modes,
            ):
                block.keep_statistics_apart()
                if not buffers.has_all(verified, draw.groups):
                    check = functools.partial(block.check, verified)
                    modes.enter_context(torch_private.before_module_calls(check))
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
            reader.interceptor = reader.refusal = None
            interceptor.close()


# Checks that, in members(), one member's weights have no effect on another member's rows.
#
# The model runs on the same batch with the same weights for all members, and then with other
# weights
# for half of them. The remaining rows meet the same kernels on the same numbers, so their outputs
# must not change. The check has a sigma of its own, far above the weights' rounding error.

_SAMPLE = 1 << 16  # about so many elements of each output are compared
_LEAK = 0.01  # of the change in a member's own rows, the share that rounding may cause in others


# By a module's name, its call and its output: [member, element] for each axis that may be the rows.
Outputs = dict[tuple[str, int, int], list[Tensor]]

# How many random numbers these take depends on their arguments, so one row shifts another's draws.
_MEANS: dict[str, Callable[..., Tensor]] = {
    "_standard_gamma": lambda shape, *_: shape.clone(),
    "_sample_dirichlet": lambda weights, *_: weights / weights.sum(-1, keepdim=True),
    "poisson": lambda rate, *_: rate.round(),
    "binomial": lambda count, chance, *_: (count * chance).round(),
}


class _WithoutRejectionSampling(TorchFunctionMode):
    """Makes each of torch's rejection samplers return its mean."""

    @signals.defers_interrupts
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mean = _MEANS.get(getattr(func, "__name__", ""))
        return mean(*args) if mean and args else func(*args, **(kwargs or {}))


def coarsest_eps(draw: Draw) -> float:
    """The machine epsilon of the coarsest arithmetic that the model may use, at least fp32's."""
    dtypes = {torch.float32, *(p.dtype for p in draw.params if p.is_floating_point())}
    for kind in {param.device.type for param in draw.params} & {"cpu", "cuda"}:
        if torch.is_autocast_enabled(kind):
            dtypes.add(torch.get_autocast_dtype(kind))
        if kind == "cuda":  # TF32 is as coarse
            dtypes.add(torch.float16)
    return max(torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1)


def unsuited(modules: Mapping[str, nn.Module], name: str, found: str, hint: str = "") -> Exception:
    """The error for a model that mixes up the members, first in the module of this name."""
    where = f"{repr(name) if name else 'the model itself'}, a {type(modules[name]).__name__}"
    return RuntimeError(
        f"this model does not suit members(): {found} in the output of {where}. {hint}Each trained"
        " layer needs the rows on axis 0 and in order, and no layer may mix them. Use"
        " population.member() for it."
    )


def check(
    model: nn.Module, args: Args, kwargs: Keywords, draw: Draw, rows: Any, interceptor: Interceptor
) -> None:
    """Raises if the model mixes up the members. It runs inside the block whose reader is `rows`."""
    eps, count, modules = coarsest_eps(draw), rows.members, dict(model.named_modules())
    low_rank = draw.directions.low_rank or None
    directions = directions_for(METHODS["naive"], 0, "rademacher", low_rank, {})
    groups = interceptor.paused(_with_large_sigmas, interceptor.groups, eps)
    state = interceptor.paused(Snapshot, model, args, kwargs)
    generators = random_state.generators_for(draw.params)
    trained = {id(param) for group in draw.groups for param in group.params}
    compared = {n: m for n, m in modules.items() if not trained.isdisjoint(map(id, m.parameters()))}

    def run(members: list[int]) -> Outputs:
        weights = interceptor.paused(rows.weights, directions, groups, members, torch.empty)
        try:
            with interceptor.substituted(weights), random_state.forked(generators):
                return _record(model, args, kwargs, compared, rows)
        finally:
            interceptor.paused(state.restore)

    alike = run([0] * count)
    # Halves show a transposition or a flip, and alternation shows a mix-up of neighbours.
    for changed in ([int(i < count // 2) for i in range(count)], [i % 2 for i in range(count)]):
        name = _first_leak(alike, run(changed), changed, eps)
        # A model that does not repeat itself, as when it draws from NumPy, cannot be checked.
        if name is not None and _first_leak(alike, run([0] * count), changed, eps) is None:
            raise unsuited(modules, name, "one member's weights change another member's rows")


def _with_large_sigmas(groups: list[Group], eps: float) -> list[Group]:
    """Returns a group for each parameter, with a sigma in proportion to its root mean square."""
    share, found = max(2 * math.sqrt(eps), 0.05), []
    for group in groups:
        for base, leaf in zip(group.params, group.leaves):
            size = base.detach().flatten()[:_SAMPLE].double().square().mean().sqrt().item()
            found.append(Group([base], [leaf], share * size if 0 < size < math.inf else share / 10))
    return found


def _record(
    model: nn.Module, args: Args, kwargs: Keywords, modules: dict[str, nn.Module], rows: Rows
) -> Outputs:
    """Runs the model, and returns samples of the modules' outputs in the order of their calls."""
    outputs = {}
    calls: collections.Counter[nn.Module] = collections.Counter()
    names = {module: name for name, module in modules.items()}

    def hook(module: nn.Module, _: Any, output: Any) -> None:
        tensors = [x for x in pytree.tree_leaves(output) if _is_dense_float(x)]
        calls[module] += 1
        for i, x in enumerate(tensors):
            axes = [axis for axis, size in enumerate(x.shape) if size % rows.total == 0]
            # Later outputs, such as a recurrent state, may have the rows on any axis.
            if not i and len(axes) > 1 and not any(map(_is_time_first, module.modules())):
                axes = axes[:1]
            outputs[names[module], calls[module], i] = [_sample(x, a, rows.members) for a in axes]

    with contextlib.ExitStack() as hooks, _WithoutRejectionSampling():
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(hook))
        model(*args, **kwargs)
    return outputs


def _is_dense_float(x: Any) -> bool:
    is_dense = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
    return is_dense and x.is_floating_point() and x.numel() > 0


def _is_time_first(module: nn.Module) -> bool:
    return isinstance(module, (nn.RNNBase, nn.MultiheadAttention)) and not module.batch_first


def _sample(x: Tensor, axis: int, members: int) -> Tensor:
    stride = min(x.numel() // _SAMPLE, x.numel() // members // 256) | 1
    return x.detach().movedim(axis, 0).reshape(members, -1)[:, ::stride].nan_to_num(0, 0, 0)


def _first_leak(before: Outputs, after: Outputs, changed: list[int], eps: float) -> str | None:
    """The name of the first module whose output has changed in rows whose weights have not."""

    def leaks(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape:
            return False
        is_changed = torch.tensor(changed, dtype=torch.bool, device=a.device)
        errors = (a.double() - b.double()).square().mean(1)
        rounding = (2 * max(eps, torch.finfo(a.dtype).eps)) ** 2 * a.double().square().mean()
        allowed = torch.maximum(_LEAK**2 * errors[is_changed].mean(), rounding)
        return bool(errors[~is_changed].mean() > allowed)

    for key, samples in before.items():
        if (found := list(map(leaks, samples, after.get(key, [])))) and all(found):
            return key[0]
    return None

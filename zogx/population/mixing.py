"""Checks that, in members(), one member's weights have no effect on another member's rows.

The model runs on the same batch with the same weights for all members, and then with other weights
for half of them. The remaining rows meet the same kernels on the same numbers, so their outputs
must not change. The check has a sigma of its own, far above the weights' rounding error.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zogx._utils import random_state, signals
from zogx._utils.torch_private import pytree
from zogx.directions import METHODS, Group, directions_for
from zogx.population.by_rows import Rows
from zogx.population.evaluator import Draw
from zogx.population.interception import Interceptor
from zogx.population.snapshot import Snapshot
from zogx.population.stand_ins import Args, Keywords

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

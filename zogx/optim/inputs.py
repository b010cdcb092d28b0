"""Checks what users give an optimizer, parameter groups and losses, and weighs the losses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from zogx import directions, guards, kernels
from zogx._utils import checks, shards
from zogx.directions import Group, Options
from zogx.kernels import NONFINITE, SHAPINGS
from zogx.population.evaluator import Draw, Evaluator

Settings = Mapping[str, Any]  # a parameter group, or its checked numbers
ParamGroups = Sequence[Settings]
State = Mapping[Tensor, dict[str, Any]]  # an optimizer's


def refuse_keywords(name: str, keywords: Mapping[str, Any], reasons: Mapping[str, str]) -> None:
    """Raises for a keyword that an optimizer does not take, with the reason if there is one."""
    for keyword, value in keywords.items():
        if keyword not in reasons:
            raise TypeError(f"{name}() got an unexpected keyword argument {keyword!r}")
        if value is not None:
            raise TypeError(f"{name} takes no {keyword}: {reasons[keyword]}; leave it out")


def _unnamed(entry: Any) -> Any:
    return entry[1] if isinstance(entry, tuple) else entry


def _distinct(params: Tensor | Iterable[Any]) -> list[Any]:
    """Drops the repeats of tied parameters. An entry may be a (name, parameter) pair."""
    if isinstance(params, (set, frozenset)):
        raise TypeError("parameters are numbered in order, and a set has none; pass a list")
    entries: dict[int, Any] = {}
    for entry in [params] if isinstance(params, Tensor) else params:
        entries.setdefault(id(_unnamed(entry)), entry)
    return list(entries.values())


def materialised(params: Any) -> Any:
    """Turns the iterators in an optimizer's first argument into lists."""
    if not isinstance(params, (Iterator, list, tuple)):
        return params
    return [checked_group(entry) if isinstance(entry, dict) else entry for entry in params]


def tensors_of(params: Tensor | Iterable[Any]) -> list[Tensor]:
    """Returns the tensors in anything that an optimizer takes as its first argument."""
    if not isinstance(params, Iterable):
        raise TypeError(f"params is {checks.describe(params)}; pass model.parameters()")
    entries = []
    for entry in _distinct(params):
        entries += _distinct(entry["params"]) if isinstance(entry, dict) else [entry]
    leaves = [_unnamed(entry) for entry in entries]
    checks.kernel_operands("params", shards.all_local(leaves), skip=lambda _: True)
    return leaves


def checked_group(group: Any) -> dict[str, Any]:
    """Returns a copy of a group, with each of its parameters checked and listed once."""
    if not isinstance(group, dict) or "params" not in group:
        raise TypeError(f"a group must be a dict with 'params', but is {checks.describe(group)}")
    entries = _distinct(group["params"])
    params = [_unnamed(entry) for entry in entries]
    checks.kernel_operands("the parameters", _local(params), skip=lambda p: not p.requires_grad)
    _refuse_wrappers(params)
    return {**group, "params": entries}


def _local(params: list[Tensor]) -> list[Tensor]:
    """Returns each parameter, or a DTensor's local shard, which is frozen if the DTensor is."""
    for param in params:
        if shards.is_sharded(param) and param.requires_grad:
            shards.first_row(param)  # raises for a placement that zogx cannot train
    return [
        shards.local(p).detach().requires_grad_(p.requires_grad) if shards.is_sharded(p) else p
        for p in params
    ]


def _refuse_wrappers(params: list[Tensor]) -> None:
    for index, param in shards.subclassed(params):
        if param.requires_grad and (shards.is_wrapper(param) or shards.is_quantised(param)):
            raise TypeError(
                f"tensor {index} of the parameters is a {type(param).__name__}, which zogx cannot"
                " write to. Freeze quantised weights with requires_grad_(False), and train LoRA"
                " adapters beside them."
            )


def bounds_of(param_groups: ParamGroups) -> list[Any]:
    """Returns each group's checked bounds, or None. Checking tensors on a GPU waits for it."""
    return [
        None
        if group.get("bounds") is None
        else directions.checked(group["bounds"], [p for p in group["params"] if p.requires_grad])
        for group in param_groups
    ]


def all_of(param_groups: ParamGroups) -> list[Tensor]:
    return [param for group in param_groups for param in group["params"]]


def trained_groups(param_groups: ParamGroups, sigma_of: Callable[[Any], float]) -> list[Group]:
    """Returns the groups without frozen parameters. The rest keep their numbers in the stream."""
    groups, first = [], 0
    for group in param_groups:
        params = group["params"]
        leaves = [leaf for leaf, param in enumerate(params, first) if param.requires_grad]
        groups.append(Group([params[leaf - first] for leaf in leaves], leaves, sigma_of(group)))
        first += len(params)
    trained = [param for group in groups for param in group.params]
    if not trained:
        raise ValueError(
            "all parameters are frozen; call requires_grad_() on those that should be trained (no"
            " gradient is ever stored for them)"
        )
    _refuse_wrappers(trained)
    return groups


def check_unconverted(params: list[Tensor], originals: Mapping[int, Tensor]) -> None:
    """Raises if the closure has changed a parameter's shape, dtype or device."""
    for leaf, old in originals.items():
        new = params[leaf]
        if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            raise RuntimeError(
                f"the closure turned parameter {leaf} into {checks.describe(new)} on {new.device};"
                " convert or move the model between steps"
            )


def one_loss(loss: Any, name: str = "the closure's loss") -> Tensor | float:
    """Checks a member's loss and copies it, since the next member may reuse its memory."""
    if not isinstance(loss, Tensor):
        return checks.real(name, loss.item() if getattr(loss, "size", None) == 1 else loss)
    if loss.numel() != 1 or loss.is_complex():
        raise ValueError(f"{name} is {checks.describe(loss)}; reduce it to one real number")
    if loss.is_cpu:
        return float(loss.item())
    return loss.detach().to(torch.float64, copy=True).view(())


def losses_of_members(
    closure: Callable[[], Any], evaluator: Evaluator, draw: Draw
) -> list[Tensor | float]:
    """Calls the closure for each local member. The caller defers Ctrl-C, and releases the model."""
    evaluator.prepare(draw)
    losses = []
    with torch.no_grad():
        for member in draw.local:
            with evaluator.showing(draw, member), guards.signals_allowed():
                losses.append(one_loss(closure()))
    return losses


def joined(losses: list[Tensor | float]) -> Tensor:
    """Returns the losses as one fp64 vector, which is on a GPU if any of them is."""
    device = next((loss.device for loss in losses if isinstance(loss, Tensor)), None)
    if device is None:
        return torch.tensor(losses, dtype=torch.float64, device="cpu")
    return torch.stack(
        [
            loss.to(device)
            if isinstance(loss, Tensor)
            else torch.full((), loss, dtype=torch.float64, device=device)
            for loss in losses
        ]
    )


def told_loss(loss: Any, name: str) -> Tensor | float:
    return torch.nan if loss is None else one_loss(loss, name)


def all_losses(losses: Any, local: range) -> Tensor:
    """Checks the argument of `tell`, and returns it as a tensor. None becomes NaN."""
    if isinstance(losses, (list, tuple)):
        losses = joined([v if type(v) is float else told_loss(v, "each loss") for v in losses])
    elif not isinstance(losses, Tensor):
        if not hasattr(losses, "tolist"):
            raise TypeError(
                f"losses must be a tensor, an array or a list, but is {checks.describe(losses)}"
            )
        numbers = losses.tolist()
        if isinstance(numbers, list) and None in numbers:
            return all_losses(numbers, local)
        losses = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    if losses.shape != (len(local),) or losses.is_complex():
        raise ValueError(
            f"tell() needs {len(local)} real losses, one for each member of population.local, but"
            f" got shape {list(losses.shape)} of {losses.dtype}"
        )
    return losses.detach() if losses.requires_grad else losses


def refuse_losses(losses: Tensor) -> NoReturn:
    """Raises the error for losses that give no step."""
    if bad := (~losses.isfinite()).nonzero().flatten().tolist():
        raise ValueError(
            f"{len(bad)} of {len(losses)} losses are not finite: member {bad[0]}'s is"
            f" {losses[bad[0]].item()}. Nothing has changed. Mend the objective, or pass"
            " nonfinite='skip' or nonfinite='worst'."
        )
    raise ValueError(
        f"losses up to {losses.abs().max().item():g} give an estimate that would overflow. Nothing"
        " has changed. Scale the losses down, or pass shaping='rank'."
    )


class Weighed(NamedTuple):
    """The result of `weigh`, as fp64 tensors that stay on the losses' device."""

    slopes: Tensor  # each direction's coefficient times sigma
    summary: Tensor  # the four numbers of Summary in csrc/core/weighing.h, of which `kept` is first
    mean: Tensor  # the mean of the finite losses
    losses: Tensor  # a copy

    @property
    def kept(self) -> int:
        """The number of directions left, or 0 if the step must not be taken. It waits for a GPU."""
        return int(self.summary.tolist()[0])


def slope_limit(largest: float, draw: Draw, options: Options) -> float:
    """Returns the largest slope for which every element of the estimate is below `largest`."""
    sigma = min(group.sigma for group in draw.groups if group.params)
    return largest / (draw.directions.largest_draw * options.num_samples) * sigma


def weigh(losses: Tensor, options: Options, limit: float) -> Weighed:
    """Turns losses into slopes. If one's size reaches `limit`, `kept` is 0, to skip the step."""
    method, nonfinite, shaping = (
        options.estimator,
        NONFINITE[options.nonfinite],
        SHAPINGS[options.shaping],
    )
    settings = method.baseline, method.sides, options.maximize, nonfinite, options.top or 0, shaping
    return Weighed._make(kernels.weigh(losses, *settings, limit))


def unshaped(losses: Tensor, nonfinite: str) -> Weighed:
    """Weighs each loss as a direction of its own, for the summary alone."""
    choice = NONFINITE["raise" if nonfinite == "raise" else "skip"]
    return Weighed._make(kernels.weigh(losses, 0, 1, False, choice, 0, SHAPINGS[None], torch.inf))

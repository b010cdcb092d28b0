"""The running mean and deviation of observations, which standardise them for the policy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._base.torch_private import pytree

_FORMAT = 2  # a state dict of format 1 has no "format" entry


class Sums(NamedTuple):
    """Each episode's sums of x - origin and of its square, over its observations x.

    The origin is the episode's first observation, so that a large offset costs no precision.
    """

    origin: Tensor
    total: Tensor
    squares: Tensor

    def plus(self, leaf: Tensor, ended: Tensor) -> Sums:
        offset = (leaf - self.origin).masked_fill_(ended.view(-1, *[1] * (leaf.ndim - 1)), 0)
        return Sums(self.origin, self.total + offset, torch.addcmul(self.squares, offset, offset))


class Moments(NamedTuple):
    """The running mean and spread of one tensor of the observation, in float64."""

    mask: Tensor  # the elements that are standardised
    mean: Tensor
    squares: Tensor  # the sum of the squared distances from the mean


class Normalizer:
    """Keeps the observations' running statistics on their device, without host synchronisation."""

    def __init__(self, observation: Any, mask_of: Callable[[Tensor], Tensor], is_on: bool) -> None:
        leaves, self.structure = pytree.tree_flatten(observation)
        self.shapes = [list(leaf.shape[1:]) for leaf in leaves]
        paths = (pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(observation))
        self.tensors = {
            p: (list(x.shape[1:]), x.is_floating_point()) for p, x in zip(paths, leaves)
        }
        self._dtypes = [torch.promote_types(leaf.dtype, torch.float32) for leaf in leaves]
        self._is_on, self._least_variance = is_on, 0.0
        self._count = torch.zeros((), dtype=torch.float64, device=leaves[0].device)
        self.steps = self._count.long()
        self._moments: dict[int, Moments] = {}  # by the place among the observation's tensors
        for place, mask in enumerate(map(mask_of, leaves) if is_on else ()):
            if mask.any():
                zeros = self._count.new_zeros(mask.shape)
                self._moments[place] = Moments(mask.to(zeros.device), zeros, zeros)

    def scalings(self) -> dict[int, tuple[Tensor, Tensor]]:
        """Returns (shift, scale) for each normalised tensor of the observation, by its position.

        The policy sees (x - shift) * scale. The scale is 0 for an element that has never varied.
        """
        found = {}
        for place, (mask, mean, squares) in self._moments.items():
            variance = (squares / self._count).clamp_min(self._least_variance)
            scale = torch.where(variance > 0, variance.rsqrt(), 0)
            used, dtype = mask & (self._count > 0), self._dtypes[place]
            found[place] = mean.where(used, 0).to(dtype), scale.where(used, 1).to(dtype)
        return found

    def empty_sums(self, observation: Any) -> dict[int, Sums]:
        leaves = self.structure.flatten_up_to(observation)
        origins = {i: leaves[i].to(self._dtypes[i], copy=True) for i in self._moments}
        return {i: Sums(x, torch.zeros_like(x), torch.zeros_like(x)) for i, x in origins.items()}

    def update(self, sums: dict[int, Sums], lengths: Tensor, taken: Tensor) -> None:
        """Adds the episodes in the mask `taken` to the statistics, and all `lengths` to `steps`."""
        counts = (lengths * taken).double()
        count, moments = self._count + counts.sum(), {}
        for place, (mask, mean, squares) in self._moments.items():
            first_taken = taken.byte().argmax(0, keepdim=True)
            column = (-1, *[1] * mean.ndim)
            origin, total, own = (x.double().where(taken.view(column), 0) for x in sums[place])
            centre = mean.where(self._count > 0, origin.index_select(0, first_taken)[0])
            gap = origin - centre
            moved = total + counts.view(column) * gap  # the sum of x - centre
            squares = squares + (own + gap * (total + moved)).sum(0)
            change = moved.sum(0) / count.clamp_min(1)
            moments[place] = Moments(mask, centre + change, squares - count * change.square())
        self._count, self._moments, self.steps = count, moments, self.steps + lengths.sum()

    def state_dict(self) -> dict[str, Any]:
        moments = {
            place: {name: x.to("cpu", copy=True) for name, x in own._asdict().items()}
            for place, own in self._moments.items()
        }
        return {
            "format": _FORMAT,
            "normalize": self._is_on,
            "shapes": [list(shape) for shape in self.shapes],
            "steps": int(self.steps),
            "count": int(self._count),
            "least_variance": self._least_variance,
            "moments": moments,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if set(saved) == {"sums", "normalize"} and isinstance(saved["sums"], Tensor):
            saved = _from_format_1(saved["sums"], bool(saved["normalize"]))
        if saved.get("format") != _FORMAT or set(saved) != set(self.state_dict()):
            raise ValueError(
                f"this state dict has the entries {list(saved)}; pass what"
                " Rollouts.state_dict() returned, in this release or an earlier one"
            )
        if saved["shapes"] != self.shapes:
            theirs, ours = (" and ".join(map(str, x)) for x in (saved["shapes"], self.shapes))
            raise ValueError(
                f"this state dict is for observations of shape {theirs}, not {ours}; it belongs to"
                " another environment"
            )
        self._moments = {
            place: Moments(**{name: x.to(self._count.device, copy=True) for name, x in own.items()})
            for place, own in saved["moments"].items()
        }
        self._is_on, self._least_variance = saved["normalize"], saved["least_variance"]
        self._count = self._count.new_tensor(saved["count"])
        self.steps = self.steps.new_tensor(saved["steps"])


def _from_format_1(sums: Tensor, normalize: bool) -> dict[str, Any]:
    """Converts the first format, which has the sums of the powers 0, 1 and 2, to moments.

    Its policy was trained with every element standardised, by a deviation of at least 0.01.
    """
    count, (_, total, squares) = int(sums.view(-1)[0]), sums.double()
    mean = total / max(count, 1)
    mask = torch.ones_like(mean, dtype=torch.bool)
    moments = Moments(mask, mean, squares - total * mean)._asdict()
    return {
        "format": _FORMAT,
        "normalize": normalize,
        "shapes": [list(mean.shape)],
        "steps": count,
        "count": count,
        "least_variance": 1e-4,
        "moments": {0: moments} if normalize else {},
    }

"""The running mean and deviation of observations, which standardise them for the policy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zogx._utils.torch_private import pytree
from zogx.kernels import quicker

_FORMAT = 3  # format 2 has no flags in its moments, and format 1 has no "format" entry
# A short formula in float32 is off by this share of its result, even if that is stored as float64.
# Past the size below, only the observation's own dtype counts, so a large offset hides nothing.
_FLOAT32_ERROR, _LARGEST_ROUNDED = 2e-6, 1000
_MOST_RESIDUE = 1e-4  # the error left where float32 numbers of that size should cancel


class Sums(NamedTuple):
    """Each episode's sums of x - origin and of its square, over its observations x.

    The origin is the episode's first observation, so that a large offset costs no precision.
    """

    origin: Tensor
    total: Tensor
    squares: Tensor

    def plus(self, leaf: Tensor, ended: Tensor) -> Sums:
        return Sums(self.origin, *_observed(leaf, *self, ended))


@quicker
def _observed(leaf: Tensor, origin: Tensor, total: Tensor, squares: Tensor, ended: Tensor) -> Any:
    offset = (leaf - origin).masked_fill_(ended.view(-1, *[1] * (leaf.ndim - 1)), 0)
    return total + offset, squares + offset * offset


class Moments(NamedTuple):
    """The running mean and spread of one tensor of the observation, in float64."""

    mask: Tensor  # the elements that are standardised
    mean: Tensor
    squares: Tensor  # the sum of the squared distances from the mean
    # Statistics from before format 3 have no flags, and keep the scaling that they had.
    is_binary: Tensor | None = None  # the elements that have only been 0 or 1
    is_coarse: Tensor | None = None  # those that have only moved in steps of a few bits

    def flags_after(self, sums: Sums, gap: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Returns both flags after more episodes, whose origins are `gap` from one of them."""
        binary, coarse = self.is_binary, self.is_coarse
        if binary is None or coarse is None or (binary.is_cpu and not (binary | coarse).any()):
            return binary, coarse
        origin, total, squares = sums
        # If x is 0 or 1, then (x - origin)**2 is x - origin from 0, and its negative from 1.
        fits = (origin * origin == origin) & (squares == total * (1 - 2 * origin))
        return binary & fits.all(0), coarse & (_has_few_bits(total) & _has_few_bits(gap)).all(0)


def _has_few_bits(x: Tensor) -> Tensor:
    """Returns where float64 values have at most 16 significant bits."""
    return x.view(torch.int64) & ((1 << 37) - 1) == 0


class Normalizer:
    """Keeps the observations' running statistics on their device, without host synchronisation."""

    def __init__(self, observation: Any, masks: list[Tensor], is_on: bool) -> None:
        """Starts empty statistics. `masks` marks the elements to standardise in a tensor's row."""
        leaves, self.structure = pytree.tree_flatten(observation)
        self.shapes = [list(leaf.shape[1:]) for leaf in leaves]
        paths = (pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(observation))
        self.tensors = {
            p: (list(x.shape[1:]), x.is_floating_point()) for p, x in zip(paths, leaves)
        }
        self._dtypes = [x.dtype if x.is_floating_point() else torch.float32 for x in leaves]
        self._is_on, self._least_variance = is_on, 0.0
        self._count = torch.zeros((), dtype=torch.float64, device=leaves[0].device)
        self.steps = self._count.long()
        self._moments: dict[int, Moments] = {}  # by the place among the observation's tensors
        for place, mask in enumerate(masks if is_on else ()):
            if mask.any():
                zeros = self._count.new_zeros(mask.shape)
                mask = mask.to(zeros.device)
                self._moments[place] = Moments(mask, zeros, zeros, mask, mask)

    def scalings(self) -> dict[int, tuple[Tensor, Tensor]]:
        """Returns (shift, scale) for each normalised tensor of the observation, by its position.

        The policy sees (x - shift) * scale. Masks and constants are not shifted, and a constant is
        only scaled if that makes it smaller.
        """
        result = {}
        for place, (mask, mean, squares, is_binary, is_coarse) in self._moments.items():
            variance = (squares / self._count).clamp_min(self._least_variance)
            scale = torch.where(variance > 0, variance.rsqrt(), 0)
            used = mask & (self._count > 0)
            if is_binary is not None and is_coarse is not None:
                # A number varies by rounding in its last bits. A difference that should be 0 has
                # the last bits of larger numbers, unlike a small quantity, which has many bits.
                size = mean.abs()
                rounding = torch.finfo(self._dtypes[place]).eps * size + _MOST_RESIDUE * is_coarse
                rounding += _FLOAT32_ERROR * size.clamp_max(_LARGEST_ROUNDED)
                varies = variance > rounding.square()
                scale = scale.where(varies, 1 / size.clamp_min(1))
                mean, used = mean * varies, used & ~is_binary
            dtype = self._wide_dtype(place)
            result[place] = mean.where(used, 0).to(dtype), scale.where(used, 1).to(dtype)
        return result

    def _wide_dtype(self, place: int) -> torch.dtype:
        return torch.promote_types(self._dtypes[place], torch.float32)

    def empty_sums(self, observation: Any) -> dict[int, Sums]:
        leaves = self.structure.flatten_up_to(observation)
        origins = {i: leaves[i].to(self._wide_dtype(i), copy=True) for i in self._moments}
        return {i: Sums(x, torch.zeros_like(x), torch.zeros_like(x)) for i, x in origins.items()}

    def update(self, sums: dict[int, Sums], lengths: Tensor, taken: Tensor) -> None:
        """Adds the episodes in the mask `taken` to the statistics, and all `lengths` to `steps`."""
        counts = (lengths * taken).double()
        count, moments = self._count + counts.sum(), {}
        for place, before in self._moments.items():
            mean, squares = before.mean, before.squares
            first_taken = taken.byte().argmax(0, keepdim=True)
            column = (-1, *[1] * mean.ndim)
            origin, total, new_squares = (
                x.double().where(taken.view(column), 0) for x in sums[place]
            )
            first = origin.index_select(0, first_taken)[0]
            flags = before.flags_after(
                Sums(origin, total, new_squares), (origin - first) * taken.view(column)
            )
            centre = mean.where(self._count > 0, first)
            gap = origin - centre
            moved = total + counts.view(column) * gap  # the sum of x - centre
            squares = squares + (new_squares + gap * (total + moved)).sum(0)
            change = moved.sum(0) / count.clamp_min(1)
            squares = squares - count * change.square()
            moments[place] = Moments(before.mask, centre + change, squares, *flags)
        self._count, self._moments, self.steps = count, moments, self.steps + lengths.sum()

    def state_dict(self) -> dict[str, Any]:
        moments = {place: _copied(x._asdict(), "cpu") for place, x in self._moments.items()}
        return {
            "format": _FORMAT,
            "normalize": self._is_on,
            "shapes": [list(shape) for shape in self.shapes],
            "steps": int(self.steps),
            "count": int(self._count),
            "least_variance": self._least_variance,
            "moments": moments,
        }

    def load_state_dict(self, saved: Mapping[str, Any], keeps_masks: bool) -> None:
        """Loads saved statistics. With `keeps_masks`, they must standardise the same elements."""
        if set(saved) == {"sums", "normalize"} and isinstance(saved["sums"], Tensor):
            saved = _from_format_1(saved["sums"], bool(saved["normalize"]))
        if saved.get("format") not in (2, _FORMAT) or set(saved) != set(self.state_dict()):
            raise ValueError(
                f"this state dict has the entries {list(saved)}; pass what"
                " Rollouts.state_dict() returned, in this release or an earlier one"
            )
        if saved["shapes"] != self.shapes:
            given, wanted = (" and ".join(map(str, x)) for x in (saved["shapes"], self.shapes))
            raise ValueError(
                f"this state dict is for observations of shape {given}, not {wanted}; it belongs to"
                " another environment"
            )
        masks = {place: moments.mask.tolist() for place, moments in self._moments.items()}
        if keeps_masks and masks != {i: x["mask"].tolist() for i, x in saved["moments"].items()}:
            raise ValueError(
                "this state dict standardises other keys than normalize names, and its policy was"
                " trained with those; pass the same normalize as then, or start a new run"
            )
        self._moments = {
            place: Moments(**_copied(moments, self._count.device))
            for place, moments in saved["moments"].items()
        }
        self._is_on, self._least_variance = saved["normalize"], saved["least_variance"]
        self._count = self._count.new_tensor(saved["count"])
        self.steps = self.steps.new_tensor(saved["steps"])


def _copied(tensors: Mapping[str, Tensor | None], device: Any) -> dict[str, Any]:
    return {name: x.to(device, copy=True) for name, x in tensors.items() if x is not None}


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

"""The base of the evolution strategies, which rank their members and adapt a sigma per element.

A strategy is three static methods on one flat vector: `_flat_init`, `_flat_ask` and `_flat_tell`.
`zogx.Search` calls them directly, and `Strategy` makes an optimizer of them.

One kernel pass gives two sums over the directions. The rest is elementwise, in operations that each
round once, and norms in a fixed order. So the number of threads changes no bit.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from zogx import kernels
from zogx._utils import checks, shards, torch_private
from zogx.directions import METHODS, Bounds, Directions, Group, Options
from zogx.optim import inputs
from zogx.optim.inputs import Settings
from zogx.optim.optimizer import Optimizer, Update
from zogx.population.evaluator import Draw

_REFUSED = {
    "method": "the algorithm fixes its members",
    "shaping": "it always ranks the losses",
    "top": "it has weights of its own for the better members",
    "low_rank": "a sigma for each element needs noise for each element",
    "log": "replay knows only SGD and Adam, so save state dicts",
}
LARGEST_EXPONENT = 40.0  # caps the log of one step's factor for sigma, so that float32 holds it
_SUMMED_AT_ONCE = 4096  # torch sums a row of this length on one thread
_SUMMED_IN_PYTHON = 64  # up to this length, that is faster than torch

FlatState = dict[str, Any]  # flat vectors such as "sigma", the "step" count, and CMA's correlation
Adapted = tuple[
    Tensor, FlatState
]  # the shift of the mean, and the entries of the state that change


class Flat:
    """Maps the trained parameters to one vector, which is the mean of a strategy.

    The vector is on the first parameter's device. It is fp64 if any parameter is, and else fp32.
    """

    def __init__(self, params: list[Tensor], leaves: list[int]) -> None:
        self.params, self.leaves = params, leaves
        self.group = Group(params, leaves, 1.0)
        self.sizes = [param.numel() for param in params]
        self.size = sum(self.sizes)
        self.dtypes = {param.dtype for param in params}
        self.dtype = torch.float64 if torch.float64 in self.dtypes else torch.float32
        self.device = params[0].device
        self.is_mixed = len(self.dtypes) > 1 or any(p.device != self.device for p in params)
        self._is_one_vector = len(params) == 1 and params[0].ndim == 1

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns the vector of a tensor for each parameter. It may be that tensor's memory."""
        if self._is_one_vector:
            return tensors[0].detach().to(self.dtype)
        with torch.no_grad():
            return torch.cat([x.reshape(-1).to(self.device) for x in tensors]).to(self.dtype)

    def split(self, vector: Tensor) -> list[Tensor]:
        """Returns views of a vector in the parameters' shapes."""
        if self._is_one_vector:
            return [vector]
        return [part.view_as(p) for part, p in zip(vector.split(self.sizes), self.params)]

    def rounded(self, vector: Tensor) -> list[Tensor]:
        """Returns a vector as values for the parameters, in their dtypes and on their devices."""
        if self.is_mixed:
            return list(map(Tensor.to, self.split(vector), self.params))
        return self.split(vector.to(self.params[0].dtype))

    def by_leaf(self, vector: Tensor) -> dict[int, Tensor]:
        """Returns a vector's parts as the kernels take them beside each parameter."""
        parts = self.split(vector)
        if self.is_mixed:
            parts = [x.to(p.device, kernels.compute_dtype(p)) for x, p in zip(parts, self.params)]
        return dict(zip(self.leaves, parts))


@dataclasses.dataclass
class Generation(Directions):
    """One step's members, mean + sigma z, and what a strategy computes from their noise z."""

    flat: Flat
    state: FlatState
    members: int
    failed: Sequence[int] = ()  # the directions that are left out of the update, in order

    def __post_init__(self) -> None:
        self.sigmas = self.sigmas or self.flat.by_leaf(self.state["sigma"])

    def stack(self) -> Tensor:
        """Returns all members as rows, where the only parameter is the flat vector itself."""
        rows = self.flat.params[0].new_empty(self.members, self.flat.size)
        self.write_part([rows], self.flat.group, 0, rows=self.members)
        return rows

    def noise(self, start: int, count: int, dtype: torch.dtype) -> Tensor:
        """Returns the z of `count` directions from `start` on, as the rows of a matrix."""
        parts = []
        for leaf, size in zip(self.flat.leaves, self.flat.sizes):
            parts.append(torch.empty(count, size, dtype=dtype, device=self.flat.device))
            self.write_noise(parts[-1], leaf, start)
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def with_failed(self, weights: list[float]) -> list[float]:
        """Takes a weight for each direction that is kept, and inserts a 0 for each other one."""
        weights = weights.copy()
        for direction in self.failed:
            weights.insert(direction, 0.0)
        return weights

    def sums(self, a: list[float], b: list[float]) -> tuple[Tensor, Tensor]:
        """Returns the sums of a[k] z[k] and of b[k] z[k]**2, over the directions that are kept."""
        first, second = kernels.empty_stacks([self.state["sigma"]] * 2, -1)
        out = self.flat.split(first), self.flat.split(second)
        weights = self.with_failed(a) + self.with_failed(b)
        number = kernels.DISTRIBUTIONS[self.distribution]
        kernels.both_sums(*out, kernels.signed(self.seed), weights, number, self.flat.leaves)
        return first, second

    def shifted(self, shift: Tensor) -> Tensor:
        """Returns the mean after a shift, together with what a half type has rounded off so far."""
        if "remainder" in self.state:
            shift = shift + self.state["remainder"]
        return self.flat.join(self.flat.params) + shift

    def blocked(self, shift: Tensor) -> Tensor | None:
        """Returns a mask of the elements whose shift a bound cuts short, or None without bounds."""
        if not self.bounds:
            return None
        values = self.flat.rounded(self.shifted(shift))
        unclipped = self.flat.join(values).clone()
        self.clip(values, self.flat.group)
        return self.flat.join(values) != unclipped


class Strategy(Optimizer):
    """The optimizer around an evolution strategy.

    Each entry of a parameter's state, such as `state[p]["sigma"]`, is a view of one flat vector.
    """

    _method = "naive"  # or "antithetic", if the members come in mirrored pairs
    _optional_state = ("remainder",)  # what the parameters' dtype has rounded off

    def __init__(
        self,
        params: Iterable[Any],
        *,
        sigma: float | Tensor,
        num_samples: int | None = None,
        distribution: str = "normal",
        seed: int | None = None,
        maximize: bool = False,
        nonfinite: str = "raise",
        memory: str = "copy",
        process_group: Any = None,
        parallel: str = "members",
        bounds: tuple[Any, Any] | None = None,
        **refused: None,
    ) -> None:
        defaults = {"sigma": sigma}
        sampling = num_samples, distribution, maximize, nonfinite
        self._set_up(
            params, defaults, sampling, refused, seed, memory, process_group, parallel, bounds
        )

    def _set_up(
        self, params: Any, defaults: Settings, sampling: Any, refused: Settings, *others: Any
    ) -> None:
        """Refuses what no strategy takes, chooses the number of members, and constructs."""
        num_samples, distribution, maximize, nonfinite = sampling
        inputs.refuse_keywords(type(self).__name__, refused, _REFUSED)
        if distribution == "rademacher":
            raise ValueError(
                "distribution is 'rademacher', whose squares are all 1 and cannot adapt sigma;"
                " choose 'normal' or 'uniform'"
            )
        params = inputs.materialised(params)
        tensors = inputs.tensors_of(params)
        shards.refuse(tensors, type(self).__name__, "use SGD, Adam or ZeroOrder")
        size = sum(param.numel() for param in tensors if param.requires_grad)
        sides = METHODS[self._method].sides
        if num_samples is None:
            num_samples = default_members(size) // sides
        checks.integer("num_samples", num_samples, 2 // sides, bits=24)  # a ranking needs two
        options = Options(
            num_samples, self._method, distribution, maximize, nonfinite, None, "rank", None
        )
        super().__init__(params, {**defaults, **self._defaults(size)}, options, *others)

    # The strategy, on one flat vector.

    @staticmethod
    def _defaults(size: int) -> dict[str, Any]:
        """Returns the settings of a group that follow from the number of trained elements."""
        return {}

    @classmethod
    def _flat_init(cls, sigma: Tensor) -> FlatState:
        """Returns the first state, in which all vectors but sigma are zero."""
        names = cls._state_names(cls._defaults(len(sigma)))
        return {name: torch.zeros_like(sigma) for name in names} | {"sigma": sigma, "step": 0}

    @staticmethod
    def _flat_ask(generation: Generation) -> Generation:
        """Returns the generation, or one that writes other members than mean + sigma z."""
        return generation

    @staticmethod
    def _flat_tell(generation: Any, losses: list[float], settings: Settings) -> Adapted:
        """Computes one update from the losses of the members that are kept, and changes nothing.

        A setting is a number, or a vector if the groups differ in it.
        """
        raise NotImplementedError

    # The optimizer around it.

    def _check_group(self, group: Settings) -> None:
        super()._check_group(group)
        sigma = group["sigma"]
        if not isinstance(sigma, Tensor):
            checks.setting("sigma", sigma, or_zero=False)
            return
        if sigma.is_complex() or not ((sigma > 0) & sigma.isfinite()).all():
            raise ValueError(f"sigma is {sigma!r:.60}; each element must be finite and above 0")
        for param in group.get("params", ()):
            if isinstance(param, Tensor) and param.requires_grad:
                checks.broadcasts("sigma", sigma, param)

    def _noise_factor(self, group: Settings) -> float:
        return 1.0  # each element's sigma is in the state

    def _initialize(self) -> None:
        sigmas = [group["sigma"] for group in self.param_groups]
        for now, first in zip(sigmas, self._run.cache.setdefault("first sigmas", sigmas)):
            are_numbers = not (isinstance(now, Tensor) or isinstance(first, Tensor))
            if now is not first and not (are_numbers and now == first):
                raise ValueError(
                    f"{self._name} adapts sigma itself, so a group's 'sigma' is only its first"
                    " value; to change it, write to optimizer.state[p]['sigma']"
                )
        params = inputs.all_of(self.param_groups)
        if leaves := [leaf for leaf, param in enumerate(params) if param.requires_grad]:
            self._link([params[leaf] for leaf in leaves], leaves)

    def _link(self, params: list[Tensor], leaves: list[int]) -> None:
        """Makes these parameters' state views of flat vectors, unless it still is."""
        cache = self._run.cache
        if cache.get("layout") == self._layout(params) and cache["flat"].leaves == leaves:
            return
        flat = Flat(params, leaves)
        names = [*self._state_names(self.param_groups[0])]
        if flat.dtypes != {flat.dtype}:
            names.append("remainder")
        sigmas = {p: group["sigma"] for group in self.param_groups for p in group["params"]}
        vectors = {}
        with torch.inference_mode(False), torch.no_grad():
            for name in names:
                vectors[name] = torch.zeros(flat.size, dtype=flat.dtype, device=flat.device)
                for param, view in zip(params, flat.split(vectors[name])):
                    state = self.state[param]
                    _fill(view, name, state.get(name), sigmas[param] if name == "sigma" else None)
                    state[name] = view.detach()
                    state.setdefault("step", 0)
        cache.update(flat=flat, vectors=vectors, layout=self._layout(params))

    def _layout(self, params: list[Tensor]) -> list[Any]:
        """Describes the parameters and the memory of their state, which a user may replace."""
        layout: list[Any] = [(id(p), p.dtype, p.device, p.shape) for p in params]
        entries = (value for param in params for value in self.state[param].values())
        return layout + [(x.data_ptr(), x.shape) for x in entries if isinstance(x, Tensor)]

    def _flat_state(self, flat: Flat) -> FlatState:
        step = max(self.state[param]["step"] for param in flat.params)
        return {**self._run.cache["vectors"], "step": step}

    def _directions(self, groups: list[Group], seed: int, bounds: dict[int, Bounds]) -> Directions:
        options, flat = self._run.header.options, self._run.cache["flat"]
        state = self._flat_state(flat)
        source = options.estimator, seed, options.distribution
        return self._flat_ask(Generation(*source, flat, state, options.members, bounds=bounds))

    def _compute_update(self, draw: Draw, plan: list[Settings], losses: Tensor) -> Update:
        options, generation = self._run.header.options, draw.directions
        assert isinstance(generation, Generation)
        weighed = inputs.unshaped(losses, options.nonfinite)
        values = (-losses.double() if options.maximize else losses).tolist()
        values, generation.failed = usable(values, options.nonfinite, options.estimator.sides)
        if len(values) < 2 or not weighed.kept:  # a ranking needs two members
            weighed.summary[0] = 0
            return weighed, lambda: None

        flat = generation.flat
        self._link(flat.params, flat.leaves)  # the user may have replaced a sigma since ask()
        generation.state = self._flat_state(flat)
        shift, new = self._flat_tell(generation, values, _per_element(plan, draw.groups, flat))
        limit_sigma(new["sigma"], flat)
        exact = generation.shifted(shift.to(flat.dtype))
        moved = flat.rounded(exact)
        if "remainder" in generation.state:
            new["remainder"] = (exact - flat.join(moved)).nan_to_num(0, 0, 0)
        generation.clip(moved, flat.group)
        if torch.float16 in flat.dtypes and (flat.join(moved).isinf() & exact.isfinite()).any():
            raise ValueError(
                "this step would take a float16 parameter past 65,504. Nothing has changed. Use"
                " float32 or bfloat16, or give bounds."
            )
        if (kept := options.num_samples - len(generation.failed)) != weighed.kept:
            weighed.summary[0] = kept
        return weighed, lambda: self._write_update(flat, moved, new)

    def _write_update(self, flat: Flat, moved: list[Tensor], new: FlatState) -> None:
        vectors = self._run.cache["vectors"]
        with torch.inference_mode():  # this mode may write to any tensor
            torch_private.copy_all(
                [*flat.params, *vectors.values()], [*moved, *(new[name] for name in vectors)]
            )
        kernels.mark_written(flat.params)
        for param in flat.params:
            self.state[param]["step"] += 1
        torch.clear_autocast_cache()

    def _torch_state(self, header: dict[str, Any]) -> dict[str, Any]:
        return _without_views(super()._torch_state(header))

    def __getstate__(self) -> dict[str, Any]:
        return _without_views(super().__getstate__())


def _fill(view: Tensor, name: str, value: Any, default: Any) -> None:
    """Copies an entry of a parameter's state into its part of a vector, which begins as zeros."""
    if isinstance(value, Tensor) and value.shape != view.shape:
        raise ValueError(
            f"{name} has shape {list(value.shape)}, and its parameter {list(view.shape)}; give it"
            " that shape, or make a new optimizer"
        )
    value = default if value is None else value
    if isinstance(value, Tensor):
        view.copy_(value)
    elif value is not None:
        view.fill_(checks.setting(name, value, or_zero=name != "sigma"))


def _without_views(saved: dict[str, Any]) -> dict[str, Any]:
    """Copies a saved state's tensors, since pickle would store a whole vector for each view."""
    state = saved["state"].copy()
    for key, entries in state.items():
        state[key] = {k: v.clone() if isinstance(v, Tensor) else v for k, v in entries.items()}
    return {**saved, "state": state}


def _per_element(settings: list[Settings], groups: list[Group], flat: Flat) -> dict[str, Any]:
    """Merges the groups' settings. One in which they differ becomes a flat vector."""
    merged = dict(settings[0])
    for name, first in settings[0].items():
        if any(numbers[name] != first for numbers in settings):
            sizes = [sum(map(Tensor.numel, group.params)) for group in groups]
            merged[name] = torch.empty(flat.size, dtype=flat.dtype, device=flat.device)
            for part, numbers in zip(merged[name].split(sizes), settings):
                part.fill_(numbers[name])
    return merged


def usable(losses: list[float], nonfinite: str, sides: int) -> tuple[list[float], list[int]]:
    """Returns the losses to rank, and the directions that are left out since one is not finite."""
    finite = list(filter(math.isfinite, losses))
    if len(finite) in (0, len(losses)):
        return finite, []
    if nonfinite == "worst":
        worst = max(finite)
        return [loss if math.isfinite(loss) else worst for loss in losses], []
    failed = {i // sides for i, loss in enumerate(losses) if not math.isfinite(loss)}
    return [loss for i, loss in enumerate(losses) if i // sides not in failed], sorted(failed)


def limit_sigma(sigma: Tensor, flat: Flat) -> None:
    """Clamps sigma in place, so that its square stays in the range of each parameter's dtype."""
    for part, param in zip(flat.split(sigma) if flat.is_mixed else [sigma], flat.params):
        least = torch.finfo(kernels.compute_dtype(param)).tiny
        part.clamp_(math.sqrt(least), math.sqrt(torch.finfo(param.dtype).max))


def default_members(size: int) -> int:
    """Returns CMA-ES's default population size for this many elements."""
    return 4 + int(3 * math.log(max(size, 1)))


@functools.lru_cache(16)
def log_weights(count: int, middle: float) -> list[float]:
    """Returns weights for the ranks i that fall as ln(middle) - ln(i) to zero, and add up to 1."""
    weights = [max(math.log(middle) - math.log(i), 0.0) for i in range(1, count + 1)]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def squared_norm(vector: Tensor) -> float:
    """Returns the squared length in float64, summed in an order that no thread count changes."""
    if len(vector) <= _SUMMED_IN_PYTHON:
        return math.fsum([x * x for x in vector.tolist()])
    return dot(vector, vector).item()


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Returns a dot product in such an order. It is a tensor, so that nothing waits for a GPU."""
    terms = a.double() * b
    while len(terms) > _SUMMED_AT_ONCE:
        terms = torch.nn.functional.pad(terms, (0, -len(terms) % _SUMMED_AT_ONCE))
        terms = terms.view(-1, _SUMMED_AT_ONCE).sum(1)
    return terms.sum()


def by_ranking(losses: list[float], values: Sequence[float]) -> list[float]:
    """Gives the best member the first value, and so on. Members that tie share theirs equally."""
    order = sorted(range(len(losses)), key=losses.__getitem__)
    assigned = list(values)
    if len(set(losses)) == len(losses):
        for member, value in zip(order, values):
            assigned[member] = value
        return assigned
    done = 0
    for _, run in itertools.groupby(order, losses.__getitem__):
        tied = list(run)
        share = math.fsum(values[done : done + len(tied)]) / len(tied)
        for member in tied:
            assigned[member] = share
        done += len(tied)
    return assigned

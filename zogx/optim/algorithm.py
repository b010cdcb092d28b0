"""The interface between an optimizer and its algorithm."""

from __future__ import annotations

from collections.abc import Collection, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from zogx._utils import checks
from zogx.directions import Bounds, Directions, Group, Options, directions_for
from zogx.optim.shaping import Weighed

State = MutableMapping[Tensor, dict[str, Any]]
Settings = Mapping[str, Any]  # a parameter group, or its checked numbers


class Step(NamedTuple):
    """The inputs of one update: the directions, the parameters, their settings and their state."""

    directions: Directions
    groups: Sequence[Group]
    settings: Sequence[Settings]  # for each group, from `Algorithm.settings`
    state: State
    originals: Mapping[int, Tensor]  # the parameters' values by leaf, if they still hold a member


class Update:
    """One step's change to the parameters. Only `apply` writes, and it does not fail."""

    def compute(self, losses: Tensor, options: Options) -> Weighed:
        """Weighs all members' losses, and allocates and computes all that `apply` needs."""
        raise NotImplementedError

    def apply(self) -> None:
        raise NotImplementedError


class Algorithm:
    """What is particular to one optimizer: its settings, state, distribution and update.

    All that has to be saved is in the optimizer's `state` and `param_groups`.
    """

    name: str  # as state dicts and logs store it
    group_keywords: Collection[str] = ()  # in a group, these are not the optimizer's keywords
    optional_state: Collection[str] = ()  # what a state may hold beside its `state_names`
    is_fused = False  # its update reads `Step.originals`, and takes losses that are on a GPU

    def settings(self, group: Settings) -> dict[str, Any]:
        """Checks a parameter group, and returns the numbers that the update reads."""
        return {"sigma": self.sigma(group)}

    def check(self, group: Settings) -> None:
        """Checks a group that is added or loaded."""
        self.settings(group)

    def sigma(self, group: Settings) -> float:
        """Returns the factor by which the group's noise is multiplied."""
        return checks.setting("sigma", group["sigma"], or_zero=False)

    def state_names(self, group: Settings) -> Sequence[str]:
        """Names the tensors in a parameter's state after a step. Each has the parameter's shape."""
        return ()

    def reset(self) -> None:
        """Drops anything cached, since the groups are new or have been loaded."""

    def initialize(self, param_groups: Sequence[Settings], state: State) -> None:
        """Creates the state that has to exist before a step."""

    def distribution(
        self,
        param_groups: Sequence[Settings],
        groups: Sequence[Group],
        state: State,
        options: Options,
        seed: int,
        bounds: Mapping[int, Bounds],
    ) -> Directions:
        """Returns this step's directions. `groups` has each group's trained parameters."""
        source = options.estimator, seed, options.distribution, options.low_rank
        return directions_for(*source, bounds)

    def update(self, step: Step) -> Update:
        """Checks the parameters and their state, and returns an update that awaits the losses."""
        raise NotImplementedError

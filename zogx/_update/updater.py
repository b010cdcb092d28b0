"""What an optimizer needs to turn a step's losses into new parameters, whatever its algorithm."""

from __future__ import annotations

from collections.abc import Collection, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from zogx._base import checks
from zogx._search.directions import Directions, Group
from zogx._search.options import Options
from zogx._search.shaping import Weighed

State = MutableMapping[Tensor, dict[str, Any]]
Settings = Mapping[str, Any]  # a parameter group


class Step(NamedTuple):
    directions: Directions
    groups: Sequence[Group]
    settings: Sequence[Settings]  # for each of those
    state: State
    originals: Mapping[int, Tensor]  # the parameters' values by leaf, if they still hold a member


class Update:
    """One step's. All that can fail comes before `apply`, and changes nothing."""

    def settings(self) -> list[dict[str, Any]]:
        """The groups' numbers, for a log, and for processes to compare."""
        raise NotImplementedError

    def weigh(self, losses: Tensor, options: Options) -> Weighed:
        raise NotImplementedError

    def take(self, weighed: Weighed) -> None:
        """Allocates and computes all that `apply` needs."""

    def apply(self) -> None:
        raise NotImplementedError


class Updater:
    name: str  # as it is stored
    group_keywords: Collection[str] = ()  # in a group, these are not the optimizer's keywords
    is_fused = False  # it reads a step's `originals`, and its losses may stay on a GPU

    def check(self, group: Settings) -> None:
        self.sigma(group)

    def sigma(self, group: Settings) -> float:
        """What the group's noise is multiplied by."""
        return checks.setting("sigma", group["sigma"], or_zero=False)

    def sigmas(self, param_groups: Sequence[Settings], state: State) -> dict[int, Tensor]:
        """By leaf, if each element has a sigma of its own."""
        return {}

    def start_over(self) -> None:
        """The groups are new, or have been loaded."""

    def moments(self, group: Settings) -> Sequence[str]:
        """The state that starts at zero with a parameter's first step."""
        return ()

    def prepare(self, step: Step) -> Update:
        raise NotImplementedError

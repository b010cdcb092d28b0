"""The finite-difference methods: which points to evaluate, and how losses become slopes."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from zogx._base import checks


@dataclass(frozen=True)
class Method:
    """The layout of a population: the baseline, if any, and then each direction's points."""

    baseline: int  # 1 if member 0 is the unperturbed point
    sides: int  # points for each direction: +z, and then perhaps -z

    def members(self, directions: int) -> int:
        return self.baseline + self.sides * directions

    def directions(self, members: int) -> int:
        """Returns how many directions have all their points among the first `members` members."""
        return max(members - self.baseline, 0) // self.sides

    def locate(self, member: int) -> tuple[int, int]:
        """Returns the direction and the sign of a member other than the baseline."""
        direction, side = divmod(member - self.baseline, self.sides)
        return direction, -1 if side else 1

    def by_direction(self, values: Tensor) -> Tensor:
        """Views the members' values as [direction, side], without the baseline's."""
        return values[self.baseline :].unflatten(0, (-1, self.sides))

    def slopes(self, losses: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        """Returns the finite difference of each direction in [start, stop), undivided by sigma."""
        points = self.by_direction(losses)[start:stop]
        if self.sides == 2:
            return (points[:, 0] - points[:, 1]) * 0.5
        return points[:, 0] - losses[0] if self.baseline else points[:, 0]


METHODS = {"naive": Method(0, 1), "forward": Method(1, 1), "antithetic": Method(0, 2)}


def method_named(name: str) -> Method:
    return METHODS[checks.choice("method", name, METHODS)]

"""Measures the loss's slope and curvature along a direction, by antithetic differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

# Distances are shares of the size of a layer's output.
UNMEASURED = {"slope": None, "curvature": None, "probe": 0.05}
_LONGEST_NEWTON_STEP = 4.0
_USUAL_RATE = 0.02
_PROBE = 0.25  # of the Newton step: far above the rounding of bf16, and still nearly quadratic
_ATTEMPTS = 3
_SHARE, _LARGEST_SHARE = 0.6, 0.25  # of the Newton step; the first is for a single position


def _newton_step(slope: float, curvature: float) -> float:
    """Returns the distance to the least loss on the parabola, or 0 if the direction is uphill."""
    return slope / max(curvature, slope / _LONGEST_NEWTON_STEP) if slope > 0 else 0.0


def measured(
    group: Mapping[str, Any], loss: float, both_sides: Callable[[float], list[float]]
) -> dict[str, float]:
    """Returns a group's new slope, curvature and probe. Half of the old ones is carried over.

    `both_sides(probe)` gives the losses so far along the direction, and against it. If the probe
    turns out far too long or too short, it tries another.
    """
    probe, slope, curvature = group["probe"], 0.0, 0.0
    for _ in range(_ATTEMPTS):
        along, against = both_sides(probe)
        if math.isfinite(along + against):
            slope = (against - along) / (2 * probe)
            curvature = (along + against - 2 * loss) / probe**2
        wanted = _PROBE * _newton_step(slope, curvature) * math.isfinite(along + against)
        if along == against == loss:  # rounding hides so short a move
            wanted = 4 * probe
        is_near = probe / 4 < wanted < 4 * probe
        probe = min(max(wanted, probe / 4), 4 * probe)
        if is_near:
            break
    return {
        "slope": slope + (group["slope"] or 0) / 2,
        "curvature": curvature + (group["curvature"] or 0) / 2,
        "probe": probe if slope > 0 else group["probe"],
    }


def rate(group: Mapping[str, Any], positions: int) -> float:
    """Returns how far a group moves in a step whose direction comes from so many positions.

    The Newton step fits those very positions. The more there are, the less of that fit holds for
    others, so its share falls with their square root. One batch is a rough guide, so the rate is
    the geometric mean of that and the usual one. The rule is empirical. It was chosen on held-out
    training rows of TREC, SST-2 and Alpaca, with distilgpt2 and SmolLM2-135M.
    """
    newton = _newton_step(group["slope"], group["curvature"])
    if not group["chooses_rate"]:
        return group["lr"] if newton else 0.0
    measured = _SHARE * newton / math.sqrt(max(positions, 16))
    return group["lr"] * min(math.sqrt(measured * _USUAL_RATE), _LARGEST_SHARE * newton)

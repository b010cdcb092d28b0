"""Simulators written once for torch and for `jax.numpy`, so that both sides do the same arithmetic.

Each returns (start, step). `start` turns normal draws of [number, row] into a state. By default no
episode ends early, since zogx would then stop where a `lax.scan` goes on.
"""

from __future__ import annotations

import math
from typing import Any


def swingup(xp: Any, end: float = math.inf) -> tuple[Any, Any]:
    """As zogx.control.swingup, whose track has its `end` at 2.4."""
    cart, pole, half_length, gravity, force, track, dt = 1.0, 0.1, 0.5, 9.81, 15.0, 2.4, 0.025

    def observed(x: Any, speed: Any, angle: Any, spin: Any) -> Any:
        sin, cos = xp.sin(angle), xp.cos(angle)
        return (x, speed, angle, spin, sin, cos), xp.stack([x, speed, sin, cos, spin], 1)

    def start(draws: Any) -> Any:
        x, speed, angle, spin = 0.1 * draws
        return observed(x, speed, angle + math.pi, spin)

    def step(state: Any, action: Any) -> Any:
        x, speed, angle, spin, sin, cos = state
        push = force * xp.clip(action[:, 0], -1, 1) + pole * half_length * spin**2 * sin
        push = push / (cart + pole)
        inertia = half_length * (4 / 3 - pole * cos**2 / (cart + pole))
        turn = (gravity * sin - cos * push) / inertia
        speed = speed + dt * (push - pole * half_length * turn * cos / (cart + pole))
        spin = spin + dt * turn
        x, angle = x + dt * speed, angle + dt * spin
        state, observation = observed(x, speed, angle, spin)
        centred, calm = 1 - 0.5 * (x / track) ** 2, 0.5 + 0.5 / (1 + spin**2 / 8)
        return state, observation, (1 + state[5]) / 2 * centred * calm, xp.abs(x) >= end

    return start, step


def drone(xp: Any) -> tuple[Any, Any]:
    """A drone in a vertical plane, with two rotors, that has to hover at the origin.

    Its state is one matrix of six columns.
    """
    dt, gravity, torque, drag = 0.02, 9.81, 20.0, 0.1

    def start(draws: Any) -> Any:
        state = 0.5 * xp.stack(list(draws), 1)
        return state, state

    def step(state: Any, action: Any) -> Any:
        x, y, angle, dx, dy, spin = (state[:, i] for i in range(6))
        left, right = (1 + xp.clip(action[:, i], -1, 1) for i in range(2))
        thrust = gravity * (left + right) / 2
        dx = dx + dt * (-thrust * xp.sin(angle) - drag * dx)
        dy = dy + dt * (thrust * xp.cos(angle) - gravity - drag * dy)
        spin = spin + dt * (torque * (right - left) - drag * spin)
        x, y, angle = x + dt * dx, y + dt * dy, angle + dt * spin
        state = xp.stack([x, y, angle, dx, dy, spin], 1)
        distance = x**2 + y**2
        return state, state, 1 / (1 + distance + 0.1 * spin**2), distance < 0

    return start, step


def spotlight() -> tuple[Any, Any]:
    """A point that has to reach the middle, and is seen in a picture of 12 by 12. It is torch's."""
    import torch

    grid = torch.linspace(-2, 2, 12)

    def observed(place: Any) -> Any:
        across, down = ((grid - place[:, i, None]).square() for i in range(2))
        return place, (-across[:, None, None, :] - down[:, None, :, None]).exp()

    def step(place: Any, action: Any) -> Any:
        place = place + 0.1 * action.clamp(-1, 1)
        distance = place.square().sum(1)
        return *observed(place), -distance, distance < 0

    return lambda count: observed(torch.randn(count, 2)), step

"""The built-in simulator: a pole hangs from a cart, and has to be swung up and balanced."""

from __future__ import annotations

import torch
from torch import Tensor

from zogx.control.simulator import Simulator

CART, POLE, HALF_LENGTH, GRAVITY, FORCE = 1.0, 0.1, 0.5, 9.81, 15.0  # in SI units
TRACK, TICK, TICKS = 2.4, 0.025, 240
State = tuple[Tensor, ...]  # position, speed, angle from upright, spin, and the angle's sin and cos


def _observed(x: Tensor, speed: Tensor, angle: Tensor, spin: Tensor) -> tuple[State, Tensor]:
    sin, cos = angle.sin(), angle.cos()
    return (x, speed, angle, spin, sin, cos), torch.stack([x, speed, sin, cos, spin], 1)


def _reset(count: int) -> tuple[State, Tensor]:
    x, speed, angle, spin = 0.1 * torch.randn(4, count)
    return _observed(x, speed, angle + torch.pi, spin)


def _step(state: State, action: Tensor) -> tuple[State, Tensor, Tensor, Tensor]:
    x, speed, angle, spin, sin, cos = state
    push = (FORCE * action[:, 0].clamp(-1, 1) + POLE * HALF_LENGTH * spin**2 * sin) / (CART + POLE)
    inertia = HALF_LENGTH * (4 / 3 - POLE * cos**2 / (CART + POLE))
    turn = (GRAVITY * sin - cos * push) / inertia
    speed = speed + TICK * (push - POLE * HALF_LENGTH * turn * cos / (CART + POLE))
    spin = spin + TICK * turn
    x, angle = x + TICK * speed, angle + TICK * spin
    state, observation = _observed(x, speed, angle, spin)
    centred, calm = 1 - 0.5 * (x / TRACK) ** 2, 0.5 + 0.5 / (1 + spin**2 / 8)
    return state, observation, (1 + state[5]) / 2 * centred * calm, x.abs() >= TRACK


def swingup() -> Simulator:
    """Returns a simulator of a pole that hangs from a cart, to be swung up and balanced.

    An observation is the cart's position and speed, the sine and cosine of the pole's angle from
    upright, and its spin. An action is one force, clipped to [-1, 1]. A reward is at most 1, for a
    pole at rest upright over the middle. An episode ends off the track, or after 240 steps.

    Example:
        >>> simulator = zogx.control.swingup()
        >>> state, observation = simulator.reset(3)
        >>> observation.shape, simulator.max_steps
        (torch.Size([3, 5]), 240)
    """
    return Simulator(_reset, _step, actions=1, max_steps=TICKS)

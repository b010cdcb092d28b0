"""Simulators and policies as users write them, with no thought of what a kernel takes."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal

from zogx.control import Simulator


class Arm:
    """A planar arm of three links reaches for a ball, above a floor with friction."""

    def __init__(self, device="cpu"):
        self.lengths = torch.tensor([0.5, 0.4, 0.3], device=device)
        self.masses = torch.tensor([1.0, 0.8, 0.5], device=device)
        self.gravity = torch.tensor([0.0, -9.81], device=device)
        self.floor, self.dt, self.substeps, self.torque = -0.6, 0.01, 2, 8.0

    def joints(self, q):
        angles = q.cumsum(-1)
        links = self.lengths[:, None] * torch.stack([angles.cos(), angles.sin()], -1)
        return links, links.cumsum(1)

    def jacobians(self, links, points):
        arms = points[:, :, None] - (points - links)[:, None]  # of each mass, from each joint
        turned = torch.stack([-arms[..., 1], arms[..., 0]], 2)
        return turned * torch.ones(3, 3, device=links.device).tril()[:, None]

    def observe(self, q, speed, ball):
        tip = self.joints(q)[1][:, -1]
        return torch.hstack([q.sin(), q.cos(), speed / 10, ball - tip])

    def reset(self, count):
        device = self.lengths.device
        q = torch.empty(count, 3, device=device).uniform_(-1, 0.5)
        state = q, torch.zeros_like(q), torch.rand(count, 2, device=device) - 0.5
        return state, self.observe(*state)

    def step(self, state, action):
        q, speed, ball = state
        torque = torch.clip(self.torque * action, -self.torque, self.torque)
        for _ in range(self.substeps):
            links, points = self.joints(q)
            J = self.jacobians(links, points)
            inertia = torch.einsum("m,bmxi,bmxj->bij", self.masses, J, J)
            inertia += 0.05 * torch.eye(3, device=q.device)
            velocity = (J @ speed[:, None, :, None]).squeeze(-1)
            depth = F.relu(self.floor - points[..., 1])
            push = (400 * depth - 5 * velocity[..., 1]).clamp(min=0)
            push[depth == 0] = 0
            force = torch.zeros_like(points)
            force[..., 0] = -0.5 * push * torch.tanh(5 * velocity[..., 0])
            force[..., 1] = push
            force -= (speed.cumsum(1)[..., None] ** 2 * -links).cumsum(1) * self.masses[:, None]
            force += self.masses[:, None] * self.gravity
            total = torque - 0.3 * speed + torch.einsum("bmxi,bmx->bi", J, force)
            speed = speed + self.dt * torch.linalg.solve(inertia, total)
            q = (q + self.dt * speed + math.pi) % (2 * math.pi) - math.pi
        distances = torch.cdist(self.joints(q)[1], ball[:, None]).squeeze(-1)
        reward = -distances[:, -1] - 1e-3 * torque.pow(2).mean(dim=1)
        reward[distances[:, -1] < 0.3] += 1
        done = (speed.abs() > 25).any(dim=1)
        return (q, speed, ball), self.observe(q, speed, ball), reward, done


def arm(device="cpu"):
    physics = Arm(device)
    policy = nn.Sequential(nn.Linear(11, 24), nn.ELU(), nn.Linear(24, 3))
    return Simulator(physics.reset, physics.step, max_steps=12), policy.to(device)


class Maze:
    """An agent sees the 3 by 3 cells around it, eats pellets, and is chased by a ghost."""

    PLAN = ["#########", "#...#...#", "#.#...#.#", "#.#.#...#", "#...#.#.#", "#########"]  # noqa: RUF012
    WALL, PELLET, GHOST = 1, 2, 3

    def __init__(self, device="cpu"):
        self.walls = torch.tensor([[c == "#" for c in line] for line in self.PLAN], device=device)
        self.moves = torch.tensor([[0, 1], [1, 0], [0, -1], [-1, 0]], device=device)
        self.free = (~self.walls).nonzero()

    def observe(self, state):
        count, device = len(state["agent"]), self.walls.device
        rows, near = torch.arange(count, device=device), torch.arange(-1, 2, device=device)
        cells = self.walls.long() * self.WALL + state["pellets"] * self.PELLET
        cells[rows, state["ghost"][:, 0], state["ghost"][:, 1]] = self.GHOST
        y, x = state["agent"].unbind(1)
        view = cells[rows[:, None, None], y[:, None, None] + near[:, None], x[:, None, None] + near]
        distance = (state["agent"] - state["ghost"]).abs().sum(1, keepdim=True).float()
        return {"view": view.flatten(1), "smell": Normal(distance, 0.5).sample()}

    def reset(self, count):
        device = self.walls.device
        agent, ghost = (self.free[torch.randint(len(self.free), (count,))] for _ in range(2))
        pellets = (torch.rand(count, *self.walls.shape, device=device) < 0.5) & ~self.walls
        lives = torch.full((count,), 2, dtype=torch.uint8, device=device)
        state = {"agent": agent, "ghost": ghost, "pellets": pellets, "lives": lives}
        return state, self.observe(state)

    def moved(self, place, direction):
        target = place + self.moves[direction]
        return torch.where(self.walls[tuple(target.T)].unsqueeze(1), place, target)

    def step(self, state, action):
        rows = torch.arange(len(action), device=action.device)
        slips = Bernoulli(probs=torch.full_like(action, 0.1, dtype=torch.float)).sample().bool()
        agent = self.moved(
            state["agent"], torch.where(slips, torch.randint_like(action, 4), action)
        )
        gaps = (state["ghost"][:, None] + self.moves - agent[:, None]).abs().sum(-1)
        ghost = self.moved(state["ghost"], Categorical(logits=-gaps.float()).sample())
        pellets = state["pellets"].clone()
        reward = pellets[rows, agent[:, 0], agent[:, 1]].float()
        pellets[rows, agent[:, 0], agent[:, 1]] = False
        caught = (agent == ghost).all(dim=1)
        reward[caught] -= 5
        lives = state["lives"] - caught.to(torch.uint8)
        state = {"agent": agent, "ghost": ghost, "pellets": pellets, "lives": lives}
        return state, self.observe(state), reward, (lives == 0) | ~pellets.flatten(1).any(1)


class Explorer(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cells = nn.Embedding(4, 2)
        self.cell, self.head = cell(9 * 2 + 1, 16), nn.Linear(16, 4)

    def forward(self, observation, state=None):
        x = torch.cat([self.cells(observation["view"]).flatten(1), observation["smell"]], dim=-1)
        state = self.cell(x, state)
        logits = self.head(state[0] if isinstance(state, tuple) else state)
        return Categorical(logits=5 * logits).sample(), state


def maze(device="cpu", cell=nn.GRUCell):
    world = Maze(device)
    return Simulator(world.reset, world.step, max_steps=12), Explorer(cell).to(device)

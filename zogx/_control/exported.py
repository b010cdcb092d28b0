"""A trained policy with its normaliser. A pickle of it holds this file, and so needs no zogx."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

SOURCE: str = globals().get("SOURCE") or Path(__file__).read_text("utf-8")


class Policy(nn.Module):
    """Calling it gives the policy's outputs for a batch. `act` gives the environment's action."""

    def __init__(
        self,
        policy: nn.Module,
        places: Any,
        shapes: list[list[int]],
        scalings: dict[int, tuple[Tensor, Tensor]],
        needs_state: bool,
        codec: Any,
    ) -> None:
        """`places` is an observation with each tensor replaced by its place in `shapes`."""
        super().__init__()
        self.policy, self.places, self.shapes = policy, places, shapes
        for place, (shift, scale) in scalings.items():
            self.register_buffer(f"shift_{place}", shift)
            self.register_buffer(f"scale_{place}", scale)
        self.needs_state, self.state = needs_state, None
        self.pickled_codec = pickle.dumps(codec)  # so that only `act` needs its library
        self.codec: Any = None

    def forward(self, x: Any, state: Any = None) -> Any:
        inputs = pytree.tree_map(self._normalized, self.places, x)
        if state is None and not self.needs_state:
            return self.policy(inputs)
        return self.policy(inputs, state)

    def _normalized(self, place: int, x: Tensor) -> Tensor:
        shape = self.shapes[place]
        if list(x.shape[x.ndim - len(shape) :]) != shape:
            raise ValueError(
                f"the policy was trained on rows of shape {shape}, and got a tensor of shape"
                f" {list(x.shape)}; for an environment's own observation, call act(observation)"
            )
        like = next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))
        x = x.to(like.device)
        if hasattr(self, f"shift_{place}"):
            x = (x - self.get_buffer(f"shift_{place}")) * self.get_buffer(f"scale_{place}")
        return x.to(like.dtype) if x.is_floating_point() else x

    @torch.no_grad()
    def act(self, observation: Any) -> Any:
        """Takes what the environment gives, and returns what it takes.

        It remembers a recurrent policy's state, so call `reset` before each episode.
        """
        codec = self.codec = self.codec or pickle.loads(self.pickled_codec)
        outputs = self(codec.encode(observation) if codec else observation, self.state)
        if type(outputs) is tuple and len(outputs) == 2:
            outputs, self.state = outputs
        return codec.decode(outputs, observation) if codec else outputs

    def reset(self) -> None:
        """Forgets the episode so far."""
        self.state = None
        if callable(reset := getattr(self.policy, "reset", None)):
            reset()

    def __reduce__(self) -> tuple[Any, ...]:
        blank = "exec(SOURCE, globals()) or Policy.__new__(Policy)"
        names = {"SOURCE": SOURCE, "__name__": "exported"}
        return eval, (blank, names), {**vars(self), "codec": None}

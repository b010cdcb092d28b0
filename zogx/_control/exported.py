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
        tensors: dict[str, tuple[list[int], bool]],
        scalings: dict[int, tuple[Tensor, Tensor]],
        needs_state: bool,
        codec: Any,
    ) -> None:
        """Takes the policy, and what is needed to normalise its observations.

        `tensors` maps the pytree path of each tensor in an observation to the shape of one row, and
        whether it is floating point. `scalings` maps positions in `tensors` to (shift, scale).
        """
        super().__init__()
        self.policy, self.tensors = policy, tensors
        for place, (shift, scale) in scalings.items():
            self.register_buffer(f"shift{place or ''}", shift)
            self.register_buffer(f"scale{place or ''}", scale)
        self.needs_state, self.state = needs_state, None
        self.pickled_codec = pickle.dumps(codec)  # so that only `act` needs its library
        self.codec: Any = None

    def forward(self, x: Any, state: Any = None) -> Any:
        inputs = pytree.tree_map_with_path(self._normalized, x)
        if state is None and not self.needs_state:
            return self.policy(inputs)
        return self.policy(inputs, state)

    def _normalized(self, path: Any, x: Tensor) -> Tensor:
        name = pytree.keystr(path)
        shape, is_floating = self.tensors.get(name, (None, False))
        if shape is None or list(x.shape[x.ndim - len(shape) :]) != shape:
            rows = " and ".join(
                f"{own}{key and ' at '}{key}" for key, (own, _) in self.tensors.items()
            )
            raise ValueError(
                f"the policy was trained on rows of shape {rows}, and got x{name} of shape"
                f" {list(x.shape)}; for an environment's own observation, call act(observation)"
            )
        like = next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))
        x = x.to(like.device)
        if hasattr(self, f"shift{(place := list(self.tensors).index(name) or '')}"):
            x = (x - self.get_buffer(f"shift{place}")) * self.get_buffer(f"scale{place}")
        return x.to(like.dtype) if is_floating or x.is_floating_point() else x

    @torch.no_grad()
    def act(self, observation: Any) -> Any:
        """Returns the environment's action for one of its observations.

        It remembers a recurrent policy's state, so call `reset` before each episode.
        """
        codec = self.codec = self.codec or pickle.loads(self.pickled_codec)
        outputs = self(codec.encode(observation) if codec else observation, self.state)
        if isinstance(outputs, tuple) and len(outputs) == 2:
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

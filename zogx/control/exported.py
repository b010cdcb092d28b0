"""A trained policy with its normaliser. A pickle of it holds this file, and so needs no zogx."""

from __future__ import annotations

import copy
import os
import pickle
import re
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
                f"{size}{key and ' at '}{key}" for key, (size, _) in self.tensors.items()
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
        """Returns the environment's action for one of its observations, in NumPy for NumPy.

        It remembers a recurrent policy's state, so call `reset` before each episode. A
        reading that is not finite is an error, which leaves that state as it was.
        """
        codec = self._codec()
        inputs = codec.encode(observation) if codec else pytree.tree_map(_tensor, observation)
        for path, x in pytree.tree_leaves_with_path(inputs):
            if isinstance(x, Tensor) and not x.isfinite().all():
                place = (~x.isfinite()).nonzero()[0].tolist()
                raise ValueError(
                    f"the policy's input{pytree.keystr(path)}{place} is {x[tuple(place)]}; give"
                    " finite readings, as in training"
                )
        outputs, state = self._outputs_and_state(inputs, self.state)
        if any(x.isnan().any() for x in pytree.tree_leaves(outputs) if isinstance(x, Tensor)):
            raise ValueError(
                "the policy's output is NaN; check its weights and the readings' units"
            )
        self.state = state
        if codec:
            return codec.decode(outputs, observation)
        if any(isinstance(x, Tensor) for x in pytree.tree_leaves(observation)):
            return outputs
        return pytree.tree_map_only(Tensor, lambda x: x.numpy(force=True), outputs)

    def _codec(self) -> Any:
        self.codec = self.codec or pickle.loads(self.pickled_codec)
        return self.codec

    def _outputs_and_state(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        outputs = self(inputs, state)
        return outputs if isinstance(outputs, tuple) and len(outputs) == 2 else (outputs, None)

    @torch.no_grad()
    def to_onnx(self, path: str | os.PathLike[str], observation: Any) -> None:
        """Writes `act` for a batch of any size as an ONNX file. It needs the `onnx` extra.

        `observation` is an example, as `act` takes it. The file's inputs are "observation" and a
        recurrent policy's "state", which starts at zero. Its outputs are "action" and
        "next_state". The parts of a dict or a tuple have names such as "observation.position".
        """
        if callable(getattr(self.policy, "reset", None)):
            raise ValueError("the policy keeps its state to itself; let it return (outputs, state)")
        step = _Step(copy.deepcopy(self).cpu()).eval()
        batch = step.codec.batch(observation) if step.codec else self._as_batch(observation)
        few, more = (_varied_rows(batch, count) for count in (3, 5))
        first, larger = step(few), step(more)
        inputs, rows = {"observation": few}, torch.export.Dim.DYNAMIC
        axes = {"observation": pytree.tree_map(lambda _: {0: rows}, few)}
        if "next_state" in first:
            inputs["state"] = pytree.tree_map(torch.zeros_like, first["next_state"])
            axes["state"] = pytree.tree_map(
                lambda a, b: {i: rows for i in range(a.ndim) if a.shape[i] != b.shape[i]},
                first["next_state"],
                larger["next_state"],
            )
        if not all(map(Tensor.equal, *map(pytree.tree_leaves, (first, step(**inputs))))):
            raise ValueError(
                "the policy samples its actions, or its first state is not zero; for ONNX, let it"
                " act without sampling in eval() mode, and start from zeros"
            )
        names: Any = {"input_names": _names(inputs), "output_names": _names(first)}
        try:
            program: Any = torch.onnx.export(
                step, kwargs=inputs, dynamic_shapes=axes, verbose=False, **names
            )
        except torch.onnx.OnnxExporterError as error:
            raise ValueError(
                "torch cannot export the policy for any number of rows, as its error above says."
                " In forward, write x.shape[0] in place of len(x), and torch.where in place of if."
            ) from error
        program.save(path)

    def _as_batch(self, observation: Any) -> Any:
        """Returns a simulator's observation as tensors, with an axis for the rows."""

        def rows_of(path: Any, x: Any) -> Tensor:
            shape, _ = self.tensors.get(pytree.keystr(path), ([], False))
            x = torch.as_tensor(x)
            return x if x.ndim > len(shape) else x[None]

        return pytree.tree_map_with_path(rows_of, observation)

    def reset(self) -> None:
        """Forgets the episode so far."""
        self.state = None
        if callable(reset := getattr(self.policy, "reset", None)):
            reset()

    def __reduce__(self) -> tuple[Any, ...]:
        blank = "exec(SOURCE, globals()) or Policy.__new__(Policy)"
        names = {"SOURCE": SOURCE, "__name__": "exported"}
        return eval, (blank, names), {**vars(self), "codec": None}


class _Step(nn.Module):
    """What `Policy.act` computes, on batches of tensors, with the state as an argument."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.codec = policy, policy._codec()

    def forward(self, observation: Any, state: Any = None) -> dict[str, Any]:
        inputs = self.codec.tensors(observation) if self.codec else observation
        outputs, state = self.policy._outputs_and_state(inputs, state)
        if self.codec:
            outputs = self.codec.to_actions(outputs, pytree.tree_leaves(inputs)[0].shape[0])
        return {"action": outputs} | ({} if state is None else {"next_state": state})


def _tensor(x: Any) -> Tensor:
    """Returns a part of a simulator's observation, which may be NumPy's, as a tensor."""
    if not hasattr(x, "__array__"):
        raise TypeError(f"the observation holds {x!r:.60}; give tensors or NumPy arrays")
    return x if isinstance(x, Tensor) else torch.from_numpy(x.__array__().copy())


def _varied_rows(batch: Any, count: int) -> Any:
    """Returns copies of the first row, with real numbers shifted so that no zero hides a fault."""

    def repeated(x: Tensor) -> Tensor:
        rows = x[[0] * count].cpu()
        if x.is_floating_point():
            rows[1:] += 0.5
        return rows

    return pytree.tree_map(repeated, batch)


def _names(tree: Any) -> list[str]:
    paths = (pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(tree))
    return [".".join(re.findall(r"[^.'\[\]]+", path)) for path in paths]

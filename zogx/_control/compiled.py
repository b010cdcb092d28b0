"""compile=True: the stacked members under vmap, compiled together with the simulator's step."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from zogx._base.torch_private import pytree
from zogx._control.actor import Actor
from zogx._control.episodes import Batch, Episodes
from zogx._control.replays import Replays
from zogx._control.turns import Outcome
from zogx._kernels import layers
from zogx._members import batched, sequences
from zogx._members.population import Population

_UNSTEADY = "a tensor of the state changes its shape or dtype in a step"


class NotCompilableError(Exception):
    """Says why the rollouts cannot be compiled."""


def reason(error: BaseException) -> str:
    """Returns why compilation failed: a NotCompilableError's text, or the error's first lines."""
    if _UNSTEADY in str(error):  # of an error in traced code, only the text is left
        return _UNSTEADY
    cause: BaseException | None = error
    while cause and not isinstance(cause, NotCompilableError):
        cause = cause.__cause__ or cause.__context__
    lines = [line.strip() for line in str(cause or error).splitlines() if line.strip()]
    return " ".join(lines[:2])[:400] or type(error).__name__


class _SpeltOutCells(TorchFunctionMode):
    """Rewrites torch's recurrent cells, which vmap has no rule for, as linear layers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in sequences.CELLS:
            return sequences.cell(F, func, *args)
        return func(*args, **(kwargs or {}))


class Compiled:
    """Plays episodes with compiled code, which works in place on tensors that it keeps.

    Their layouts never change, so the code is compiled once, and a CUDA graph can replay it.
    """

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._program: _Program | None = None

    def play(self, population: Population, episodes: Episodes) -> Outcome:
        members, policy = episodes.turn.members, self._actor.policy
        if why := episodes.loop.simulator.why_eager:
            raise NotCompilableError(why)
        if self._actor.has_reset:
            raise NotCompilableError(
                "the policy keeps its state to itself; return (outputs, state)"
            )
        names: dict[Tensor, str] = {
            p: name for name, p in policy.named_parameters() if p.requires_grad
        }
        size = len(members) * sum(param.nbytes for param in names)
        if size > batched.KEPT_BYTES[episodes.loop.device.type]:
            raise NotCompilableError(f"the members' own weights would take {size / 1e9:.1f} GB")
        stacks = zip(population.params, population.stack(members.start, members.stop))
        weights = {names[param]: stack for param, stack in stacks if param in names}
        if not weights:
            raise NotCompilableError("the policy has no parameter that the optimizer trains")

        given = weights, episodes.scalings
        signature = len(episodes.turn.numbers), _signature(given)
        if self._program is None or self._program.signature != signature:
            self._program = _Program(self._actor, population, episodes, signature, given)
        return self._program.play(episodes, given)


class _Program:
    """The compiled step and its tensors, for one number of members and rows."""

    def __init__(
        self, actor: Actor, population: Population, episodes: Episodes, signature: Any, given: Any
    ) -> None:
        self.signature, self._actor, self._loop = signature, actor, episodes.loop
        self._members = len(episodes.turn.members)
        self._weights = {name: layers.laid_out(stack) for name, stack in given[0].items()}
        rows = len(episodes.turn.numbers)  # repeated, since a short last axis vectorises badly
        self._scalings = pytree.tree_map(lambda x: x.repeat(rows, *[1] * x.ndim), given[1])
        self._trained = [param for param in population.params if param.requires_grad]
        self._has_cells = any(isinstance(module, nn.RNNCellBase) for module in actor.modules())
        self._batch: Any = None
        self._replays = Replays(self._loop.device)
        # torch counts compilations for each code object, and gives up after a few.
        own = types.FunctionType(_Program._in_place.__code__.replace(), globals())
        self._run = torch.compile(own, backend=self._backend, fullgraph=True, dynamic=False)

    def play(self, episodes: Episodes, given: Any) -> Outcome:
        pytree.tree_map(Tensor.copy_, (self._weights, self._scalings), given)
        self._replays.start_over()
        outcome = episodes.play(self._advance)
        return pytree.tree_map(torch.clone, outcome)

    def _advance(self, batch: Batch, most: int) -> tuple[Batch, int]:
        if batch is self._batch:
            return batch, self._replays.run(lambda: self._run(self), most)
        taken = int(self._actor.is_recurrent)  # it has no state yet, so its first step is eager
        if taken == most:
            raise NotCompilableError("an episode has only one step")
        batch = self._tick(batch) if taken else batch
        if self._batch is None:
            self._batch = pytree.tree_map_only(Tensor, _own_memory, batch)
        _copy(self._batch, batch)
        return self._batch, taken

    def _in_place(self) -> None:
        # Clones, since a result may be one of the tensors that are about to be written.
        _copy(self._batch, pytree.tree_map_only(Tensor, torch.clone, self._tick(self._batch)))

    def _tick(self, batch: Batch) -> Batch:
        return self._loop.tick(self._act, self._scalings, batch)

    def _act(self, inputs: Any, memory: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        def of_one(weights: dict[str, Tensor], inputs: Any, memory: tuple[Any, ...]) -> Any:
            output = torch.func.functional_call(self._actor.policy, weights, (inputs, *memory))
            return self._actor.split(output)

        inputs = pytree.tree_map(lambda x: x.unflatten(0, (self._members, -1)), inputs)
        axes = 0, 0, 0 if memory and memory[0] is not None else None
        with _SpeltOutCells() if self._has_cells else contextlib.nullcontext():
            mapped = torch.vmap(of_one, axes, randomness="different")
            action, memory = mapped(self._weights, inputs, memory)
        return pytree.tree_map(lambda x: x.flatten(0, 1), action), memory

    def _backend(self, graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        from zogx._control import fusion  # which imports the compiler

        memory = {param.untyped_storage() for param in self._trained}
        if any(isinstance(x, Tensor) and x.untyped_storage() in memory for x in inputs):
            raise NotCompilableError(
                "a trained parameter is read other than as an attribute of the policy"
            )
        return self._replays.watching(fusion.compiled(graph, inputs))


def _own_memory(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _signature(tree: Any) -> Any:
    return pytree.tree_map(lambda x: (x.shape, x.dtype, x.device), tree)


def _copy(kept: Any, new: Any) -> None:
    def copy(target: Any, source: Any) -> None:
        if isinstance(target, Tensor) and isinstance(source, Tensor):
            if target.shape == source.shape and target.dtype == source.dtype:
                target.copy_(source)
                return
        elif target is None and source is None:
            return
        raise NotCompilableError(_UNSTEADY)

    pytree.tree_map(copy, kept, new)

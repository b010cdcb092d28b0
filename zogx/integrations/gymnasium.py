"""Evolution strategies on Gymnasium's environments. It needs the `control` extra."""

from __future__ import annotations

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zogx.integrations._evaluation import in_eval_mode
from zogx.optim import Population

if TYPE_CHECKING:
    from zogx.integrations._episodes import Outcome

__all__ = ["Rollouts"]

_HELD_OUT_SEED = 2**32  # those of training lie below
_HORIZON = 1000  # for an environment that has no limit of its own


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} is {value!r}; it must be a whole number of at least 1")
    return int(value)


class Rollouts:
    """Plays episodes with all members of a population at once, and gives their returns.

    The policy maps a batch of observations to a row of outputs for each. Those are clipped for a
    ``Box``, and are scores for a discrete space. A recurrent policy returns ``(outputs, state)``,
    and gets that state as its second argument at the next step. If it has a ``reset()`` method,
    that is called before each batch of episodes. It runs in ``eval()`` mode.

    Args:
        env: An id for ``gymnasium.make``, or a function that makes an environment.
        normalize: Standardise the observations by those of all earlier generations.
        episodes: For each member. Its return is their mean.
        alive_bonus: Taken off each reward in training, so that standing still does not pay.
        max_steps: Of an episode. By default the environment's own limit, or else 1,000.
        shared_starts: All members start alike, and not only the two of a pair.
        process_group: The optimizer's, if that is not the default one.

    Example:
        >>> from zogx.integrations.gymnasium import Rollouts
        >>> policy = torch.nn.Linear(4, 2)
        >>> rollouts = Rollouts("CartPole-v1", policy)
        >>> optimizer = zogx.optim.SNES(policy.parameters(), sigma=0.5, maximize=True)
        >>> mean_return = optimizer.tell(rollouts(optimizer.ask()))
        >>> rollouts.evaluate(episodes=2) >= 8
        True
    """

    def __init__(
        self,
        env: str | Callable[[], Any],
        policy: nn.Module,
        *,
        normalize: bool = True,
        episodes: int = 1,
        alive_bonus: float = 0.0,
        max_steps: int | None = None,
        shared_starts: bool = False,
        process_group: Any = None,
    ) -> None:
        try:
            import gymnasium
        except ImportError as error:
            raise ImportError("Rollouts needs Gymnasium: pip install 'zogx[control]'") from error
        from zogx.integrations import _episodes, _spaces

        if not isinstance(policy, nn.Module):
            raise TypeError(f"policy must be a torch.nn.Module, but is {policy!r:.60}")
        if not (isinstance(env, str) or callable(env)):
            raise TypeError(f"env is {env!r:.60}; give an id, or a function that makes a new one")
        if not (isinstance(alive_bonus, (float, numbers.Real)) and math.isfinite(alive_bonus)):
            raise ValueError(f"alive_bonus is {alive_bonus!r}; it must be a finite number")
        self._limit = None if max_steps is None else _count("max_steps", max_steps)
        self._episodes, self._alive_bonus = _count("episodes", episodes), float(alive_bonus)
        self._normalize, self._shared_starts = bool(normalize), bool(shared_starts)
        self._process_group, self._actor = process_group, _episodes.Actor(policy)
        if isinstance(env, str):
            env = functools.partial(gymnasium.make, env, max_episode_steps=self._limit)
        self._make = env
        self._envs: list[Any] = []
        (first,) = self._first_envs(1)
        _spaces.output_size(first.action_space)
        shape = _spaces.observation_shape(first.observation_space)
        self._sums = torch.zeros(3, *shape, dtype=torch.float64, device="cpu")
        self._suits_members: bool | None = None

    @property
    def steps(self) -> int:
        """The environments' steps in training so far, on all ranks."""
        return int(self._sums.view(-1)[0])

    def __call__(self, population: Population) -> Tensor:
        """Returns the returns of ``population.local``, for an optimizer with ``maximize=True``."""
        if not isinstance(population, Population):
            raise TypeError(f"population is a {type(population).__name__}; pass optimizer.ask()")
        local, count = population.local, self._episodes

        def seeds(members: range) -> list[int]:
            pairs = (0 if self._shared_starts else i // 2 for i in members)
            return [(population.seed + k * count + j) % 2**32 for k in pairs for j in range(count)]

        outcomes: list[Outcome] = []
        with in_eval_mode(self._actor):
            if local and self._verified(population):
                with population.members(local.start, local.stop, rows=count):
                    outcomes = self._play(seeds(local))
            else:
                for i in local:
                    with population.member(i):
                        outcomes += self._play(seeds(range(i, i + 1)))

        sums = [[outcome.sums for outcome in outcomes]]
        if len(local) < len(population):  # added in the members' order, whatever the ranks
            own, sums = sums[0], [[]] * dist.get_world_size(self._process_group)
            dist.all_gather_object(sums, own, self._process_group)
        self._sums = self._sums + torch.as_tensor(
            sum(x for part in sums for x in part), device="cpu"
        )
        returns = [total - self._alive_bonus * seen.flat[0] for total, seen in outcomes]
        return torch.tensor(returns, dtype=torch.float64, device="cpu").view(-1, count).mean(1)

    def evaluate(self, episodes: int = 20) -> float:
        """Returns the policy's own mean return, from starts that training never uses.

        The rewards are the environment's own. Nothing changes, and the steps are not counted.
        """
        seeds = range(_HELD_OUT_SEED, _HELD_OUT_SEED + _count("episodes", episodes))
        device = self._like().device
        with (
            in_eval_mode(self._actor),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
        ):
            torch.default_generator.manual_seed(0)  # for a policy that samples
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(0)
            return math.fsum(outcome.total for outcome in self._play(list(seeds))) / len(seeds)

    def export(self) -> nn.Module:
        """Returns a copy of the policy that takes raw observations, and that needs no zogx."""
        from zogx.integrations._episodes import shift_and_scale

        like = self._like()
        with in_eval_mode(self._actor):
            self._actor(self._probe(1))  # which shows whether it is recurrent
            self._actor.begin()
        numbers = shift_and_scale(self._statistics())
        return self._actor.exported(*(torch.tensor(x).to(like) for x in numbers))

    def state_dict(self) -> dict[str, Any]:
        """Returns the observations' count, sum and sum of squares. The policy is not in it."""
        return {"sums": self._sums.clone(), "normalize": self._normalize}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes what ``state_dict`` returned."""
        sums = state_dict.get("sums")
        if set(state_dict) != {"sums", "normalize"} or not isinstance(sums, Tensor):
            raise ValueError(
                f"this state dict has the entries {list(state_dict)}; pass what"
                " Rollouts.state_dict() returned, in this release or an earlier one"
            )
        if sums.shape != self._sums.shape:
            raise ValueError(
                f"this state dict is for observations of shape {list(sums.shape[1:])}, not"
                f" {list(self._sums.shape[1:])}; it belongs to another environment"
            )
        self._sums, self._normalize = sums.to(self._sums, copy=True), bool(state_dict["normalize"])

    def close(self) -> None:
        """Closes the environments. New ones are made if they are needed again."""
        while self._envs:
            self._envs.pop().close()

    def _first_envs(self, count: int) -> list[Any]:
        from gymnasium.wrappers import TimeLimit

        while len(self._envs) < count:
            env = self._make()
            if any(env.unwrapped is other.unwrapped for other in self._envs[:1]):
                raise ValueError("env returned the same environment again; let it make a new one")
            own = env.spec and env.spec.max_episode_steps
            is_limited = own and self._limit in (None, own)
            self._envs.append(env if is_limited else TimeLimit(env, self._limit or _HORIZON))
        return self._envs[:count]

    def _like(self) -> Tensor:
        """A tensor of the policy's device and dtype."""
        return next((p for p in self._actor.parameters() if p.is_floating_point()), torch.empty(0))

    def _statistics(self) -> Any:
        return (self._sums if self._normalize else torch.zeros_like(self._sums)).numpy()

    def _play(self, seeds: list[int]) -> list[Outcome]:
        from zogx.integrations._episodes import play

        like = self._like().new_empty(0)
        return play(self._actor, self._first_envs(len(seeds)), seeds, self._statistics(), like)

    def _probe(self, rows: int) -> Tensor:
        shape, generator = (rows, *self._sums.shape[1:]), torch.Generator().manual_seed(0)
        return torch.randn(shape, generator=generator, device="cpu").to(self._like())

    def _verified(self, population: Population) -> bool:
        if self._suits_members is None:
            probe = self._probe(len(population) * self._episodes)
            with population.member(population.local.start):
                self._actor(probe)  # so that the policy's own errors come out as they are
            try:
                population.verify(self._actor, probe)
                self._suits_members = True
            except RuntimeError as error:
                self._suits_members = False
                message = f"the members play one at a time, which is slower, because {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
        return self._suits_members

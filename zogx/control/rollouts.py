"""Rollouts: plays a population's episodes, compiled, batched or one member at a time."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zogx._utils import checks
from zogx._utils.torch_private import pytree
from zogx.control import batches, exported
from zogx.control.candidates import Candidates, CandidatesEvaluator, like_weights, stacks_of
from zogx.control.episodes import Actor, BatchPlan, Episodes, Outcome
from zogx.control.extras import Extras, Summary, Trajectory, trajectory_of
from zogx.control.kernel import Compiled
from zogx.control.normalizer import Normalizer
from zogx.control.policy_checks import MembersCheck, NotBatchableError, check_for_leftover_state
from zogx.control.purity import Play, Watch
from zogx.control.simulator import Simulator, masks_of
from zogx.control.stateful import playable
from zogx.guards import in_eval_mode
from zogx.population import Population
from zogx.population.batched import RefusalError

_FIXED = {"normalize", "episodes", "alive_bonus", "shared_starts", "process_group", "compile"}


class Rollouts:
    """Plays episodes with all members of a population at once, and gives their returns.

    The policy maps a batch of observations to a batch of actions, in ``eval()`` mode. A recurrent
    one returns ``(outputs, state)``, and gets that state as its second argument at the next step.
    If it has a ``reset()`` method, that is called before each batch of episodes.

    Args:
        normalize: Standardise the observations by those of all earlier generations. Masks of 0
            and 1 stay as they are. For a dict of observations, a list of keys chooses among them.
        episodes: How many each member plays. Its return is their mean.
        alive_bonus: Taken off each reward in training, so that standing still does not pay.
        max_steps: The step at which episodes are cut, by default the simulator's. Without either,
            passing 10,000 steps is an error. It is an attribute too, which you may assign.
        shared_starts: All members start alike, and not only the two of a pair.
        process_group: The optimizer's, if that is not the default one.
        compile: Play whole episodes in one kernel, which is compiled at the first call. What it
            cannot take runs eagerly, with a warning that says why.

    Attributes:
        last: A :class:`Summary` of the latest episodes: their lengths, and the step's extras. It is
            None before the first ones.

    Example:
        >>> from zogx.control import Rollouts, Simulator
        >>> def step(x, action):
        ...     error = (action - x).square().sum(1)
        ...     return x, x, -error, error < 0
        >>> simulator = Simulator(lambda count: (torch.randn(count, 2),) * 2, step)
        >>> policy = torch.nn.Linear(2, 2)
        >>> rollouts = Rollouts(simulator, policy, episodes=4, max_steps=5)
        >>> optimizer = zogx.optim.SNES(policy.parameters(), sigma=0.5, maximize=True)
        >>> mean_return = optimizer.tell(rollouts(optimizer.ask()))
        >>> rollouts.steps  # 9 members, 4 episodes, 5 steps
        180
    """

    last: Any = None

    def __init__(
        self,
        simulator: Simulator,
        policy: nn.Module,
        *,
        normalize: bool | Iterable[Any] = True,
        episodes: int = 1,
        alive_bonus: float = 0.0,
        max_steps: int | None = None,
        shared_starts: bool = False,
        process_group: Any = None,
        compile: bool = False,
    ) -> None:
        if not isinstance(simulator, Simulator):
            raise TypeError(
                f"simulator is {checks.describe(simulator)}; pass a Simulator(reset, step), with"
                " stateful=True for an object that holds its environments. Use"
                " zogx.integrations.gymnasium.Rollouts for Gymnasium's, and simulator() from"
                " zogx.integrations.jax, .mujoco or .rsl_rl for those libraries'."
            )
        if not isinstance(policy, nn.Module):
            raise TypeError(f"policy must be a torch.nn.Module, but is {checks.describe(policy)}")
        self._alive_bonus = checks.real("alive_bonus", alive_bonus)
        if not math.isfinite(self._alive_bonus):
            raise ValueError(f"alive_bonus is {alive_bonus!r}; it must be a finite number")
        self._episodes = checks.integer("episodes", episodes, 1)
        self._max_steps = checks.optional_count("max_steps", max_steps)
        if isinstance(normalize, str):
            raise TypeError(f"normalize is {normalize!r}; pass True, False or a list of keys")
        self._normalize = list(normalize) if isinstance(normalize, Iterable) else bool(normalize)
        self._simulator = playable(simulator)
        if self._simulator is not simulator and shared_starts:
            raise ValueError(
                "shared_starts is True, but the rows of a stateful simulator cannot be made to"
                " start alike; leave it out"
            )
        self._group = process_group
        self._actor = Actor(policy)
        self._shared_starts = bool(shared_starts)
        self._normalizer: Normalizer | None = None  # made from the first observation
        loop_class = simulator.loop_class or (Compiled if compile else None)
        self._compiled: Any = loop_class(self._actor) if loop_class else None
        self._batches = 0  # the batches of episodes so far
        self._one_at_a_time = False
        self._members = MembersCheck(self._actor)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses a setting that would have no effect. A user's subclass may have any attribute."""
        if name in _FIXED and type(self).__module__.startswith("zogx."):
            raise ValueError(
                f"rollouts.{name} = {value!r} would have no effect; pass it to a new Rollouts"
            )
        super().__setattr__(name, value)

    @property
    def max_steps(self) -> int | None:
        """The step at which episodes are cut. Assign it for a curriculum, or None to lift it."""
        return self._max_steps or self._simulator.max_steps

    @max_steps.setter
    def max_steps(self, value: int | None) -> None:
        self._set_max_steps(checks.optional_count("max_steps", value))

    def _set_max_steps(self, value: int | None) -> None:
        self._max_steps = value

    @property
    def steps(self) -> int:
        """The environments' steps in training so far, on all ranks."""
        return int(self._normalizer.steps) if self._normalizer else 0

    @property
    def compiled(self) -> bool:
        """Whether a kernel or a JAX scan plays the episodes. It is False before the first ones."""
        return bool(self._compiled and self._compiled.is_ready)

    def __call__(self, population: Population | Any, seed: int | None = None) -> Any:
        """Returns the returns of ``population.local``, or of each row of a matrix of weights.

        A member gets NaN if one of its episodes has a reward or an observation that is not finite.
        The optimizer's ``nonfinite`` deals with that, and the normaliser leaves the episode out.

        Args:
            population: What ``ask()`` returned, from an optimizer with ``maximize=True``. Or a
                tensor, a NumPy array or a list, with a row for each candidate in the order of
                :func:`zogx.get_flat_params`. The returns are then a tensor or a NumPy array to
                match. A matrix changes neither the policy, nor the normaliser, nor ``steps``.
            seed: For a matrix, it picks the starts, which all candidates share. By default it is
                drawn from torch's generator, so each call has new ones.
        """
        if not isinstance(population, Population):
            with self._candidates(population, seed) as rows, in_eval_mode(self._actor.policy):
                outcome = self._play_generation(rows)
            self._warn_if_eager()
            return like_weights(self._mean_returns(outcome), population)
        if seed is not None:
            raise ValueError(
                f"seed is {seed!r}, but a population's starts come from its optimizer's seed; leave"
                " it out"
            )
        if not population.maximize:
            raise ValueError(
                "this optimizer minimises, so it would train the worst policy; give it"
                " maximize=True"
            )
        if len(population) == 1 and not population.local:  # its owner would see no other rank
            raise ValueError("ranks cannot share out one member; raise num_samples")
        with in_eval_mode(self._actor.policy):
            outcome = self._play_generation(population)
        self._warn_if_eager()
        self._update_normalizer(outcome, population)
        return self._mean_returns(outcome)

    def play(self, episodes: int = 20, first: int = 0) -> tuple[Tensor, Tensor]:
        """Returns the return and the length of each of ``episodes`` held-out episodes.

        The policy plays with its unperturbed weights, from starts that training never uses. Another
        ``first`` gives other starts. Nothing changes but ``last``, and the steps are not counted.
        """
        plans = batches.held_out_batches(first, episodes, self._simulator.capacity)
        with in_eval_mode(self._actor.policy):
            outcome = batches.joined([self._play_batch(x, None, Episodes.play) for x in plans])
        self._warn_if_eager()
        self._summarize(outcome, len(outcome.lengths))
        return outcome.returns.clone(), outcome.lengths.clone()  # `last` has the same

    def record(self, episodes: int = 1, first: int = 0) -> Trajectory:
        """Plays the episodes that :meth:`play` would, and returns each of their steps.

        It always runs eagerly, so it may differ from a kernel's episodes by rounding.
        """
        plans = batches.held_out_batches(first, episodes, self._simulator.capacity)
        logs: list[list[Any]] = [[] for _ in plans]
        with in_eval_mode(self._actor.policy):
            ways = (functools.partial(Episodes.play, log=log) for log in logs)
            outcomes = [self._play_batch(x, None, way, records=True) for x, way in zip(plans, ways)]
        outcome = batches.joined(outcomes)
        self._summarize(outcome, len(outcome.lengths))
        return trajectory_of(logs, outcome.lengths.clone())

    def evaluate(self, episodes: int = 20) -> float:
        """Returns the mean return of :meth:`play`. ``alive_bonus`` is not taken off."""
        return self.play(episodes)[0].mean().item()

    def export(self) -> exported.Policy:
        """Returns a copy of the policy with its normaliser, as a module.

        Call it on a batch of observations for the policy's outputs. Its ``act(observation)`` takes
        what the environment gives and returns what it takes, and ``reset()`` starts an episode.
        Its state dict loads without running code, and ``to_onnx(path, observation)`` writes ``act``
        as an ONNX file. Its pickle needs no zogx.
        """
        normalizer = self._statistics()
        scalings = _moved(normalizer.scalings(), self._actor.like().device)
        self._actor.begin()
        policy, needs_state = copy.deepcopy(self._actor.policy), self._actor.needs_state
        codec = self._simulator.codec
        return exported.Policy(policy, normalizer.tensors, scalings, needs_state, codec).eval()

    def state_dict(self) -> dict[str, Any]:
        """Returns the normaliser's statistics and the count of steps. The policy is not in it."""
        return self._statistics().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes what ``state_dict`` returned, in this release or an earlier one."""
        self._statistics().load_state_dict(state_dict, isinstance(self._normalize, list))

    def close(self) -> None:
        """Closes the environments and frees the kernels. Both are made again if they are needed."""
        if self._compiled:
            self._compiled = type(self._compiled)(self._actor)
        self._simulator.close()

    @functools.cached_property
    def _watch(self) -> Watch:
        return Watch()

    @functools.cached_property
    def _for_candidates(self) -> tuple[CandidatesEvaluator, MembersCheck]:
        """A matrix has a check of its own, since it varies frozen parameters too."""
        return CandidatesEvaluator(), MembersCheck(self._actor)

    @contextlib.contextmanager
    def _candidates(self, weights: Any, seed: int | None) -> Iterator[Candidates]:
        params: list[Tensor] = list(self._actor.parameters())
        stacks, (evaluator, _) = stacks_of(weights, params), self._for_candidates
        if seed is None:
            seed = int(torch.randint(1 << 62, (), device="cpu"))
        try:
            yield Candidates(params, stacks, checks.integer("seed", seed, bits=64), evaluator)
        finally:
            evaluator.draw = None  # which holds the matrix

    def _mean_returns(self, outcome: Outcome | None) -> Tensor:
        """Returns each member's mean return in training. There is no outcome without members."""
        if outcome is None:
            empty = self._statistics().steps.new_empty(0)
            outcome = Outcome(empty, empty.double(), empty, {}, Extras({}, {}))
        last = self._summarize(outcome, self._episodes)
        return (last.returns - self._alive_bonus * last.lengths.double()).mean(1)

    def _summarize(self, outcome: Outcome, episodes: int) -> Summary:
        def by_member(x: Tensor) -> Tensor:
            return x.contiguous().view(len(x) // episodes, episodes, *x.shape[1:])

        sums, final = ({key: by_member(x) for key, x in part.items()} for part in outcome.extras)
        self.last = Summary(by_member(outcome.returns), by_member(outcome.lengths), sums, final)
        return self.last

    def _play_generation(self, population: Population) -> Outcome | None:
        """Plays this rank's episodes in the quickest way that gives each member's true result."""
        if not (local := population.local):
            return None

        def play(way: Callable[[Population, Episodes], Outcome], *groups: range) -> Outcome:
            shared_starts = self._shared_starts or isinstance(population, Candidates)
            layout = self._episodes, shared_starts, self._simulator.capacity
            play_eagerly, outcomes = functools.partial(way, population), []
            for members in groups:
                for plan in batches.training_batches(len(population), members, *layout):
                    plan = plan._replace(seed=population.seed, starts=plan.starts.clone())
                    outcomes.append(self._play_batch(plan, population, play_eagerly))
            return batches.joined(outcomes)

        outcome = why_alone = None
        if not self._one_at_a_time and len(population) > 1:
            try:
                outcome = play(self._play_together, local)
            except NotBatchableError as error:
                why_alone = str(error)
        outcome = outcome or play(_play_alone, *(range(i, i + 1) for i in local))
        if why_alone and not self.compiled:
            self._one_at_a_time = True
            _warn(f"the members play one at a time, which is slower: {why_alone}")
        return outcome

    def _warn_if_eager(self) -> None:
        if self._compiled and (why := self._compiled.why_eager):
            warning, self._compiled = self._compiled.eager_warning, None
            _warn(f"{warning}: {why}")

    def _play_together(self, population: Population, episodes: Episodes) -> Outcome:
        members, rows = episodes.plan.members, len(episodes.plan.numbers)
        check = self._for_candidates[1] if isinstance(population, Candidates) else self._members
        check(population, episodes.first_inputs, 2)
        try:
            with population.members(members.start, members.stop, rows=rows // len(members)):
                outcome = episodes.play()
        except RefusalError as error:  # as when the simulator reads a trained parameter
            raise NotBatchableError(str(error)) from None
        # A policy with a hidden state may take another path at a later step.
        check(population, episodes.first_inputs, episodes.recurrent_steps)
        return outcome

    def _play_batch(
        self,
        plan: BatchPlan,
        population: Population | None,
        play_eagerly: Play,
        records: bool = False,
    ) -> Outcome:
        """Plays a batch, in the kernel unless it `records`, and checks the policy."""
        episodes = Episodes(plan, self._simulator, self._actor, self._statistics, self.max_steps)

        def play() -> Outcome:
            if records:  # with a new watch, since the kernel's has to see its own first step
                return Watch().play(episodes, play_eagerly)
            if not self._compiled:
                return self._watch.play(episodes, play_eagerly)
            return self._compiled.play(
                episodes, play_eagerly, self._watch, population, self._episodes
            )

        self._batches += 1
        # The check comes again at each power of two, since initial zero weights can hide a state.
        if plan.seed is None or self._batches.bit_count() == 1:
            check_again = check_for_leftover_state(self._actor, episodes.first_inputs)
        if self._batches > 1:
            return play()
        try:  # some state only shows after many steps
            outcome = play()
        except NotBatchableError:
            check_again()
            raise
        check_again()
        return outcome

    def _update_normalizer(self, outcome: Outcome | None, population: Population) -> None:
        """Adds all ranks' episodes to the statistics, in one order for any number of ranks."""
        normalizer = self._statistics()
        if len(population.local) < len(population):
            parts: list[Any] = [None] * dist.get_world_size(self._group)
            outcome = outcome and outcome._replace(extras=Extras({}, {}))
            dist.all_gather_object(parts, _moved(outcome, "cpu"), self._group)
            outcome = _moved(batches.joined(list(filter(None, parts))), normalizer.steps.device)
        assert outcome is not None
        lengths, is_finite = outcome.lengths, outcome.returns == outcome.returns
        if population.nonfinite == "raise":  # if `tell` refuses these returns, nothing changes here
            is_finite = is_finite.all().expand_as(lengths)
            lengths = lengths * is_finite
        normalizer.update(outcome.sums, lengths, is_finite)

    def _statistics(self, observation: Any = None) -> Normalizer:
        """Returns the normaliser. The first call makes it, for this observation or a new one."""
        if self._normalizer is None:
            if observation is None:
                starts, device = torch.arange(1, device="cpu"), self._actor.like().device
                _, observation = self._simulator.start(None, starts, slice(0, 1), device)
            masks = masks_of(self._simulator, observation, self._normalize)
            self._normalizer = Normalizer(observation, masks, bool(self._normalize))
        return self._normalizer


def _play_alone(population: Population, episodes: Episodes) -> Outcome:
    with population.member(episodes.plan.members.start):
        return episodes.play()


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def _moved(tree: Any, device: torch.device | str) -> Any:
    return pytree.tree_map_only(Tensor, lambda x: x.to(device), tree)

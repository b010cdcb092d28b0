"""`RewardTrainer`: evolution strategies on the rewards of generated text.

By default it learns by the recipe in scoring.py. Given a sigma or an optimizer, each member
completes the prompts greedily, and its mean reward is its score. Runs of release 0.3 did that too.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object
from torch import Tensor, nn

from zogx._utils import checks
from zogx.directions import METHODS, Directions
from zogx.guards import in_eval_mode
from zogx.kernels import compute_dtype, step_seeds
from zogx.language import scoring, sharding
from zogx.language.encoding import Text, chat_prompt
from zogx.language.examples import functions_in
from zogx.language.generation import Block, Generator, Sampling, left_padded
from zogx.language.losses import Scorer
from zogx.language.reward_options import options_from
from zogx.language.rewards import Reward, Rewards
from zogx.language.tables import Row, UnusableRowError
from zogx.language.trainer import Groups, Trainer
from zogx.optim.log import fingerprint
from zogx.optim.tuning import SHORTEST_RUN
from zogx.population import Population

_TIED_STEPS = 3  # it warns if this many first batches have nothing to learn from
_GIVE_A_SIGMA = "give a sigma in zogx_args, and a learning_rate"


class RewardTrainer(Trainer):
    """Raises a reward for generated text, by evolution strategies.

    In a step, the model samples 8 completions of each prompt. Each pair of members then scores one
    of the better completions by its log-probability, and the weights move toward the members that
    find it likelier. Only the matrices of the middle blocks change. ``evaluate()`` gives the reward
    of greedy completions as ``eval_reward``.

    Args:
        args: ``TrainingArguments``, whose batch size counts prompts. Of TRL's ``GRPOConfig`` it
            honours ``max_completion_length``, ``reward_weights``, ``chat_template_kwargs``,
            ``num_generations``, ``temperature``, ``top_k``, ``top_p`` and ``min_p``. It refuses
            any other of TRL's fields that was changed. A keyword here overrides its field.
        reward_funcs: A function ``(prompts, completions, **columns) -> list[float]`` as in TRL, or
            several, whose rewards are added. It may be ``async``, and may also take
            ``completion_ids``, ``trainer_state`` and ``log_metric``. A completion for which all
            give None is left out.
        reward_weights: A factor for each function.
        train_dataset: Each row has a ``"prompt"``, as text or as chat messages. For the latter, a
            completion is a list of one message, the row's ``"tools"`` go into the prompt, and a
            last message of the assistant's is continued. If a row has ``"prompt_ids"``, the model
            reads those tokens. The other columns go to the reward functions.
        max_new_tokens: The longest completion, 64 by default.
        stop_strings: A completion ends with the token that completes one of these.
        chat_template_kwargs: Keywords for the chat template, such as ``enable_thinking``.
        anchor: After each step, the trained weights go this share of the way back to their start.
            It keeps a copy of them in the host's memory. To resume such a run, pass the model
            that it began with. It is refused if those weights differ.
        zogx_args: Keywords of :class:`zogx.optim.SGD`. ``num_samples`` is the number of pairs. With
            a ``sigma``, nothing is sampled: all trainable weights get noise, each member completes
            the prompts greedily, and its score is its mean reward. The rate is then
            ``args.learning_rate``, and the defaults are ``num_samples=16``, ``low_rank=1`` and
            ``shaping="std"``.
        processing_class: The tokenizer. By default it is loaded from the model's name.

    Example:
        >>> from zogx.integrations.transformers import RewardTrainer
        >>> def brevity(prompts, completions, **columns):
        ...     return [-len(text) for text in completions]
        >>> def train(model, args):
        ...     rows = [{"prompt": "The sea is"}, {"prompt": "My cat likes"}]
        ...     return RewardTrainer(model, args, reward_funcs=brevity, train_dataset=rows).train()
    """

    _DEFAULTS: Mapping[str, Any] = {
        "memory": "inference",
        "num_samples": 16,
        "low_rank": 1,
        "shaping": "std",
    }

    def __init__(
        self,
        model: Any,
        args: Any = None,
        *,
        reward_funcs: Reward | Sequence[Reward],
        reward_weights: Sequence[float] | None = None,
        max_new_tokens: int | None = None,
        stop_strings: str | Sequence[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        anchor: float = 0.0,
        processing_class: Any = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is {model!r}; pass what from_pretrained returns")
        if getattr(args, "fsdp", None) or sharding.is_sharded(model):
            raise ValueError("members run side by side, which fsdp does not allow; leave it out")
        given = keywords.get("zogx_args") or {}
        if "maximize" in given:
            raise TypeError("rewards are always raised; take maximize out of zogx_args")
        if not 0 <= (anchor := checks.real("anchor", anchor)) < 1:
            raise ValueError(f"anchor is {anchor}; give a share from 0 to below 1, such as 0.005")
        self._scores = "sigma" not in given and keywords.get("optimizers", [None])[0] is None
        self._options = options = options_from(
            args,
            self._scores,
            max_completion_length=max_new_tokens,
            reward_weights=reward_weights,
            chat_template_kwargs=chat_template_kwargs,
        )
        self._warpers = options.warpers()
        tokenizer = processing_class or transformers.AutoTokenizer.from_pretrained(
            model.name_or_path
        )
        self._rewards = Rewards(reward_funcs, tokenizer, options.reward_weights)
        # Made now, since train() adds to the model's end tokens, which would change evaluations.
        longest = options.max_completion_length
        self.generator = Generator(model, tokenizer, longest, stop_strings=stop_strings)
        args = copy.copy(args or transformers.TrainingArguments("tmp_trainer"))
        args.remove_unused_columns = False
        collator = _Collator(tokenizer, options.chat_template_kwargs or {})
        keywords |= {"processing_class": tokenizer, "data_collator": collator}
        super().__init__(model, args, method="noise", **keywords)
        self._anchor = _Anchor(anchor)
        self.add_callback(self._anchor)
        self._side_by_side: bool | None = None
        self._tied_steps: int | None = 0  # None once there has been something to learn
        self._sampler, self._sampled_step = torch.Generator(), -1
        self._evaluated: list[Tensor] = []

    # The start of a run.

    def _begin(self) -> None:
        """Chooses the recipe and copies the anchor, before the loop loads any checkpoint."""
        if groups := self._saved_state().get("param_groups"):
            if "recipe" in groups[0] and not self._scores:
                raise ValueError(f"the run in {self._checkpoint} began with no sigma; leave it out")
            self._scores = "recipe" in groups[0]
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        if self._scores and groups:
            names = {name for group in groups for name in group["names"]}
            trained = {name: param for name, param in trained.items() if name in names}
        elif self._scores:
            if (method := self._given.get("method", "antithetic")) != "antithetic":
                raise ValueError(f"method={method!r} has no pairs to score; {_GIVE_A_SIGMA}")
            try:
                trained = scoring.trained_matrices(self.model)
            except ValueError as error:
                raise ValueError(f"{str(error).split('; ')[0]}; {_GIVE_A_SIGMA}") from None
        self._trained, self._sampled_step = trained, -1
        if self._anchor.is_unset():
            self._start_alike()
            self._anchor.hold(trained.values())
        own = self._anchor.fingerprint
        if groups and groups[0].get("anchor", own) != own:
            raise ValueError(
                f"the run in {self._checkpoint} had another anchor, or began from other weights;"
                " pass the model that it began with, and an anchor only if it had one"
            )
        if self._scores and "num_samples" not in self._given:
            prompts = self.args.per_device_train_batch_size * self.args.world_size
            pairs = max(scoring.PAIRS, prompts * self._options.num_generations)
            self._noise_keywords["num_samples"] = pairs

    def _calibrate(self, batches: list[Any], items: Any) -> Groups:
        steps = max(self.state.max_steps, SHORTEST_RUN)
        pace = math.sqrt(self._noise_keywords["num_samples"] / steps)
        mean = functools.partial(self.accelerator.reduce, reduction="mean")
        prompts = batches[0]["batch"].prompts
        return scoring.calibrated_groups(self._trained, self._scorer, prompts, pace, mean)

    @functools.cached_property
    def _scorer(self) -> Scorer:
        with self.accelerator.autocast():  # in which it will run
            return Scorer(getattr(self.model, "get_base_model", lambda: self.model)())

    # A step.

    def _member_losses(self, population: Population, model: Any, inputs: Any, items: Any) -> Tensor:
        batch = inputs["batch"]
        self.on_passes(len(population))
        if self._side_by_side is None:
            self._side_by_side = self._suits_members(population, model, batch.prompts)
        rewards = (self._scored if self._scores else self._completed)(population, batch)
        return rewards / -self.current_gradient_accumulation_steps

    def _suits_members(self, population: Population, model: Any, prompts: list[list[int]]) -> bool:
        """Returns whether the members can run side by side."""
        ids, mask = left_padded([ids[-8:] for ids in prompts[:2]], self.args.device)
        try:
            population.verify(model, (), {"input_ids": ids, "attention_mask": mask})
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # as for experts, which take rows in any order
            self._say(f"zogx runs one member at a time, since {str(error).split('. ')[0]}")
            return False
        return True

    def _blocks(
        self, population: Population, members: range, most: int
    ) -> Iterator[tuple[range, Block]]:
        """Yields up to `most` members at a time, with the block in which the model runs as them."""

        @contextlib.contextmanager
        def block(some: range, rows: int) -> Iterator[None]:
            with (
                population.members(some.start, some.stop, rows=rows)
                if self._side_by_side
                else population.member(some.start),
                self.accelerator.autocast(),
                torch.no_grad(),
            ):
                yield

        count = most if self._side_by_side else 1
        for at in range(0, len(members), count):
            yield members[at : at + count], functools.partial(block, members[at : at + count])

    def _scored(self, population: Population, batch: _Batch) -> Tensor:
        """Returns the samples' mean reward, plus or minus what each member adds to its lesson."""
        own, rewards = self._lessons(population.seed, batch)
        by_prompt, rewards = gather_object(own), gather_object(rewards)
        self._note_ties([not lessons for lessons in by_prompt], not any(by_prompt))
        mean = torch.tensor(rewards, dtype=torch.float64).nanmean().nan_to_num()
        if not (lessons := scoring.shared_out(by_prompt, len(population) // 2)):
            return mean.repeat(len(population))

        rank, ranks, scores = self.args.process_index, self.args.world_size, []
        members = range(rank * len(population) // ranks, (rank + 1) * len(population) // ranks)
        # No more sequences at once than were generated, so that scoring needs no more memory.
        longest = max((lesson.prompt + lesson.tokens for lesson in lessons), key=len)
        most = min(self.generator.at_once([longest], self.args.device), len(rewards) // ranks)
        scorer = self._scorer  # made outside of the members' blocks
        most = min(most, scorer.rows_at_once(max(len(lesson.tokens) for lesson in lessons)) or most)
        for some, block in self._blocks(population, members, most):
            with block(1):
                scores += scoring.scores(scorer, [lessons[i // 2] for i in some]).tolist()
        pairs = torch.tensor(gather_object(scores), dtype=torch.float64).view(-1, 2)
        return mean + (pairs - pairs.mean(1, keepdim=True)).flatten()

    def _lessons(self, seed: int, batch: _Batch) -> tuple[list[list[scoring.Lesson]], list[float]]:
        """Samples completions. Returns the lessons of each prompt, and all the rewards."""
        if self._sampled_step != self.state.global_step:  # a step's micro-batches draw on
            self._sampled_step = self.state.global_step
            self._sampler.manual_seed(step_seeds(seed, 0, self.args.process_index)[1])
        count, prompts = self._options.num_generations, batch.prompts
        shape = len(prompts), count, self.generator.new_tokens
        sampling = Sampling(torch.rand(shape, generator=self._sampler), self._warpers)
        with self.accelerator.autocast():
            samples = self.generator.all(prompts, self.args.device, sampling)
        rewards = self._rewards_of([row for row in batch.rows for _ in range(count)], samples)
        parts = (slice(at, at + count) for at in range(0, len(samples), count))
        groups = [(samples[part], rewards[part].tolist()) for part in parts]
        lessons = [scoring.lessons_of(prompt, *group) for prompt, group in zip(prompts, groups)]
        return lessons, rewards.tolist()

    def _completed(self, population: Population, batch: _Batch) -> Tensor:
        """Returns each member's mean reward for its greedy completions."""
        device, columns = self.args.device, []
        size = self.generator.at_once(batch.prompts, device)
        for at in range(0, len(batch.rows), size):
            prompts, rows, parts = batch.prompts[at : at + size], batch.rows[at : at + size], []
            for some, block in self._blocks(population, population.local, size // len(rows)):
                completions = self.generator.batch(prompts, device, len(some), block)
                parts.append(self._rewards_of(rows * len(some), completions).view(len(some), -1))
            columns.append(torch.cat(parts))
        means = torch.cat(columns, 1).nanmean(1)
        # A member with no scored completion is neither better nor worse than the others.
        means = means.where(~means.isnan(), means.nanmean().nan_to_num())
        are_tied = [
            first == second for first, second in zip(means[::2].tolist(), means[1::2].tolist())
        ]
        self._note_ties(are_tied, bool(means.min() == means.max()))
        return means

    def _rewards_of(self, rows: list[Row], completions: list[list[int]]) -> Tensor:
        for tokens, has_ended in zip(completions, self.generator.have_ended(completions)):
            self._rewards.log("completions/mean_length", len(tokens))
            self._rewards.log("completions/clipped_ratio", not has_ended)
        return self._rewards(rows, completions, self.state)

    def _note_ties(self, are_tied: list[bool], is_flat: bool) -> None:
        """Logs which prompts or pairs tied, and warns if the first batches teach nothing at all."""
        for is_tied in are_tied:
            self._rewards.log("tied", is_tied)
        if self._tied_steps is not None:
            self._tied_steps = self._tied_steps + 1 if is_flat else None
        if self._tied_steps == min(_TIED_STEPS, self.state.max_steps):
            warnings.warn(
                f"a prompt's completions all got the same reward in each of the first"
                f" {self._tied_steps} batches, so there is nothing to learn from. Check that the"
                " function scores these completions, and give partial credit where the model hardly"
                " ever succeeds.",
                RuntimeWarning,
                stacklevel=2,
            )

    # Evaluation and the log.

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        batch, device = inputs["batch"], self.args.device
        with in_eval_mode(model), self.accelerator.autocast():
            completions = self.generator.all(batch.prompts, device)
        # accelerate repeats rows to fill the ranks' last batches. Those get no reward, and no log.
        rank = self.args.process_index
        owners = self.accelerator.gather_for_metrics(
            torch.full((len(completions),), rank, device=device)
        )
        rewards = torch.full((len(completions),), math.nan, dtype=torch.float64)
        if count := int((owners == rank).sum()):
            rewards[:count] = self._rewards_of(batch.rows[:count], completions[:count])
        self._evaluated.append(self.accelerator.gather_for_metrics(rewards.to(device)))
        return -rewards.nanmean().to(device, torch.float32), None, None

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """Takes the mean over the scored completions, where transformers' is over all."""
        self._evaluated = []
        with self._rewards.apart():
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
            metrics = self._rewards.take_metrics(gather_object)
        reward = torch.cat(self._evaluated).nanmean().item()
        metrics |= {"loss": -reward, "reward": reward}
        output.metrics.update({f"{metric_key_prefix}_{k}": value for k, value in metrics.items()})
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        for prefix in [prefix for prefix in ("", "train_") if f"{prefix}loss" in logs]:
            figures = {
                "reward": 0.0 - logs[f"{prefix}loss"],
                **self._rewards.take_metrics(gather_object),
            }
            logs |= {prefix + name: value for name, value in figures.items()}
        super().log(logs, *args, **kwargs)


class _Anchor(transformers.TrainerCallback):
    """Pulls the trained weights a share of the way back to their start, after each step."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._starts: dict[Tensor, Tensor] = {}
        self.fingerprint: str | None = None  # of the starts

    def is_unset(self) -> bool:
        return bool(self._share) and not self._starts

    def hold(self, params: Iterable[Tensor]) -> None:
        self._starts = {param: param.detach().to("cpu", copy=True) for param in params}
        self.fingerprint = fingerprint(self._starts.values())

    def on_train_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        optimizer.param_groups[0]["anchor"] = self.fingerprint  # checkpoints store the groups

    @torch.no_grad()
    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A half type is rounded stochastically, or so small a pull would be rounded away.
        seed = step_seeds(args.seed, state.global_step, 0)[1]
        rounding = Directions(METHODS["antithetic"], seed, "rademacher")
        for leaf, (param, start) in enumerate(self._starts.items()):
            start = start.to(param.device, compute_dtype(param))
            if param.dtype == start.dtype:
                param.lerp_(start, self._share)
            else:
                rounding.add_rounded(leaf, param, start - param, self._share)


class _Batch:
    """Holds rows and their prompts' tokens. It is no container, so it stays on the host."""

    def __init__(self, rows: list[Row], prompts: list[list[int]]) -> None:
        self.rows, self.prompts = rows, prompts


class _Collator:
    """Tokenizes a batch's prompts. A message's text never becomes a control token."""

    def __init__(self, tokenizer: Any, template_keywords: Mapping[str, Any]) -> None:
        self._tokenizer, self._text, self._keywords = tokenizer, Text(tokenizer), template_keywords

    def _tokens(self, row: Mapping[str, Any]) -> list[int]:
        if not (prompt := row.get("prompt")):
            raise ValueError(f"a row with the columns {list(row)} has no 'prompt'; each needs one")
        if "prompt_ids" in row:
            return list(row["prompt_ids"])
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt)
        try:
            messages, tools = self._text.guard(
                [list(prompt), functions_in(row.get("tools"), "tools")]
            )
            text = chat_prompt(self._tokenizer, messages, tools, **self._keywords)
        except UnusableRowError as error:
            raise ValueError(f"there is a row {error}; mend it, or leave it out") from None
        return self._text.encode(text, ends=False)

    def __call__(self, rows: list[Row]) -> dict[str, Any]:
        # The tensor tells accelerate how many rows there are.
        return {"rows": torch.arange(len(rows)), "batch": _Batch(rows, [*map(self._tokens, rows)])}

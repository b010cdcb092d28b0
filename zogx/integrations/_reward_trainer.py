"""Evolution strategies on generated text."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import zogx
from zogx.integrations import _sharding
from zogx.integrations._evaluation import in_eval_mode
from zogx.integrations._trainer import Groups, Trainer

Reward = Callable[..., Sequence[float | None]]

_SEQUENCES_AT_ONCE = {"cpu": 256, "cuda": 1024}
# On a GPU, attention builds a plan for each new length of a batch.
_LENGTH_STEP = {"cpu": 1, "cuda": 32}
# In calibrate's sigmas. Greedy completions differ only under more noise than a loss needs.
_SIGMA, _WALK = 2.0, 4.0


class RewardTrainer(Trainer):
    """Raises a reward for generated text, by evolution strategies.

    In a step, all members complete the batch's prompts, greedily and side by side. A member's score
    is its mean reward. ``evaluate()`` gives the model's own as ``eval_reward``.

    Args:
        reward_funcs: A function ``(prompts, completions, **columns) -> list[float]`` as in TRL, or
            several, whose rewards are added. A reward of None counts as 0.
        train_dataset: Each row has a ``"prompt"``, as text or as chat messages. For the latter, a
            completion is a list of one message. The other columns go to the reward functions.
        max_new_tokens: The longest completion.
        zogx_args: As for :class:`Trainer`, with the defaults ``num_samples=16``, ``low_rank=1`` and
            ``shaping="std"``. Without a ``sigma``, it calibrates on how likely the model finds its
            own first completions.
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
        max_new_tokens: int = 64,
        processing_class: Any = None,
        **keywords: Any,
    ) -> None:
        self._rewards = list(reward_funcs) if isinstance(reward_funcs, Sequence) else [reward_funcs]
        if not self._rewards or any(
            not callable(f) or isinstance(f, nn.Module) for f in self._rewards
        ):
            raise TypeError(f"reward_funcs is {reward_funcs!r}; pass a function, or a list of them")
        if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
            raise ValueError(f"max_new_tokens is {max_new_tokens!r}; it must be at least 1")
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is {model!r}; pass what from_pretrained returns")
        if getattr(args, "fsdp", None) or _sharding.is_sharded(model):
            raise ValueError(
                "members generate side by side, which fsdp does not allow; leave it out"
            )
        if "maximize" in (keywords.get("zogx_args") or {}):
            raise TypeError("rewards are always raised; take maximize out of zogx_args")
        tokenizer = processing_class or transformers.AutoTokenizer.from_pretrained(
            model.name_or_path
        )
        args = copy.copy(args or transformers.TrainingArguments("tmp_trainer"))
        args.remove_unused_columns = False
        keywords |= {
            "processing_class": tokenizer,
            "data_collator": _Prompts(tokenizer, args.device),
        }
        super().__init__(model, args, method="noise", **keywords)
        self._max_new_tokens, self._is_verified = max_new_tokens, False
        # train() would add the tokenizer's, and so change what an earlier evaluation measured.
        ends = self.model.generation_config.eos_token_id
        ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id}
        self._ends = sorted(ends - {None}) or None

    def _generate(self, model: Any, inputs: Mapping[str, Any], copies: int = 1) -> Tensor:
        ids, mask = (inputs[name].repeat(copies, 1) for name in ("input_ids", "attention_mask"))
        options = {"do_sample": False, "num_beams": 1, "use_cache": True, "max_length": None}
        with self.accelerator.autocast():
            tokens = model.generate(
                input_ids=ids,
                attention_mask=mask,
                max_new_tokens=self._max_new_tokens,
                eos_token_id=self._ends,
                pad_token_id=self.data_collator.padding,
                **options,
            )
        return tokens[:, ids.shape[1] :]

    def _mean_rewards(self, rows: list[dict[str, Any]], tokens: Tensor) -> Tensor:
        """Returns the mean reward of each copy of the rows."""
        size, rows = len(rows), rows * (len(tokens) // len(rows))
        columns = {name: [row.get(name) for row in rows] for name in rows[0]}
        prompts = columns.pop("prompt")
        texts = self.processing_class.batch_decode(tokens, skip_special_tokens=True)
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts)
        ]
        total = torch.zeros(len(rows), dtype=torch.float64)
        for function in self._rewards:
            rewards = function(**{**columns, "prompts": prompts, "completions": completions})
            if not hasattr(rewards, "__len__") or len(rewards) != len(rows):
                raise ValueError(
                    f"{getattr(function, '__name__', function)} returned {rewards!r:.60} for"
                    f" {len(rows)} completions; return a list with a number for each"
                )
            total += total.new_tensor([0.0 if r is None else float(r) for r in rewards])
        return total.view(-1, size).mean(1)

    def _member_losses(
        self, population: zogx.optim.Population, model: nn.Module, inputs: Any, items: Any
    ) -> Tensor:
        inputs = self._prepare_inputs(inputs)
        if not self._is_verified:
            few = {name: inputs[name][:2, -8:] for name in ("input_ids", "attention_mask")}
            population.verify(model, (), few)
            self._is_verified = True
        rows, found = inputs["rows"], []
        at_once = max(_SEQUENCES_AT_ONCE[inputs["input_ids"].device.type] // len(rows), 1)
        for start in population.local[::at_once]:
            stop = min(start + at_once, population.local.stop)
            with population.members(start, stop, rows=len(rows)):
                tokens = self._generate(model, inputs, stop - start)
            found.append(self._mean_rewards(rows, tokens))
        return torch.cat(found) / -self.current_gradient_accumulation_steps

    def _calibrate(self, batches: list[Any], items: Any) -> Groups:
        inputs = self._prepare_inputs(batches[0])
        answers = self._generate(self.model, inputs)[:, :4]
        ids = torch.cat([inputs["input_ids"], answers[:, :-1]], 1)
        mask = torch.cat([inputs["attention_mask"], torch.ones_like(answers[:, :-1])], 1)
        batch = self.model.prepare_inputs_for_generation(ids, attention_mask=mask, use_cache=False)
        batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)

        def surprise() -> Tensor:
            logits = self.model(**batch).logits[:, -answers.shape[1] :]
            # Flat, since CUDA adds up a loss over two axes in an order that varies between runs.
            return nn.functional.cross_entropy(logits.float().flatten(0, 1), answers.flatten())

        # Shaping makes each slope about 1, so the rate alone decides how far the weights wander.
        groups = self._calibrate_on(surprise)
        pace = math.sqrt(self._keywords["num_samples"] / self.state.max_steps)
        for group in groups:
            walk, sigma = _WALK * group["sigma"], _SIGMA * group["sigma"]
            group |= {"lr": walk * sigma * pace, "sigma": sigma}
        return groups

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = self._prepare_inputs(inputs)
        with in_eval_mode(model):
            (reward,) = self._mean_rewards(inputs["rows"], self._generate(model, inputs))
        return -reward.to(self.args.device, torch.float32), None, None

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        for name in [name for name in logs if name.split("_")[-1] == "loss"]:
            logs[name.removesuffix("loss") + "reward"] = -logs[name]
        super().log(logs, *args, **kwargs)


class _Prompts:
    """Makes a batch that is padded on the left, and carries its rows along."""

    def __init__(self, tokenizer: Any, device: torch.device) -> None:
        self._tokenizer, self._length_step = tokenizer, _LENGTH_STEP[device.type]
        has_padding = tokenizer.pad_token_id is not None
        self.padding = tokenizer.pad_token_id if has_padding else tokenizer.eos_token_id

    def _tokens(self, row: Mapping[str, Any]) -> Tensor:
        if not (prompt := row.get("prompt")):
            raise ValueError(f"a row with the columns {list(row)} has no 'prompt'; each needs one")
        if isinstance(prompt, str):
            return torch.tensor(self._tokenizer.encode(prompt))
        text = self._tokenizer.apply_chat_template(
            prompt, tokenize=False, add_generation_prompt=True
        )
        return torch.tensor(self._tokenizer.encode(text, add_special_tokens=False))

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        ids = nn.utils.rnn.pad_sequence(list(map(self._tokens, rows)), True, -1, "left")
        ids = nn.functional.pad(ids, (-ids.shape[1] % self._length_step, 0), value=-1)
        mask = ids >= 0
        return {
            "input_ids": ids.where(mask, self.padding),
            "attention_mask": mask.long(),
            "rows": rows,
        }

"""What a tuned model answers: the label that it chooses, or the text that it writes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from zogx.language.command.examples import Example
from zogx.language.command.labels import UNSCORED
from zogx.language.command.rows import UnusableRowError
from zogx.language.command.scoring import Scorer
from zogx.language.command.tuned import Tuned


class Chooser:
    """Follows the likeliest branch at each fork in the tree of label words."""

    cut = 0  # the prompts that were too long

    def __init__(self, tuned: Tuned, model: Any) -> None:
        self._encoder, choices = tuned.encoder, tuned.encoder.choices
        assert choices
        self._scorer = Scorer(model, choices, tuned.encoder.longest)
        self._paths = {
            v: [t for t in word.targets if t != UNSCORED] for v, word in choices.words.items()
        }
        self._first = next(iter(self._paths))
        # For each branch, the first label that lies along it.
        self._along = {edge: v for v, path in reversed(self._paths.items()) for edge in path}

    def prepared(self, example: Example) -> Example:
        """Returns what `__call__` takes, or raises an UnusableRowError."""
        _, is_cut = self._encoder.fitted(guess := example._replace(answer=self._first))
        self.cut += is_cut
        return guess

    @torch.no_grad()
    def __call__(self, guesses: Sequence[Example]) -> list[str]:
        """A pass shows the choice at each fork of a guessed label. It guesses until all agree."""
        guesses, unsure = list(guesses), list(range(len(guesses)))
        forks = dict.fromkeys(unsure, 0)  # how many are settled
        while unsure:
            rows = [self._encoder.row(guesses[i]) for i in unsure]
            chosen = self._scorer.tokens(self._scorer.collate(rows))[1]
            counts = [int((row[1] != UNSCORED).sum()) for row in rows]
            for i, own in zip(list(unsure), chosen.split(counts)):
                path, picked = self._paths[guesses[i].answer], own.tolist()
                fork = next(
                    (at for at in range(forks[i], len(picked)) if picked[at] != path[at]), None
                )
                if fork is not None:
                    guesses[i], forks[i] = (
                        guesses[i]._replace(answer=self._along[picked[fork]]),
                        fork + 1,
                    )
                if fork is None or forks[i] == len(self._paths[guesses[i].answer]):
                    unsure.remove(i)
        return [guess.answer for guess in guesses]


class Writer:
    """Completes prompts greedily, until the token that ended the answers in training."""

    cut = 0  # the prompts that were too long

    def __init__(self, tuned: Tuned, model: Any) -> None:
        from zogx.language.generation import Generator

        self._tuned, self._model, encoder, ends = tuned, model, tuned.encoder, []
        if encoder.tokenizer.chat_template:
            chat = [{"role": role, "content": "a"} for role in ("user", "assistant")]
            with contextlib.suppress(UnusableRowError):
                ends = sorted(
                    {int(encoder.row(Example(messages=chat))[1, -1])} & encoder.text.control
                )
        self._generator = Generator(model, encoder.tokenizer, tuned.new_tokens, ends)
        self._room = min(encoder.longest, tuned.pretrained.limit - tuned.new_tokens)

    def prepared(self, example: Example) -> list[int]:
        """Returns a prompt's tokens. As in training, one that is too long loses its beginning."""
        encoder = self._tuned.encoder
        if not (ids := encoder.prompt(example)):
            raise UnusableRowError("with no token in its prompt")
        self._tuned.pretrained.check_tokens(ids)
        self.cut += len(ids) > self._room
        kept = int(ids[0] in encoder.text.control)
        return ids[:kept] + ids[kept + max(len(ids) - self._room, 0) :]

    def tokens(self, prompts: Sequence[list[int]]) -> list[list[int]]:
        return self._generator.all(self._model, prompts, self._tuned.device)

    def __call__(self, prompts: Sequence[list[int]]) -> list[str]:
        tokenizer = self._tuned.encoder.tokenizer
        texts = tokenizer.batch_decode(self.tokens(prompts), skip_special_tokens=True)
        return [text.strip() for text in texts]

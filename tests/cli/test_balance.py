"""The loss that `zogx finetune` trains labels on, and the shift that it writes into the model."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests import tiny
from zogx._cli.finetune import balance
from zogx._cli.finetune.encoding import UNSCORED, Choices, collate
from zogx._cli.finetune.scoring import Scorer

LABELS = torch.tensor([0, 1, 1, 2] * 8)


def parts(kind="llama", words="abc"):
    choices = Choices(tiny.tokenizer(), {word: word for word in words}, "")
    return Scorer(tiny.model(kind).eval(), choices), choices


def rows():
    ids = torch.cat([torch.randint(3, 9, (32, 1)), torch.full((32, 5), 9)], 1)
    targets = F.pad(LABELS[:, None], (5, 0), value=UNSCORED)
    return list(torch.stack([ids, targets], 1))


def label_logits(scorer, choices, rows):
    return scorer.model(collate(rows)["input_ids"]).logits[:, -1, choices.tokens].detach()


def test_the_loss_is_that_of_logits_less_their_mean_plus_the_labels_shares():
    scorer, choices = parts()
    logits = label_logits(scorer, choices, data := rows())
    expected = F.cross_entropy(
        logits - logits.mean(0) + torch.tensor([8.5, 16.5, 8.5]).log(), LABELS
    )
    found = balance.Balance(scorer, choices, data, 8).loss(collate(data))
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)


def test_settling_gives_the_labels_their_shares_and_moves_nothing_else():
    scorer, choices = parts()
    weight, data = scorer.head.weight, rows()
    before = weight.detach().clone()
    balance.Balance(scorer, choices, data, 8).settle()
    means = label_logits(scorer, choices, data).mean(0)
    assert (means - means[0]).tolist() == pytest.approx([0, math.log(16.5 / 8.5), 0], abs=1e-4)
    assert (weight != before).any(1).nonzero()[:, 0].tolist() == choices.tokens.tolist()


def test_it_is_left_out_where_it_cannot_work():
    scorer, choices = parts()
    assert balance.suits(scorer, choices, 8) and not balance.suits(scorer, choices, 7)
    assert not balance.suits(*parts("gemma2"), 8)  # which caps its logits
    assert not balance.suits(*parts(words=["aa", "ab", "b"]), 8)
    scorer.head.requires_grad_(False)
    assert not balance.suits(scorer, choices, 8)

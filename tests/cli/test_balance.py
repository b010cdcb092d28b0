"""The loss that `zogx finetune` trains labels on, and the shift that it writes into the model."""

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


def best_shift(logits, labels):
    shift = torch.zeros(logits.shape[1], dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([shift], max_iter=100, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(logits.double() + shift, labels)).backward()
        return loss

    optimizer.step(closure)
    return (shift - shift.mean()).detach()


def test_the_loss_is_the_least_that_any_shift_gives():
    scorer, choices = parts()
    logits = label_logits(scorer, choices, data := rows())
    expected = F.cross_entropy(logits + best_shift(logits, LABELS), LABELS)
    found = balance.Balance(scorer, choices, data, 8).loss(collate(data))
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_batch_that_lacks_a_label_has_a_finite_loss():
    scorer, choices = parts()
    only_b = [row for row, label in zip(rows(), LABELS) if label == 1]
    assert 0 < balance.Balance(scorer, choices, rows(), 8).loss(collate(only_b)) < 0.01


@pytest.mark.parametrize("share", [0.5, 0.1, 0.03])
def test_a_good_classifier_gets_its_own_threshold_back_however_rare_a_label(share):
    labels = (torch.arange(4000) < 4000 * share).long()
    x = 3 * labels + torch.randn(4000, generator=torch.Generator().manual_seed(0)).double()
    logits = torch.stack([0 * x, 3 * x + 7], 1)
    found = balance._best_shift(logits, labels, torch.ones_like(x))
    assert found.tolist() == pytest.approx(best_shift(logits, labels).tolist(), abs=1e-3)


@pytest.mark.parametrize("counts", [[8, 16, 8], [3, 290, 7]], ids=["all rows", "a sample"])
def test_settling_gives_the_labels_their_shares_and_moves_nothing_else(counts):
    scorer, choices = parts()
    weight, data = scorer.head.weight, rows()
    if sum(counts) > len(data):  # each label's rows are alike, so that a sample has no error
        data = [data[i] for i, count in zip((0, 1, 3), counts) for _ in range(count)]
    before = weight.detach().clone()
    balance.Balance(scorer, choices, data, 8).settle()
    shares = label_logits(scorer, choices, data).softmax(1).mean(0)
    assert (shares * len(data)).tolist() == pytest.approx(counts, rel=0.02)
    assert (weight != before).any(1).nonzero()[:, 0].tolist() == choices.tokens.tolist()


def test_it_is_left_out_where_it_cannot_work():
    scorer, choices = parts()
    assert balance.suits(scorer, choices, 8) and not balance.suits(scorer, choices, 7)
    assert not balance.suits(*parts("gemma2"), 8)  # which caps its logits
    assert not balance.suits(*parts(words=["aa", "ab", "b"]), 8)
    scorer.head.requires_grad_(False)
    assert not balance.suits(scorer, choices, 8)

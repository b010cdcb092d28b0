"""The stream as a format: the generator, the known answers, and the reference's own arithmetic."""

import hashlib
from fractions import Fraction

import numpy as np
import pytest
import torch

from tests import reference
from tests.helpers import assert_bits
from zogx import cli


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            "243f6a88 85a308d3 13198a2e 03707344",
            "a4093822 299f31d0",
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_the_reference_gives_the_published_philox_answers(counter, key, expected):
    counter, key, expected = ([int(w, 16) for w in t.split()] for t in (counter, key, expected))
    assert reference.philox(counter, key).tolist() == expected


def answer_to(case):
    dtype, count = case["dtype"], case["count"]

    def draw(k):
        address = case["seed"], case["sample"] + k, case["distribution"], case["leaf"]
        return reference.noise(count, *address, case["offset"])

    ones = np.ones(count, reference.compute_type(dtype))
    if "scale" in case:
        result = reference.perturb(ones, case["scale"], draw(0), dtype)
    elif "samples" in case:
        weights = [1 / (k + 3) for k in range(case["samples"])]
        result = reference.accumulate(ones, weights, draw, dtype)
    else:
        result = reference.rounded(draw(0), dtype)
    digest = hashlib.sha256(result.astype("<f8").tobytes()).hexdigest()
    return {**case, "first": result[:2].tolist(), "sha256": digest}


def test_the_known_answers_are_the_references():
    cases = cli.known_answers()
    assert len(cases) >= 36
    assert cases == [answer_to(case) for case in cases]


def test_every_backend_gives_the_known_answers(backend):
    assert cli.count_wrong(backend) == 0


def test_a_wrong_answer_is_noticed(monkeypatch):
    cases = cli.known_answers()
    cases[0]["seed"] += 1
    monkeypatch.setattr(cli, "known_answers", lambda: cases)
    assert cli.count_wrong(torch.device("cpu")) == 1


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_the_references_fma_is_the_nearest_value(kind):
    a, b, c = np.random.default_rng(0).normal(size=(3, 2000)).astype(kind)
    c[:1000] = -(a * b)[:1000]  # where an unfused product would lose everything
    for x, y, z, result in zip(*(v.tolist() for v in (a, b, c)), reference.fma(a, b, c)):
        exact = Fraction(x) * Fraction(y) + Fraction(z)
        near = [result, np.nextafter(result, kind(9)), np.nextafter(result, kind(-9))]
        errors = [abs(Fraction(float(value)) - exact) for value in near]
        assert errors[0] == min(errors)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_reference_rounds_as_torch_does(dtype):
    x = torch.randint(-(2**31), 2**31, (100_000,)).int().view(torch.float32)
    assert_bits(x.to(getattr(torch, dtype)), reference.rounded(x.numpy(), dtype))


def test_the_normal_is_box_muller_within_its_stated_error():
    words = np.random.default_rng(0).integers(0, 2**32, 10**6).astype(np.uint32)
    squared = reference.squared_radius(words).astype(np.float64)
    assert np.abs(squared + 2 * np.log((words % 2**31 | 1) / 2**31)).max() < 3e-5
    radius = np.sqrt(squared) * np.where(words >> 31, -1, 1)
    unit = reference.normal_pairs(words).reshape(-1, 2) / radius[:, None]
    angle = reference.turn(words).astype(np.float64) * np.pi / 2
    assert np.abs(unit - np.stack([np.cos(angle), np.sin(angle)], 1)).max() < 8e-6


def test_the_squared_radius_is_positive_wherever_it_is_small():
    # Below 2**31 - 2**23 it is at least 7e-3, which is far above its error.
    assert reference.squared_radius(np.arange(2**31 - 2**23, 2**31, 64, dtype=np.uint32)).min() > 0
    assert reference.squared_radius(np.array([2**31 - 1], dtype=np.uint32)) > 0


def test_the_normal_reaches_past_six_sigma():
    assert np.abs(reference.normal_pairs(np.arange(64, dtype=np.uint32))).max() > 6.4

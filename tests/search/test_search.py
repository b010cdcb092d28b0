"""Search's ask, tell and state dict, and the pieces of its runs."""

import io

import numpy as np
import pytest
import torch

import zogx
from tests.helpers import assert_bits, randn
from zogx.search.quasi_newton import QuasiNewton
from zogx.search.space import Fold, Space


def rough(x):
    return (x - 0.3).abs().sum(1) + (9 * x).sin().square().sum(1)


def reloaded(search, make):
    torch.save(search.state_dict(), file := io.BytesIO())
    (new := make(seed=99)).load_state_dict(
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    )
    return new


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bounds": ([0.01, -1, -1], 0.2), "log_scale": [0]},
        {"method": "cma", "integer": [1]},
        {"noisy": True},
        {"noisy": True, "population": 4},
        {"method": "snes", "population": 3},
        *({"method": method, "bounds": (-1, 2)} for method in ("lm-ma", "sep-cma", "snes", "pgpe")),
    ],
    ids=str,
)
def test_a_search_that_is_resumed_again_and_again_has_the_same_bits(device, options):
    def make(seed=1):
        start = torch.tensor([0.1, -0.5, 0.1], dtype=torch.float64, device=device)
        return zogx.Search(start, max_evaluations=900, seed=seed, **options)

    whole, parts = make(), make()
    while not whole.done:
        if whole.result.nfev % 3:
            parts.ask()
        parts = reloaded(parts, make)
        assert_bits(points := whole.ask(), parts.ask())
        whole.tell(rough(points))
        parts.tell(rough(points))
    first, second = whole.result, reloaded(parts, make).result
    assert (first.fun, first.nfev, first.message) == (second.fun, 900, second.message)


def test_a_search_that_tries_failing_points_again_resumes_with_the_same_bits():
    def make(seed=1):
        return zogx.Search(torch.ones(2).double(), population=4, max_evaluations=300, seed=seed)

    whole, parts = make(), make()
    while not whole.done:
        parts = reloaded(parts, make)
        assert_bits(points := whole.ask(), parts.ask())
        values = points.norm(dim=1) + 0.01 * torch.randn(len(points))
        values[(values < 0.5) & (torch.rand(len(points)) < 0.85)] = torch.nan
        whole.tell(values)
        parts.tell(values)
    assert repr(whole.result) == repr(parts.result) and whole.state_dict()["state"]["spare"]


def test_a_finished_search_goes_on_with_a_larger_budget():
    first, second = (zogx.Search(torch.ones(4), max_evaluations=n, seed=0) for n in (30, 3000))
    for search in (first, second):
        search.load_state_dict(first.state_dict())
        while not search.done:
            search.tell(rough(search.ask()))
    assert second.result.nfev == 3000 and second.result.fun < first.result.fun
    with pytest.raises(RuntimeError, match="done, since max_evaluations"):
        first.ask()


def test_a_failure_between_ask_and_tell_changes_nothing():
    search = zogx.Search(torch.ones(3), method="cma", seed=0)
    with pytest.raises(RuntimeError, match="needs an ask"):
        search.tell([1.0])
    for _ in range(3):
        points, before = search.ask(), repr(search.state_dict())
        search.ask().zero_()
        for told in ([1.0] * (len(points) + 1), ["high"] * len(points)):
            with pytest.raises((TypeError, ValueError)):
                search.tell(told)
        assert repr(search.state_dict()) == before and torch.equal(search.ask(), points)
        with torch.inference_mode(search.result.nfev > 0 and not search.result.nit):
            search.tell(rough(points))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved | {"format": 3}, "newer release"),
        (lambda saved: {"format": 1}, "is damaged"),
        (lambda saved: [], "pass a Search's own"),
        (lambda _: zogx.Search([0, 1], bounds=(0, 1)).state_dict(), "had another"),
        (lambda _: zogx.Search([0, 0]).state_dict(), "had another x0"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused(change, message):
    search = zogx.Search([0, 1])
    with pytest.raises(ValueError, match=message):
        search.load_state_dict(change(search.state_dict()))


def descent(size):
    space = Space(np.zeros(size), 1.0, None, None, None)
    return QuasiNewton(space, space.start, 0.0, 100)


def test_the_inverse_hessian_is_that_of_bfgs_updates():
    own, s = descent(6), randn((4, 6), "float64")
    y = s @ torch.randn(20, 6).double().T.cov()
    own.state |= {"s": s, "y": y}
    eye = torch.eye(6).double()
    expected = eye * (s.square().sum(1) / (s * y).sum(1)).max()
    for step, change in zip(s, y):
        left = eye - torch.outer(step, change) / (step @ change)
        expected = left @ expected @ left.T + torch.outer(step, step) / (step @ change)
    torch.testing.assert_close(own.times_inverse_hessian(eye), expected)


def test_a_descent_tells_a_rotated_curvature_from_a_diagonal_one():
    own, s, scales = descent(300), randn((20, 300), "float64"), torch.logspace(0, 4, 300).double()
    rotation = torch.linalg.qr(randn((300, 300), "float64")).Q
    for y, expected in ((s * scales, False), (s @ rotation * scales @ rotation.T, True)):
        own.state |= {"s": s, "y": y}
        assert own.is_rotated() == expected


def test_a_large_search_asks_for_few_points_at_a_time_and_keeps_no_matrix():
    search = zogx.Search(torch.ones(300).double(), max_evaluations=6000, seed=0)
    while not search.done:
        points = search.ask()
        assert len(points) <= 64
        search.tell(points.abs().round().sum(1))
    torch.save(search.state_dict(), file := io.BytesIO())
    assert search.result.fun < 250 and len(file.getvalue()) < 8 * 300 * 100


@pytest.mark.parametrize("bounds", [(-1, 2), (-1, None), (None, 2)])
def test_the_fold_is_smooth_covers_the_bounds_and_has_an_inverse(bounds):
    fold = Fold(Space([0.0], 1.0, bounds, None, None))
    x = fold(torch.linspace(-20, 20, 40_001, dtype=torch.float64)[:, None])[:, 0]
    assert x.diff().abs().max() < 1.001e-3 and x.diff(n=2).abs().max() < 2e-6
    for side, found in zip(bounds, x.aminmax()):
        assert side is None or found.item() == pytest.approx(side, abs=1e-6)
    inside = torch.linspace(-1, 2, 301).double()[:, None]
    torch.testing.assert_close(fold(fold.inverse(inside)), inside)

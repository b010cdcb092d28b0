"""Tests on inputs that hypothesis draws. They are kept together so that no other file needs it."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import zogx
from tests import reference
from tests.helpers import METHODS, assert_bits, randn
from tests.kernels.test_noise import check_all
from tests.optim.test_replay import FIXTURE
from tests.optim.test_state import fixture_parameters
from zogx.directions import Options
from zogx.optim.inputs import weigh
from zogx.optim.log import file_header, frame, read_frames

NAN, INF = math.nan, math.inf


@st.composite
def views(draw):
    sizes = st.sampled_from([0, 1, 1, 2, 2, 3, 3, 5, 9, 33, 130, 4100])
    shape = draw(st.lists(sizes, max_size=6).filter(lambda s: np.prod([n + 1 for n in s]) < 40_000))
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in shape]
    order = draw(st.permutations(range(len(shape))))
    return shape, steps, order, draw(st.integers(0, 9)), draw(st.sampled_from(reference.DTYPES))


def build_view(shape, steps, order, shift, dtype, device):
    whole = [size * step for size, step in zip(shape, steps)]
    memory = randn(int(np.prod(whole)) + shift, dtype, device)
    view = memory[shift:].view(whole)[tuple(slice(None, None, step) for step in steps)]
    return view.permute(order)


@settings(max_examples=60)
@given(
    layouts=st.lists(st.tuples(views(), st.integers(0, 2**32 - 1), st.integers(0, 2**55))),
    seed=st.integers(0, 2**64 - 1),
    weights=st.lists(st.floats(-4, 4, width=32), min_size=1, max_size=40),
    distribution=st.sampled_from(reference.DISTRIBUTIONS),
    sample=st.integers(0, 2**32 - 40),
    threads=st.integers(1, 7),
)
def test_any_list_matches_the_reference(
    backend, layouts, seed, weights, distribution, sample, threads
):
    torch.set_num_threads(threads)
    tensors = [build_view(*layout, backend) for layout, _, _ in layouts]
    leaves, offsets = [entry[1] for entry in layouts], [entry[2] for entry in layouts]
    check_all(tensors, seed, weights, distribution, sample, leaves, offsets)


axes = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), max_size=3)


@settings(max_examples=300)
@given(st.lists(st.tuples(axes, st.integers(0, 40)), min_size=1, max_size=3))
def test_overlap_is_refused_exactly_when_elements_meet(layouts):
    memory = torch.arange(200.0)
    out = [memory.as_strided([a[0] for a in v], [a[1] for a in v], at) for v, at in layouts]
    places = [place for view in out for place in view.reshape(-1).tolist()]
    if len(set(places)) < len(places):
        with pytest.raises(ValueError, match="overlaps"):
            zogx.accumulate(out, 1, [1.0])
    else:
        zogx.accumulate(out, 1, [1.0], distribution="rademacher")
        assert (memory != torch.arange(200.0)).sum() == len(places)


def by_scipy(losses, options):
    f = -np.array(losses) if options.maximize else np.array(losses)
    if options.nonfinite == "worst" and np.isfinite(f).any():
        f[~np.isfinite(f)] = f[np.isfinite(f)].max()
    base = [0] if options.method == "forward" else []
    sides = np.arange(len(base), len(f)).reshape(options.num_samples, -1).tolist()
    kept = [k for k, members in enumerate(sides) if np.isfinite(f[base + members]).all()]
    kept = sorted(kept, key=lambda k: f[sides[k]].min())[: options.top]
    weights = np.zeros(options.num_samples)
    if kept:
        at = base + [member for k in kept for member in sides[k]]
        if options.shaping and np.ptp(f[at]) == 0:
            f[at] = 0
        elif options.shaping == "rank":
            f[at] = (stats.rankdata(f[at]) - 1) / (len(at) - 1) - 0.5
        elif options.shaping == "std":
            f[at] = stats.zscore(f[at])
        for k in kept:
            own = f[sides[k]]
            weights[k] = (own[0] - own[1]) / 2 if len(own) == 2 else own[0] - f[base].sum()
    return weights / max(len(kept), 1), len(kept)


@settings(max_examples=300)
@given(st.data())
def test_any_shaping_matches_scipy_and_the_cpus_bits(device, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    count = pick(3, 4, 9)
    options = Options(
        count, pick(*METHODS), "normal", pick(False, True), pick("skip", "worst"),
        pick(None, 2, 3), pick(None, "rank", "std"), None,
    )  # fmt: skip
    loss = st.integers(-9, 9).map(lambda n: n / 7) | st.sampled_from(
        [1.0, 0.0, -0.0, NAN, INF, -INF]
    )
    losses = data.draw(st.lists(loss, min_size=options.members, max_size=options.members))
    on_cpu = torch.tensor(losses, dtype=torch.float64)
    weighed = weigh(on_cpu.to(device), options, INF)
    slopes, kept = weighed.slopes, weighed.kept
    expected, left = by_scipy(losses, options)
    assert slopes.tolist() == pytest.approx(expected, abs=1e-13) and kept == left
    assert torch.equal(slopes.cpu(), weigh(on_cpu, options, INF).slopes)


@pytest.mark.filterwarnings("ignore:.*torn record")
@settings(max_examples=400)
@given(st.data())
def test_fuzzed_logs_replay_or_are_refused(tmp_path, data):
    log = tmp_path / "run.log"
    payloads, content, _ = read_frames(FIXTURE)
    pieces = st.binary(max_size=9) | st.sampled_from(
        [b"-1", b"null", b"[[]]", b"1e999", b"9" * 30, b'""']
    )

    def spliced(text):
        at = data.draw(st.integers(0, len(text)))
        return text[:at] + data.draw(pieces) + text[at + data.draw(st.integers(0, 9)) :]

    if data.draw(st.integers(0, 3)):  # with sound checksums, so that the parser itself is reached
        which, content = data.draw(st.integers(0, len(payloads) - 1)), file_header(1)
        for i, payload in enumerate(payloads):
            content += frame(content, spliced(payload) if i == which else payload)
    else:
        content = spliced(content)
    log.write_bytes(content)
    params = fixture_parameters("cpu")
    try:
        assert 0 <= zogx.replay(params, log) <= 9
    except ValueError:
        assert_bits(params, fixture_parameters("cpu"))
    except RuntimeError as error:
        assert "edited them" in str(error)

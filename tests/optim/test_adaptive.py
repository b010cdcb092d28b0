"""The evolution strategies against their formulas in NumPy, on the same noise."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm
from scipy.stats import rankdata
from torch import nn

import zogx
from tests import reference
from tests.helpers import assert_bits, each_dtype, randn, snapshot
from tests.population.common import one_by_one
from zogx.optim import CMA, LMMA, PGPE, SNES, SepCMA
from zogx.population import inference

KINDS = {
    "PGPE": lambda params, **more: PGPE(params, 0.05, **{"num_samples": 4, **more}),
    "SNES": SNES,
    "SepCMA": SepCMA,
    "LMMA": LMMA,
    "CMA": CMA,
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def shared(losses, by_place):
    """Each member's value, which is the mean over the places that it ties for."""
    first, last = rankdata(losses, "min"), rankdata(losses, "max")
    return np.array([by_place[a - 1 : b].mean() for a, b in zip(first, last)])


class Pgpe:
    def __init__(self, x, sigma):
        self.x, self.sigma, self.v = x, sigma, 0 * x

    def members(self, z):
        return np.stack([self.x + self.sigma * z, self.x - self.sigma * z], 1).reshape(
            -1, z.shape[1]
        )

    def tell(self, z, losses):
        u = 0.5 - (rankdata(losses) - 1) / (len(losses) - 1)
        g = ((u[::2] - u[1::2])[:, None] / 2 * self.sigma * z).mean(0)
        h = ((u[::2] + u[1::2])[:, None] / 2 * self.sigma * (z**2 - 1)).mean(0)
        self.sigma = self.sigma + np.clip(0.1 * h, -0.2 * self.sigma, 0.2 * self.sigma)
        self.v = 0.9 * self.v + 0.05 * g / np.linalg.norm(g)
        self.v *= min(1, 0.1 / np.linalg.norm(self.v))
        self.x = self.x + self.v


class Snes:
    def __init__(self, x, sigma):
        self.x, self.sigma = x, sigma

    def members(self, z):
        return self.x + self.sigma * z

    def tell(self, z, losses):
        count, n = z.shape
        w = np.maximum(0, np.log(count / 2 + 1) - np.log(np.arange(1, count + 1)))
        u = shared(losses, w / w.sum() - 1 / count)
        self.x = self.x + self.sigma * (u @ z)
        self.sigma = self.sigma * np.exp((3 + np.log(n)) / (10 * np.sqrt(n)) * (u @ (z**2 - 1)))


class SepCma(Snes):
    def __init__(self, x, sigma):
        self.x, self.s, self.c, self.p_s, self.p_c, self.t = x, 2.0, (sigma / 2) ** 2, 0, 0, 0
        self.stalls = 0

    @property
    def sigma(self):
        return self.s * np.sqrt(self.c)

    def tell(self, z, losses):
        count, n = z.shape
        w = np.log((count + 1) / 2) - np.log(np.arange(1, count // 2 + 1))
        w, z = w / w.sum(), z[np.argsort(losses)[: count // 2]]
        mu, self.t = 1 / (w @ w), self.t + 1
        c_s = (mu + 2) / (n + mu + 5)
        d_s = 1 + c_s + 2 * max(0, np.sqrt((mu - 1) / (n + 1)) - 1)
        c_1 = 1 / (n + 2 * np.sqrt(n) + mu / n)
        c_mu = min(1 - c_1, (0.25 + mu + 1 / mu - 2) / (n + 4 * np.sqrt(n) + mu / 2))
        c_c = (1 + 1 / n + mu / n) / (np.sqrt(n) + 1 / n + 2 * mu / n)
        chi = np.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n * n))
        y = np.sqrt(self.c) * (w @ z)
        self.x = self.x + self.s * y
        self.p_s = (1 - c_s) * self.p_s + np.sqrt(c_s * (2 - c_s) * mu) * (w @ z)
        length = np.linalg.norm(self.p_s)
        h = int(length / np.sqrt(1 - (1 - c_s) ** (2 * self.t)) < (1.4 + 2 / (n + 1)) * chi)
        self.p_c = (1 - c_c) * self.p_c + h * np.sqrt(c_c * (2 - c_c) * mu) * y
        kept = 1 - c_1 - c_mu + c_1 * (1 - h) * c_c * (2 - c_c)
        self.c = kept * self.c + c_1 * self.p_c**2 + c_mu * self.c * (w @ z**2)
        self.s *= np.exp(c_s / d_s * (length / chi - 1))
        self.stalls += 1 - h


class Lmma:
    """As the paper has it, with each member's d computed and kept."""

    def __init__(self, x, sigma):
        self.x, self.sigma, self.p, self.t = x, sigma, 0 * x, 0
        self.m = np.zeros((4 + int(3 * np.log(len(x))), len(x)))

    def members(self, z):
        n, self.d = max(len(self.x), 2 * len(z)), z.copy()
        for j, vector in enumerate(self.m[: self.t]):
            c = 1 / (1.5**j * n)
            self.d = (1 - c) * self.d + c * np.outer(self.d @ vector, vector)
        return self.x + self.sigma * self.d

    def tell(self, z, losses):
        self.members(z)
        count, n = len(z), max(len(self.x), 2 * len(z))
        w = np.maximum(np.log((count + 1) / 2) - np.log(np.arange(1, count + 1)), 0)
        w = shared(losses, w / w.sum())
        mu, c_s, c_c = 1 / (w @ w), 2 * count / n, count / (4.0 ** np.arange(len(self.m)) * n)
        self.x, self.t = self.x + self.sigma * (w @ self.d), self.t + 1
        self.p = (1 - c_s) * self.p + np.sqrt(mu * c_s * (2 - c_s)) * (w @ z)
        self.m = (1 - c_c)[:, None] * self.m + np.outer(np.sqrt(mu * c_c * (2 - c_c)), w @ z)
        self.sigma = self.sigma * np.exp(c_s / 2 * (self.p @ self.p / len(self.x) - 1))


class Cma:
    """As Akimoto and Hansen have it, with s, D and C apart. C is decomposed at every step."""

    def __init__(self, x, sigma):
        self.x, self.s, self.d, self.c = x, 2.0, sigma / 2, np.eye(len(x))
        self.p_s, self.g_s, self.p, self.g, self.stalls = 0, 0, [0, 0], [0, 0], 0

    @property
    def sigma(self):
        return self.s * self.d

    def members(self, z):
        return self.x + self.sigma * (z @ sqrtm(self.c).real)

    def tell(self, z, losses):
        (count, n), root = z.shape, sqrtm(self.c).real
        raw = np.log((count + 1) / 2) - np.log(np.arange(1, count + 1))
        good, bad = raw.clip(min=0) / raw[raw > 0].sum(), raw.clip(max=0) / -raw[raw < 0].sum()
        mu, mu_bad = 1 / (good @ good), 1 / (bad @ bad)
        c_1 = [1 / (2 * (f / n + 1) * (n + 1) ** 0.75 + mu / 2) for f in (n * (n + 1) / 2, n)]
        c_mu = [min((mu + 1 / mu - 2 + count / (2 * count + 10)) * c, 1 - c) for c in c_1]
        w = good + bad * min(1 + c_1[0] / c_mu[0], 1 + 2 * mu_bad / (mu + 2))
        good, w = shared(losses, good), shared(losses, w)
        c_s, actual = (mu + 2) / (n + mu + 5), 1 / (good @ good)
        d_s = 1 + c_s + 2 * max(0, np.sqrt((mu - 1) / (n + 1)) - 1)
        chi, y = np.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n * n)), self.d * (root @ (good @ z))
        self.x = self.x + self.s * y
        self.p_s = (1 - c_s) * self.p_s + np.sqrt(c_s * (2 - c_s) * actual) * (good @ z)
        self.g_s = (1 - c_s) ** 2 * self.g_s + c_s * (2 - c_s)
        self.s *= np.exp(c_s / d_s * (np.linalg.norm(self.p_s) / chi - np.sqrt(self.g_s)))
        h = int(self.p_s @ self.p_s / self.g_s < (2 + 4 / (n + 1)) * n)
        self.stalls += 1 - h
        z = z * np.where(w < 0, np.sqrt(n) / np.linalg.norm(z, axis=1), 1)[:, None]
        changes = []
        for i in range(2):
            c_c = np.sqrt(mu * c_1[i]) / 2
            self.p[i] = (1 - c_c) * self.p[i] + h * np.sqrt(c_c * (2 - c_c) * actual) * y
            self.g[i] = (1 - c_c) ** 2 * self.g[i] + h * c_c * (2 - c_c)
            v = np.linalg.solve(root, self.p[i] / self.d)
            many = sum(weight * (np.outer(own, own) - np.eye(n)) for weight, own in zip(w, z))
            changes.append(c_1[i] * (np.outer(v, v) - self.g[i] * np.eye(n)) + c_mu[i] * many)
        self.d = self.d * np.exp(changes[1].diagonal() / 2 / max(1, np.linalg.cond(root) - 1))
        alpha = min(1, 0.75 / abs(np.linalg.eigvalsh(changes[0])[0]))
        self.c = root @ (np.eye(n) + alpha * changes[0]) @ root
        deviations = np.sqrt(self.c.diagonal())
        self.d, self.c = self.d * deviations, self.c / np.outer(deviations, deviations)


FORMULAS = {"PGPE": Pgpe, "SNES": Snes, "SepCMA": SepCma, "LMMA": Lmma, "CMA": Cma}


def flat(tensors, start=0):
    return torch.cat([x.detach().flatten(start) for x in tensors], start).double().cpu().numpy()


@each_kind
@pytest.mark.parametrize("distribution", ["normal", "uniform"])
@pytest.mark.parametrize("failures", [None, "skip", "worst"])
def test_each_step_follows_the_formula(backend, kind, distribution, failures):
    a, frozen, b = (nn.Parameter(randn(shape, "float64", backend)) for shape in ((2, 3), 2, 3))
    own = torch.tensor([0.01, 0.02, 0.04], dtype=torch.float64)
    groups = [{"params": [a, frozen.requires_grad_(False)], "sigma": own}, {"params": [b]}]
    keywords = {"distribution": distribution, "nonfinite": failures or "raise", "maximize": True}
    optimizer = KINDS[kind](groups, sigma=0.03, num_samples=37, **keywords)
    formula = FORMULAS[kind](flat([a, b]), np.array([*own, *own, 0.03, 0.03, 0.03]))
    for _ in range(12):
        population = optimizer.ask()
        draw = lambda k, n, leaf: reference.noise(n, population.seed, k, distribution, leaf)  # noqa: B023, E731
        z = np.array([[*draw(k, 6, 0), *draw(k, 3, 2)] for k in range(37)], float)
        members = flat(population.stack()[::2], 1)
        np.testing.assert_allclose(members, formula.members(z), rtol=1e-9)
        losses = members**2 @ np.arange(1, 10)
        losses = losses if kind == "SepCMA" else losses.round(1)  # so that some tie
        told = [None if failures and i == 3 else -loss for i, loss in enumerate(losses)]
        optimizer.tell(told)
        if failures == "worst":
            losses[3] = np.delete(losses, 3).max()
        elif failures:
            direction, dropped = (1, [2, 3]) if kind == "PGPE" else (3, 3)
            z, losses = np.delete(z, direction, 0), np.delete(losses, dropped)
        formula.tell(z, losses)
        np.testing.assert_allclose(flat([a, b]), formula.x, rtol=1e-9)
        sigmas = flat(optimizer.state[p]["sigma"] for p in (a, b))
        np.testing.assert_allclose(sigmas, formula.sigma, rtol=1e-9)
    assert 0 < getattr(formula, "stalls", 1) < 12


@pytest.mark.parametrize("kind", [SNES, SepCMA])
def test_the_default_population_is_the_published_one(kind):
    layer = nn.Linear(19, 1)
    assert len(kind(layer.parameters(), sigma=1).ask()) == 12
    assert len(kind([{"params": layer.parameters()}], sigma=1).ask()) == 12


def problem(kind, device, dtype=torch.float32, **keywords):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(30, 12), nn.Linear(12, 20), nn.LayerNorm(20)).to(
        device, dtype
    )
    tokens = torch.tensor([1, 7, 29], device=device)
    optimizer = KINDS[kind](model.parameters(), **{"sigma": 0.05, "seed": 1, **keywords})
    return model, tokens, optimizer, lambda: model(tokens).float().sin().sum()


def everything(optimizer):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    tensors = (x for p in params for x in optimizer.state[p].values() if torch.is_tensor(x))
    return snapshot([*params, *tensors])


@each_kind
@pytest.mark.parametrize("bounds", [None, (-0.25, torch.tensor(0.5))])
def test_every_way_to_evaluate_gives_the_same_members(device, kind, bounds, monkeypatch):
    monkeypatch.setattr(inference, "TILE_ELEMENTS", {"cpu": 100, "cuda": 100})
    monkeypatch.setattr(inference, "_ROW_COST", 10)
    outputs = []
    for memory in ("copy", "inference"):
        model, tokens, optimizer, _ = problem(kind, device, memory=memory, bounds=bounds)
        for _ in range(3):
            optimizer.tell(torch.arange(len(optimizer.ask())).cos())
        population = optimizer.ask()
        outputs.append(one_by_one(population, lambda _: model(tokens), population.local))  # noqa: B023
    outputs.append(population.call(model, tokens, shared=True))
    with population.members(rows=3):
        outputs.append(model(tokens.repeat(len(population))).view(-1, 3, 20))
    for output in outputs[1:]:
        torch.testing.assert_close(output, outputs[0])
    values = one_by_one(population, lambda _: snapshot(model.parameters()), population.local)
    assert_bits(values, population.stack())


def test_cma_refuses_a_matrix_that_would_not_fit():
    with pytest.raises(ValueError, match=r"n is 5,000.*LMMA"):
        CMA([nn.Parameter(torch.zeros(5000))], sigma=1.0)


@pytest.mark.parametrize("bounds", [None, (-1.0, 1.0)])
def test_cma_solves_a_rotated_ellipsoid_and_keeps_to_its_bounds(device, bounds):
    rotation = torch.linalg.qr(randn((6, 6), "float64", device)).Q
    scales, x = torch.logspace(0, 6, 6).to(rotation), nn.Parameter(torch.zeros(7).to(rotation))
    optimizer = CMA([x], sigma=0.5, seed=0, bounds=bounds)
    for _ in range(400):
        (members,) = optimizer.ask().stack()
        optimizer.tell(
            ((members[:, :6] - 0.5) @ rotation).square() @ scales + (members[:, 6] - 2) ** 2
        )
    assert x.tolist() == pytest.approx([0.5] * 6 + [1 if bounds else 2], abs=1e-4)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "CMA"])
def test_the_threads_change_no_bit(kind):
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        x = nn.Parameter(torch.linspace(-1, 1, 200_003))
        optimizer = KINDS[kind]([x], sigma=0.1, num_samples=6, seed=1)
        for _ in range(3):
            optimizer.tell(optimizer.ask().stack()[0][:, :9].square().sum(1))
        results.append(everything(optimizer))
    assert_bits(*results)


@each_kind
def test_autocast_changes_no_bit(device, kind):
    results = []
    for enabled in (False, True):
        x = nn.Parameter(torch.ones(30, device=device))
        optimizer = KINDS[kind]([x], sigma=0.1, seed=1)
        with torch.autocast(x.device.type, enabled=enabled):
            for _ in range(3):
                members = optimizer.ask().stack()[0]
                optimizer.tell(members[:, 0])
        results.append([members, *everything(optimizer)])
    assert_bits(*results)


@each_kind
@each_dtype
@pytest.mark.parametrize("way", ["state dict", "pickle"])
def test_a_resumed_run_has_the_same_bits(device, kind, dtype, way):
    model, _, optimizer, closure = problem(kind, device, getattr(torch, dtype), bounds=(-1, 1))
    for _ in range(2):
        optimizer.step(closure)
    if way == "pickle":
        resumed = pickle.loads(pickle.dumps(optimizer))
    else:
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        resumed = KINDS[kind](copy.deepcopy(model).parameters(), sigma=9.0, num_samples=2)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for run in (optimizer, resumed) * 2:
        run.tell(run.ask().stack()[1].float().square().sum((1, 2)))
    assert_bits(everything(resumed), everything(optimizer))


@each_kind
@pytest.mark.parametrize("losses", [torch.zeros, torch.randn, None])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_sigma_stays_finite_and_positive(kind, losses):
    x = nn.Parameter(torch.zeros(2))
    optimizer = KINDS[kind]([x], sigma=1.0)
    for _ in range(1500):
        (members,) = optimizer.ask().stack()
        optimizer.tell(losses(len(members)) if losses else members.abs().sum(1))
    sigma = optimizer.state[x]["sigma"]
    assert sigma.isfinite().all() and (sigma > 0).all() and x.isfinite().all()
    if losses is torch.zeros and kind in ("PGPE", "SNES"):
        assert sigma.tolist() == [1, 1] and not x.any()


def test_steps_that_a_half_type_cannot_hold_add_up(device):
    x = nn.Parameter(torch.ones(1, dtype=torch.bfloat16, device=device))
    optimizer = PGPE([x], 2**-11, sigma=0.1, sigma_lr=0, momentum=0, num_samples=1)
    for _ in range(64):
        optimizer.step(lambda: -x)
    assert x.item() == 1 + 64 * 2**-11


@each_kind
def test_a_failed_step_changes_nothing(device, kind):
    _, _, optimizer, _ = problem(kind, device)
    before = everything(optimizer)
    with pytest.raises(ValueError, match="not finite"):
        optimizer.step(lambda: math.nan)
    assert_bits(everything(optimizer), before)


@each_kind
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"log": "file"}, "takes no log"),
        ({"low_rank": 1}, "takes no low_rank"),
        ({"method": "forward"}, "takes no method"),
        ({"shaping": "std"}, "takes no shaping"),
        ({"top": 1}, "takes no top"),
        ({"sigmas": 1}, "unexpected keyword argument 'sigmas'"),
        ({"distribution": "rademacher"}, "cannot adapt sigma"),
        ({"sigma": torch.tensor([1.0, 0.0])}, "finite and above 0"),
        ({"sigma": torch.ones(5)}, r"shape \[5\], which does not broadcast"),
        ({"num_samples": 0}, "num_samples is 0"),
    ],
)
def test_what_makes_no_sense_is_refused(kind, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        problem(kind, "cpu", **keywords)


@pytest.mark.parametrize("first", [1.0, torch.ones(2)], ids=["number", "tensor"])
def test_sigma_is_changed_in_the_state_and_not_in_the_group(first):
    x = nn.Parameter(torch.zeros(2))
    optimizer = SNES([x], sigma=first, seed=1)
    optimizer.param_groups[0]["sigma"] = 2.0
    with pytest.raises(ValueError, match=r"state\[p\]\['sigma'\]"):
        optimizer.ask()
    optimizer.param_groups[0]["sigma"] = first
    optimizer.state[x]["sigma"].mul_(2)
    population = optimizer.ask()
    assert_bits(population.stack()[0][1], 2 * zogx.noise(x, population.seed, sample=1))
    with pytest.raises(TypeError, match="adapts sigma itself"):
        zogx.optim.SigmaScheduler(optimizer, lambda step: 1)


def test_sigma_may_be_a_number_of_numpys_and_be_replaced_by_a_number():
    x = nn.Parameter(torch.zeros(2))
    optimizer = SNES([x], sigma=np.float32(0.5))
    optimizer.state[x]["sigma"] = 0.25
    optimizer.ask()
    assert optimizer.state[x]["sigma"].tolist() == [0.25, 0.25]


@pytest.mark.parametrize("how", ["replaced", "data", "in place"])
def test_a_sigma_that_is_written_before_tell_is_the_one_that_adapts(how):
    params = [nn.Parameter(torch.ones(2)) for _ in range(2)]
    optimizer = SNES(params, sigma=1.0, seed=0)
    members = len(optimizer.ask())
    if how == "replaced":
        optimizer.state[params[1]]["sigma"] = torch.full((2,), 100.0)
    elif how == "data":
        optimizer.state[params[1]]["sigma"].data = torch.full((2,), 100.0)
    else:
        optimizer.state[params[1]]["sigma"].copy_(100 * params[1])
    optimizer.state_dict()
    optimizer.tell(torch.arange(members))
    first, second = (optimizer.state[param]["sigma"] for param in params)
    assert (first < 2).all() and (second > 50).all() and (second != 100).all()


@each_kind
def test_parameters_of_several_dtypes_resume_to_the_same_bits(device, kind):
    def start():
        dtypes = torch.bfloat16, torch.float64, torch.float32, torch.float16
        params = [nn.Parameter(torch.ones(2, 2, dtype=dtype, device=device)) for dtype in dtypes]
        return params, KINDS[kind](params, sigma=0.1, seed=1, bounds=(0.75, 2))

    def train(params, optimizer):
        for _ in range(15):
            optimizer.step(lambda: sum(param.double().square().sum() for param in params))

    (params, optimizer), (copies, resumed) = start(), start()
    train(params, optimizer)
    assert all(0.75 <= param.min() < 1 for param in params)
    for param, other in zip(params, copies):
        other.data.copy_(param)
    resumed.load_state_dict(optimizer.state_dict())
    train(params, optimizer), train(copies, resumed)
    assert_bits(everything(resumed), everything(optimizer))


def test_pgpe_moves_each_group_at_its_rate_and_leaves_one_at_rate_0():
    params = [nn.Parameter(torch.zeros(3)) for _ in range(3)]
    groups = [{"params": [param], "lr": lr} for param, lr in zip(params, (0.0, 0.1, 10.0))]
    optimizer = PGPE(groups, 1.0, sigma=0.1, num_samples=4, seed=0)
    optimizer.step(lambda: sum(params).sum())
    assert not params[0].any()
    assert math.hypot(params[1].norm().item() / 0.1, params[2].norm().item() / 10) <= 1
    assert params[1].norm() < 0.1 < params[2].norm()


@pytest.mark.parametrize("saved", [lambda optimizer: optimizer, SNES.state_dict])
def test_a_pickle_holds_each_sigma_once(saved):
    optimizer = SNES([nn.Parameter(torch.zeros(1000)) for _ in range(50)], sigma=1.0)
    assert len(pickle.dumps(saved(optimizer))) < 3 * 4 * 50_000


@pytest.mark.parametrize("kind", [SNES, SepCMA])
def test_a_step_that_would_overflow_float16_is_refused(kind):
    x = nn.Parameter(torch.full((4,), -60_000.0, dtype=torch.float16))
    optimizer = kind([x], sigma=250.0, seed=0, nonfinite="worst")
    with pytest.raises(ValueError, match="float16 parameter past"):
        for _ in range(1000):
            before = everything(optimizer)
            optimizer.step(lambda: x.float().sum())
    assert x.isfinite().all()
    assert_bits(everything(optimizer), before)


ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(256, 256)))[0]


def cigar(x):
    y = x @ ROTATION
    return y[:, 0] ** 2 + 1e6 * (y[:, 1:] ** 2).sum(1)


def rosenbrock(x):
    return (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(1)


@pytest.mark.parametrize("function", [cigar, rosenbrock])
def test_lmma_follows_the_reference_in_256_dimensions(function):
    x, formula = nn.Parameter(torch.full((256,), 2.0).double()), Lmma(np.full(256, 2.0), 1.0)
    optimizer, first = LMMA([x], sigma=1.0, seed=0), function(formula.x[None])
    for _ in range(100):
        population = optimizer.ask()
        z = np.array([reference.noise(256, population.seed, k) for k in range(20)], float)
        formula.tell(z, function(formula.members(z)))
        optimizer.tell(function(population.stack()[0].numpy()))
    np.testing.assert_allclose(flat([x]), formula.x, rtol=1e-7, atol=1e-9)
    assert function(formula.x[None]) < first / 2


def test_lmma_takes_a_group_after_loading_a_run_that_began_smaller():
    def parts():
        return [torch.nn.Parameter(torch.ones(size)) for size in (2, 500, 3)]

    (a, b, c), (x, y, z) = parts(), parts()
    whole = LMMA([a], sigma=0.5, seed=0)
    whole.add_param_group({"params": [b]})
    resumed = LMMA([{"params": [x]}, {"params": [y]}], sigma=0.5)
    resumed.load_state_dict(whole.state_dict())
    assert resumed.defaults["learnt"] == whole.defaults["learnt"] == 6
    whole.add_param_group({"params": [c]}), resumed.add_param_group({"params": [z]})
    torch.testing.assert_close(resumed.ask().stack(), whole.ask().stack(), rtol=0, atol=0)

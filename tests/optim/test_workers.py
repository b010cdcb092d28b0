"""Real processes on loopback. Each rank runs every scenario, and the tests read what it saved."""

import datetime
import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zogx
from tests.helpers import ROOT, assert_bits, snapshot
from tests.optim.common import dropout_model, parameters, train
from zogx.optim import LMMA, PGPE, SGD, SNES, Adam, SepCMA, ZeroOrder

SETTINGS = {
    "8 pairs": {"num_samples": 8},
    "uneven": {"num_samples": 6, "method": "forward", "shaping": "rank", "top": 4, "low_rank": 1},
    "fewer than ranks": {"method": "naive", "memory": "inference"},
    "PGPE": {"kind": partial(PGPE, lr=0.05), "num_samples": 4, "bounds": (-0.4, 0.4)},
    "SNES": {"kind": SNES, "memory": "inference"},
    "SepCMA": {"kind": SepCMA},
    "LMMA": {"kind": LMMA},
    "ZeroOrder": {"kind": lambda params, **more: ZeroOrder(torch.optim.AdamW(params), **more)},
}


def trained(settings, device, group=None, seed=3):
    model, closure = dropout_model(device)
    settings = {"sigma": 0.1, "seed": seed, "process_group": group, **settings}
    optimizer = settings.pop("kind", partial(Adam, lr=0.05))(model.parameters(), **settings)
    means = [optimizer.step(closure) for _ in range(3)]
    train(optimizer, [0])
    return [*snapshot(model.parameters()), *means]


def error_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def scenarios(rank, device, folder):
    world = dist.group.WORLD
    results = {name: trained(s, device, world, 3 + rank) for name, s in SETTINGS.items()}
    results["alone"] = trained({}, device, seed=3 + rank)

    def fresh(**keywords):
        torch.manual_seed(0)
        params = parameters(device, "float64")
        torch.manual_seed(rank)
        return params, SGD(
            params,
            **{"lr": 0.1, "sigma": 0.1, "num_samples": 3, "process_group": world, **keywords},
        )

    params, optimizer = fresh(parallel="data", seed=1)
    draws = []
    optimizer.step(
        lambda: draws.append(torch.rand(()).item()) or (rank + 1) * params[0].square().sum()
    )
    results["data"] = snapshot(params), draws

    params, optimizer = fresh(log=folder / "log")
    sent, all_gather = [], dist.all_gather
    results["closure"] = error_of(
        lambda: optimizer.step(lambda: params[0].sum() * (1 / (rank != 1)))
    )
    optimizer.ask()
    results["tell"] = error_of(
        lambda: optimizer.tell([1.0] * (len(optimizer.ask().local) + (rank == 1)))
    )
    dist.all_gather = lambda out, own, group: sent.append(own.nbytes) or all_gather(out, own, group)
    optimizer.step(params[0].sum)
    dist.all_gather = all_gather
    results["repeated"] = snapshot(params), sent
    results["log"] = error_of(lambda: fresh(log=folder / "log")[1].step(lambda: 1.0))
    params, optimizer = fresh(log=folder / "missing/log")
    results["unwritable"] = error_of(lambda: optimizer.step(params[0].sum)), snapshot(params)

    params, optimizer = fresh()
    params[1].data[0] += rank == 1
    results["weights"] = error_of(optimizer.ask)
    results["settings"] = error_of(fresh(num_samples=1 + (rank == 1))[1].ask)
    results["lr"] = error_of(lambda: fresh(lr=0.1 * (1 + rank))[1].step(lambda: 1.0))

    params, optimizer = fresh(momentum=0.5)
    with mock.patch("torch.zeros", side_effect=MemoryError) if rank == 1 else nullcontext():
        results["moments"] = error_of(lambda: optimizer.step(params[0].sum))
    optimizer.param_groups[0]["sigma"] = -1 if rank == 1 else 0.1
    results["ask"] = error_of(lambda: optimizer.step(params[0].sum))

    params, optimizer = fresh(seed=1)

    def generation(slip=lambda: None):
        population = optimizer.ask()
        with population.member(0):
            slip()
        optimizer.tell([float(i) for i in population.local])

    results["slips"] = []
    for _ in range(2):  # before the ranks have compared their settings, and after
        for slip in (lambda: optimizer.tell([]), lambda: optimizer.step(None)):
            results["slips"].append(error_of(slip if rank == 1 else generation))
        generation()
    results["member"] = error_of(lambda: generation(lambda: 1 / (rank != 1)))
    generation()
    results["after slips"] = snapshot(params)
    saved = optimizer.state_dict()
    saved["zogx"]["options"]["num_samples"] = 20
    for name, change in (
        ("loaded", lambda: optimizer.load_state_dict(saved)),
        ("added", lambda: optimizer.add_param_group({"params": torch.ones(2)})),
    ):
        if rank == 1:
            change()
        results[name] = error_of(generation)
        if rank != 1:
            change()
        results[name, "by all"] = error_of(generation)

    from torch.distributed.tensor import distribute_module, init_device_mesh

    sharded = distribute_module(torch.nn.Linear(2, 2), init_device_mesh("cpu", (world.size(),)))
    results["dtensor"] = error_of(lambda: SGD(sharded.parameters(), 0.1, sigma=0.1))
    return results


def work(rank, size, device, folder):
    store, timeout = f"file://{folder}/store", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, size, rank)
    torch.save(scenarios(rank, device, Path(folder)), f"{folder}/{rank}")
    dist.destroy_process_group()


_RUNS = {}


@pytest.fixture(params=[2, pytest.param(3, marks=pytest.mark.slow)])
def ranks(request, device, tmp_path):
    size = request.param
    if (size, device) not in _RUNS:
        calls = (f"work({rank}, {size}, '{device}', {str(tmp_path)!r})" for rank in range(size))
        loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        workers = [
            subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import work; {call}"],
                cwd=ROOT,
                env=os.environ | loopback,
            )
            for call in calls
        ]
        assert [worker.wait(300) for worker in workers] == [0] * size
        _RUNS[size, device] = [
            {**torch.load(tmp_path / str(rank)), "folder": tmp_path} for rank in range(size)
        ]
    return _RUNS[size, device]


@pytest.mark.parametrize("name", SETTINGS)
def test_splitting_the_members_gives_the_bits_of_one_process(ranks, device, name):
    expected = trained(SETTINGS[name], device)
    for rank in ranks:
        assert_bits(rank[name], expected)


def test_without_a_group_ranks_stay_apart(ranks, device):
    assert_bits(ranks[1]["alone"], trained({}, device, seed=4))


def test_data_parallel_ranks_average_their_losses(ranks, device):
    params, mean_factor = parameters(device, "float64"), (len(ranks) + 1) / 2
    SGD(params, 0.1, sigma=0.1, num_samples=3, seed=1).step(
        lambda: mean_factor * params[0].square().sum()
    )
    for rank in ranks:
        assert_bits(rank["data"][0], ranks[0]["data"][0])
        torch.testing.assert_close(rank["data"][0], params)
        assert rank["data"][1] == rank["data"][1][:1] * 6
    assert len({rank["data"][1][0] for rank in ranks}) == len(ranks)


def test_one_ranks_error_is_everyones_and_the_step_can_be_repeated(ranks, device):
    assert ranks[1]["closure"].startswith("ZeroDivisionError")
    assert ranks[1]["tell"].startswith("ValueError: tell() needs")
    assert ranks[0]["log"].startswith("FileExistsError")
    assert ranks[0]["unwritable"][0].startswith("FileNotFoundError")
    for rank in ranks[::2]:
        assert "rank(s) [1]" in rank["moments"] and "failed on rank(s) [1]" in rank["ask"]
        assert "failed on rank(s) [1]" in rank["closure"] and "rank(s) [1]" in rank["tell"]
    for rank in ranks[1:]:
        assert "failed on rank(s) [0]" in rank["log"] and "rank(s) [0]" in rank["unwritable"][0]
    params = parameters(device, "float64")
    for rank in ranks:
        assert_bits(rank["unwritable"][1], params)
    assert zogx.replay(params, ranks[0]["folder"] / "log") == 1
    for rank in ranks:
        assert_bits(rank["repeated"][0], params)


def test_a_slip_on_one_rank_is_an_error_on_all_and_the_run_goes_on(ranks, device):
    assert [error[:4] for error in ranks[1]["slips"]] == ["Runt", "Type"] * 2
    assert ranks[1]["member"].startswith("ZeroDivisionError")
    for rank in ranks[::2]:
        assert all("failed on rank(s) [1]" in error for error in (*rank["slips"], rank["member"]))
    params = parameters(device, "float64")
    optimizer = SGD(params, 0.1, sigma=0.1, num_samples=3, seed=1)
    for _ in range(3):
        optimizer.tell([float(i) for i in optimizer.ask().local])
    for rank in ranks:
        assert_bits(rank["after slips"], params)


@pytest.mark.parametrize("change", ["loaded", "added"])
def test_a_change_on_one_rank_is_an_error_on_all_until_all_have_made_it(ranks, change):
    for rank in ranks:
        assert "only rank(s) [1] have called" in rank[change] and rank[change, "by all"] is None


def test_only_losses_and_a_status_travel(ranks):
    for rank in ranks:
        assert rank["repeated"][1] == [8 * (6 // len(ranks) + 1), 8]  # the second is for the log


def test_differences_are_noticed_by_all(ranks):
    for rank in ranks:
        assert "the weights of rank(s) [1] differ" in rank["weights"]
        assert "the settings of rank(s) [1] differ" in rank["settings"]
        assert "parameter groups of rank(s) [1" in rank["lr"]
        assert "pass process_group" in rank["dtensor"]


@pytest.fixture
def nccl(cuda, tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_nccl_uses_the_gpu_of_the_parameters(nccl):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather:
        found = trained(SETTINGS["uneven"], last, nccl)
    assert {call.args[1].device for call in all_gather.call_args_list} == {last}
    assert_bits(found, trained(SETTINGS["uneven"], last))


def test_nccl_serves_parameters_on_the_cpu(nccl):
    assert_bits(trained({}, "cpu", nccl), trained({}, "cpu"))


class OnGpu3(torch.nn.Parameter):
    device, is_cuda = torch.device("cuda:3"), True


class SentError(Exception):
    pass


@pytest.mark.parametrize(("bound", "expected"), [(None, "cuda:3"), ("cuda:2", "cuda:2")])
def test_a_group_without_a_cpu_backend_ignores_the_current_gpu(bound, expected, monkeypatch):
    def send(tensor, device, **_):
        raise SentError(torch.device(device))

    group = mock.Mock(dist.ProcessGroup, bound_device_id=bound and torch.device(bound))
    params = [torch.nn.Parameter(torch.ones(1)), OnGpu3(torch.ones(1), requires_grad=False)]
    monkeypatch.setattr(dist, "get_backend_config", lambda _: "cuda:nccl")
    monkeypatch.setattr(torch.Tensor, "to", send)
    with pytest.raises(SentError, match=expected):
        SGD(params, 0.1, sigma=0.1, process_group=group)

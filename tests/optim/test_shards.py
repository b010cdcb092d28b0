"""FSDP2 on real processes over gloo. Each rank runs every scenario, and saves what it found."""

import datetime
import os
import signal
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zogx
from tests.helpers import assert_bits, snapshot, torchrun
from tests.optim.test_workers import error_of
from zogx.optim import SGD, SNES, Adam, ZeroOrder

pytestmark = pytest.mark.slow
TOKENS = torch.arange(7)
KINDS = {
    "sgd": partial(SGD, lr=0.002, weight_decay=0.1, distribution="rademacher"),
    "momentum, low rank 1": partial(SGD, lr=0.002, momentum=0.9, low_rank=1, num_samples=3),
    "adam, low rank 3": partial(Adam, lr=0.002, low_rank=3, method="forward", num_samples=2),
    "adam, bounds": partial(Adam, lr=0.002, bounds=(-0.4, 0.4)),
    "zero order": lambda params, **more: ZeroOrder(torch.optim.AdamW(params, 0.05), **more),
}
CASES = [(k, d, m) for k in KINDS for d in ("float32", "bfloat16") for m in ("copy", "inference")]
LAYOUTS = "hsdp", "kept", "grouped", "lora", "ignored", "mixed precision"


class Model(nn.Module):
    """No size divides by 2 or 3 but one, the gate leaves ranks empty, and the head is tied."""

    def __init__(self, dtype="float32"):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(7, 5), nn.Linear(5, 7, bias=False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(5, 11), nn.Tanh(), nn.Linear(11, 5)) for _ in range(3)
        )
        self.gate, self.head.weight = nn.Linear(5, 1), self.table.weight
        self.blocks[1][0].bias.requires_grad_(False)
        self.to(getattr(torch, dtype))

    def forward(self, tokens):
        x = self.table(tokens)
        for block in (*self.blocks, self.blocks[0]):
            x = x + block(x)
        return nn.functional.cross_entropy(self.head(x * self.gate(x)).float(), tokens)


def built(dtype="float32", layout=None, shard=True):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, options = Model(dtype), {}
    if layout == "lora":
        import peft

        peft.inject_adapter_in_model(
            peft.LoraConfig(r=2, target_modules=["blocks.0.0", "blocks.2.2"]), model
        )
    if not shard:
        return model
    shape = {"hsdp": (dist.get_world_size(), 1)}.get(layout, (dist.get_world_size(),))
    names = ("replicas", "shards")[-len(shape) :]
    options["mesh"] = dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)
    if layout == "kept":
        options["reshard_after_forward"] = False
    if layout == "mixed precision":
        options["mp_policy"] = MixedPrecisionPolicy(torch.float64)
    if layout == "bf16 passes":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16)
    blocks = list(model.blocks)
    for unit in [blocks[0], blocks[1:]] if layout == "grouped" else blocks:
        fully_shard(unit, **options)
    ignored = set(model.gate.parameters()) if layout == "ignored" else None
    return fully_shard(model, ignored_params=ignored, **options)


def together(**more):
    return {"process_group": dist.group.WORLD, "parallel": "data", **more}


def whole(model):
    for module in model.modules():
        getattr(module, "reshard", int)()
    return [getattr(p, "full_tensor", p.clone)().detach() for p in model.parameters()]


def rounded_loss(model):
    """Twice, so that a kept gather serves again. Its mean over 2 or 3 ranks does not round."""
    model(TOKENS)
    return (model(TOKENS).double() * 2**20).round() * 6


def small_loss(model):
    return rounded_loss(model) / 2**22


def trained(model, optimizer, steps=3):
    """The passes outside of a step leave the root gathered."""
    found = []
    for _ in range(steps):
        with torch.no_grad():
            found.append(model(TOKENS))
        found.append(optimizer.step(lambda: small_loss(model)))
    with torch.no_grad():
        population, losses = optimizer.ask(), []
        for i in population.local:
            with population.member(i):
                losses.append(small_loss(model))
        model(TOKENS)
        optimizer.tell(losses)
        return [*found, model(TOKENS), *whole(model)]


def run(kind, dtype="float32", memory="copy", layout=None, shard=True, **more):
    model = built(dtype, layout, shard)
    more = together(memory=memory, **more) if shard else more
    return trained(model, KINDS[kind](model.parameters(), sigma=0.1, seed=5, **more))


def noises(tensors):
    drawn = zogx.noise(tensors, 1, sample=2, offsets=[3] * len(tensors))
    moved = zogx.perturb(tensors, 1, 0.5)
    zogx.perturb(moved, 2, 0.25, out=moved, distribution="uniform")
    return [*drawn, *zogx.accumulate(moved, 3, [0.5, -1.0], leaves=range(9, 9 + len(tensors)))]


def checkpoint(model, optimizer, folder, load):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    (dcp.load if load else dcp.save)(state, checkpoint_id=folder)
    if load:
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


def resumed(kind, folder, shard=True, saves=False):
    model = built(shard=shard)
    more = together() if shard else {}
    optimizer = KINDS[kind](model.parameters(), sigma=0.1, seed=5 if saves else 6, **more)
    if saves:
        trained(model, optimizer, 1)
    checkpoint(model, optimizer, folder / kind, load=not saves)
    return trained(model, optimizer, 1)


def failures(rank, memory, log):
    model, found = built(), {}
    optimizer = SGD(
        model.parameters(), 0.002, sigma=0.1, seed=5, **together(memory=memory, log=log)
    )
    for name, at in (("first", 0), ("after a pass", 1), ("next member", 2), ("last", 3)):
        points = iter(range(9))

        def closure(at=at, points=points):
            1 / (next(points) != at or rank != 1)
            loss = model(TOKENS)
            1 / (next(points) != at or rank != 1)
            return loss

        found[name] = error_of(partial(optimizer.step, closure))

    def by_members():
        population = optimizer.ask()
        for i in population.local:
            with population.member(i):
                model(TOKENS) * (1 / (rank != 1))

    found["member"] = error_of(by_members)
    found["uneven"] = error_of(
        lambda: optimizer.step(lambda: sum(model(TOKENS) for _ in range(1 + rank)))
    )
    with mock.patch.object(model.blocks[1][1], "forward", side_effect=KeyError):
        found["all, inside a pass"] = error_of(lambda: optimizer.step(lambda: model(TOKENS)))
    return found, trained(model, optimizer)


def refusals():
    from torch.distributed.tensor import Shard, distribute_tensor

    model = built()
    params = list(model.parameters())
    sgd = partial(SGD, lr=0.1, sigma=0.1)
    population = sgd(params, **together()).ask()
    columns = distribute_tensor(torch.ones(6, 6), params[0].device_mesh, [Shard(1)])
    actions = {
        "pass process_group": lambda: sgd(params),
        "pass parallel='data'": lambda: sgd(params, process_group=dist.group.WORLD),
        "unevenly": lambda: sgd(
            params, **together(parallel="members", memory="inference", method="naive")
        ),
        "SNES does not work": lambda: SNES(params, sigma=0.1, **together()),
        "members() does not work": lambda: population.members().__enter__(),
        "stack() does not work": population.stack,
        "placement Shard(dim=1)": lambda: sgd([nn.Parameter(columns)], **together()),
        "Shard(dim=1)": lambda: zogx.noise(columns, 0),
        "shard both alike": lambda: zogx.perturb(params[0], 0, 1.0, out=torch.ones(7, 5)),
        "give numbers": lambda: sgd(params[:1], bounds=(torch.zeros(5), 1), **together()),
        "call model.reshard()": lambda: (model(TOKENS), sgd(model.parameters(), **together())),
    }
    return {message: error_of(action) for message, action in actions.items()}


def by_a_registered_method(rank, memory):
    """FSDP2 gathers for it without the module's hooks, and the closure has bound it beforehand."""
    model = built()
    model.score = model.forward
    dist.fsdp.register_fsdp_forward_method(model, "score")
    optimizer = KINDS["sgd"](model.parameters(), sigma=0.1, seed=5, **together(memory=memory))
    error = error_of(lambda: optimizer.step(lambda: 1 / (rank != 1) * model.score(TOKENS)))
    for _ in range(2):
        optimizer.step(partial(small_loss, model.score))
    return error, whole(model)


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return " ".join(str(warning.message) for warning in caught)


def computing_in_bf16(memory):
    model = built(layout="bf16 passes")
    model.gate.bias.detach().to_local().fill_(100)
    make = partial(SGD, model.parameters(), 0.1, sigma=1e-5, **together(memory=memory))
    warned = warnings_of(lambda: make().ask())
    groups = zogx.calibrate(model, lambda: model(TOKENS), steps=9, seed=0)
    return warned, {group["kind"]: group["sigma"] for group in groups}


def edited_on_rank_1(rank, log):
    model = built()
    optimizer = KINDS["sgd"](model.parameters(), sigma=0.1, seed=5, **together(log=log))
    optimizer.step(lambda: model(TOKENS))
    model.table.weight.detach().to_local().add_(rank == 1)
    return warnings_of(lambda: optimizer.step(lambda: model(TOKENS)))


def scenarios(rank, folder):
    size = dist.get_world_size()
    found = {case: run(*case) for case in CASES}
    found |= {(x, m): run("sgd", "float32", m, x) for x in LAYOUTS for m in ("copy", "inference")}
    found["members"] = run("momentum, low rank 1", memory="inference", parallel="members")
    found["noise"] = [x.full_tensor() for x in noises([p.detach() for p in built().parameters()])]
    for kind in ("adam, low rank 3", "zero order"):
        found["resumed", kind] = resumed(kind, folder, saves=size == 2)
    for memory in ("copy", "inference"):
        found["failures", memory] = failures(rank, memory, folder / f"{size}-{memory}.log")
        found["method", memory] = by_a_registered_method(rank, memory)
        found["bf16 passes", memory] = computing_in_bf16(memory)
    found["edited"] = edited_on_rank_1(rank, folder / f"{size}-edited.log")
    found["refusals"] = refusals()

    model = built("bfloat16")
    make = partial(KINDS["adam, low rank 3"], sigma=0.1, **together(log=folder / f"{size}.log"))
    trained(model, optimizer := make(model.parameters()))
    state = optimizer.state_dict()
    found["moments"] = state["state"][0]["exp_avg"].to_local().shape
    (optimizer := make(model.parameters())).load_state_dict(state)
    trained(model, optimizer)
    found["logged"] = whole(model)
    dist.barrier()
    zogx.replay((model := built("bfloat16")).parameters(), folder / f"{size}.log")
    found["replayed"] = whole(model)

    model = built()
    groups = zogx.calibrate(model, lambda: model(TOKENS), steps=9, seed=0)
    found["rates"] = [group["lr"] for group in groups]

    optimizer = KINDS["sgd"]((model := built()).parameters(), sigma=0.1, seed=5, **together())
    model(TOKENS), model.reshard(), model.unshard(async_op=True)
    found["under way"] = optimizer.step(lambda: rounded_loss(model))

    model = built(layout="hsdp")
    model.gate.bias.detach().to_local().add_(rank)
    found["replicas"] = error_of(SGD(model.parameters(), 0.1, sigma=0.1, **together()).ask)
    return found


def killed_while_saving(rank, folder):
    model = built()
    optimizer = KINDS["adam, bounds"](model.parameters(), sigma=0.1, seed=5, **together())
    trained(model, optimizer, 1)
    checkpoint(model, optimizer, folder / "adam, bounds", load=False)
    trained(model, optimizer, 1)
    with mock.patch("os.fsync", lambda _: rank == 1 and os.kill(os.getpid(), signal.SIGKILL)):
        checkpoint(model, optimizer, folder / "next", load=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shards")


@pytest.fixture(scope="module")
def runs(folder):
    for size in (2, 3):  # the second resumes the first's checkpoints
        torchrun(size, "-m", __name__, "scenarios", folder)
    return [torch.load(path) for path in sorted(folder.glob("*.pt"))]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_losses_and_weights_are_those_of_one_unsharded_process(runs, case):
    expected = run(*case, shard=False)
    assert len(runs) == 5 and not torch.equal(expected[-1], Model(case[1]).gate.bias)
    for rank in runs:
        assert_bits(rank[case], expected)


@pytest.mark.parametrize("memory", ["copy", "inference"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_layouts(runs, layout, memory):
    expected = run("sgd", layout=layout, shard=False)
    for rank in runs:
        if layout == "mixed precision":  # which computes in fp64
            torch.testing.assert_close(rank[layout, memory], expected, atol=1e-3, rtol=1e-3)
        else:
            assert_bits(rank[layout, memory], expected)


def test_ranks_may_split_the_members(runs):
    for rank in runs:
        assert_bits(rank["members"], run("momentum, low rank 1", shard=False))


def test_noise_and_calibration_are_those_of_whole_tensors(runs):
    model = Model()
    groups = zogx.calibrate(model, lambda: model(TOKENS), steps=9, seed=0)
    for rank in runs:
        assert_bits(rank["noise"], noises(snapshot(model.parameters())))
        assert rank["rates"] == [group["lr"] for group in groups]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", ["adam, low rank 3", "zero order"])
def test_a_checkpoint_of_two_ranks_resumes_on_three_and_on_one(runs, folder, kind):
    alone = resumed(kind, folder, shard=False)
    for rank in runs:
        assert_bits(rank["resumed", kind], alone)


def test_moments_are_sharded_and_the_log_replays_with_and_without_shards(runs, folder):
    assert [rank["moments"][0] for rank in runs] == [4, 3, 3, 3, 1]
    for size, rank in ((2, runs[1]), (3, runs[4])):
        params = list(Model("bfloat16").parameters())
        assert zogx.replay(params, folder / f"{size}.log") == 8
        assert_bits(params, rank["logged"])
        assert_bits(params, rank["replayed"])


@pytest.mark.parametrize("memory", ["copy", "inference"])
def test_an_error_on_one_rank_is_an_error_on_all_and_changes_nothing(runs, memory):
    model = Model()
    expected = trained(model, SGD(model.parameters(), 0.002, sigma=0.1, seed=5))
    for number, rank in zip((0, 1, 0, 1, 2), runs):
        errors, after = rank["failures", memory]
        assert "numbers of forward passes" in errors["uneven"] or "step counts" in errors["uneven"]
        assert errors["all, inside a pass"].startswith("KeyError")
        for name in ("first", "after a pass", "next member", "last", "member"):
            assert ("ZeroDivision" if number == 1 else "failed on rank(s) [1]") in errors[name]
        assert_bits(after, expected)


@pytest.mark.parametrize("memory", ["copy", "inference"])
def test_a_registered_forward_method_counts_as_a_pass(runs, memory):
    model = Model()
    optimizer = KINDS["sgd"](model.parameters(), sigma=0.1, seed=5)
    for _ in range(2):
        optimizer.step(partial(small_loss, model))
    for number, rank in zip((0, 1, 0, 1, 2), runs):
        error, weights = rank["method", memory]
        assert ("ZeroDivision" if number == 1 else "failed on rank(s) [1]") in error
        assert_bits(weights, whole(model))


@pytest.mark.parametrize("memory", ["copy", "inference"])
def test_sigma_is_held_against_the_dtype_of_mixed_precision(runs, memory):
    for rank in runs:
        warned, sigmas = rank["bf16 passes", memory]
        assert "resolution of these torch.bfloat16" in warned
        assert sigmas["gate.bias"] >= 100 * torch.finfo(torch.bfloat16).eps


def test_the_log_notices_an_edit_of_another_ranks_shard(runs, folder):
    assert "edited the parameters" in runs[0]["edited"]
    with pytest.raises(RuntimeError, match="edited them"):
        zogx.replay(Model().parameters(), folder / "2-edited.log")


def test_a_gather_that_is_under_way_does_not_hide_a_member(runs):
    model = Model()
    mean = KINDS["sgd"](model.parameters(), sigma=0.1, seed=5).step(lambda: rounded_loss(model))
    assert [rank["under way"] for rank in runs] == [mean] * 5


def test_what_cannot_work_is_refused(runs):
    for rank in runs:
        assert [(k, error) for k, error in rank["refusals"].items() if k not in str(error)] == []
        assert "the weights of rank(s) [1" in rank["replicas"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_killed_rank_leaves_the_last_checkpoint_whole(tmp_path):
    assert torchrun(2, "-m", __name__, "killed_while_saving", tmp_path, check=False).returncode
    assert list(tmp_path.glob("next/*.distcp")) and not (tmp_path / "next/.metadata").exists()
    found = resumed("adam, bounds", tmp_path, shard=False)
    assert_bits(found, resumed("adam, bounds", tmp_path / "alone", shard=False, saves=True))


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=90))
    out, rank = Path(sys.argv[2]), dist.get_rank()
    torch.save(globals()[sys.argv[1]](rank, out), out / f"{dist.get_world_size()}-{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()

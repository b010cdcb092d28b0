"""The benchmark when contenders fail, and its reading of Nsight Compute's output."""

import itertools
import json
import re
import sys
import types
import weakref

import pytest
import torch

import zogx
from bench import __main__ as command_line
from bench import instructions, llama, report
from bench.harness import Case, Config, Shared
from bench.results import rows
from tests.helpers import SIGMAS

CPU = Config(torch.device("cpu"), scale=1, rounds=3)


def idle(config):
    return lambda: None


def out_of_memory(config):
    raise torch.OutOfMemoryError("no room\nand much advice")


def failing_later(config):
    calls = itertools.count(-4)
    return lambda: 1 / next(calls)


@pytest.fixture
def run_cases(monkeypatch, tmp_path):
    def run(*cases, flags=()):
        subject = types.SimpleNamespace(cases=lambda gpu: cases)
        monkeypatch.setattr(command_line, "SUBJECTS", [subject])
        monkeypatch.setattr(sys, "argv", ["bench", "--quick", "--out", str(tmp_path), *flags])
        command_line.main()

    return run


def saved(folder):
    cases = json.loads((folder / "bench.json").read_text())["cases"]
    return {case["name"]: case["contenders"] for case in cases}


def test_a_failing_peer_is_recorded_and_stops_nothing(run_cases, tmp_path):
    run_cases(Case("a", idle, {"large": out_of_memory, "later": failing_later, "sound": idle}))
    contenders = saved(tmp_path)["a"]
    assert contenders["large"] == {"failed": "OutOfMemoryError: no room"}
    assert contenders["later"]["failed"] == "ZeroDivisionError: division by zero"
    assert set(contenders["later"]) == {"failed", "first"}
    assert "ratio" in contenders["sound"]


def test_a_run_ends_with_one_table_of_the_headlines(run_cases, tmp_path, capsys):
    (first, label), (second, _), *_ = report.HEADLINES.items()
    cases = Case(second, idle, {"large": out_of_memory}), Case("other", idle, {"sound": idle})
    run_cases(*cases, Case(first, idle, {"sound": idle, "second": idle}))
    *_, blank, _, _, won, failed = capsys.readouterr().out.splitlines()
    won, failed = ([cell.strip() for cell in row.split("|")[1:-1]] for row in (won, failed))
    ratio = saved(tmp_path)[first]["sound"]["ratio"]["median"]
    assert (blank, won[0], won[2], failed[2:]) == ("", label, "sound", ["large", "failed", ""])
    assert float(won[4]) == pytest.approx(ratio, rel=0.005)


def test_headlines_runs_no_other_case(run_cases, tmp_path):
    name = next(iter(report.HEADLINES))
    run_cases(*(Case(x, idle, {"sound": idle}) for x in ("other", name)), flags=["--headlines"])
    assert list(saved(tmp_path)) == [name]


def test_each_headline_is_a_case_with_a_peer():
    cases = [case for subject in command_line.SUBJECTS for case in subject.cases(False)]
    assert set(report.HEADLINES) <= {case.name for case in cases if case.peers}


def test_a_failure_of_zogx_is_the_exit_status_after_all_cases(run_cases, tmp_path):
    with pytest.raises(SystemExit, match=r"zogx failed in: a$"):
        run_cases(Case("a", failing_later, {"sound": idle}), Case("b", idle, {"sound": idle}))
    assert "ratio" in saved(tmp_path)["b"]["sound"]


def test_an_interrupted_run_leaves_the_finished_cases(run_cases, tmp_path):
    def interrupted(config):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_cases(Case("a", idle, {}), Case("b", interrupted, {}))
    assert list(saved(tmp_path)) == ["a"]


def test_what_is_shared_is_built_once_and_freed_after_its_last_case(run_cases):
    built = []

    def build(config):
        built.append(weakref.ref(model := torch.nn.Identity()))
        return model

    def afterwards(config):
        assert [model() for model in built] == [None]
        return idle(config)

    shared = Shared(build)
    sharing = [Case(name, idle, {"peer": idle}, shared=shared) for name in "ab"]
    run_cases(*sharing, Case("c", afterwards, {}))


def test_a_language_models_loss_has_to_be_finite():
    model = Shared(lambda _: types.SimpleNamespace(config=types.SimpleNamespace(vocab_size=9)))
    run = llama.on_model(lambda *_: lambda: torch.tensor(torch.nan), model, 4)(CPU)
    with pytest.raises(FloatingPointError):
        run()


def ncu_rows(workload, warp_instructions, registers):
    launch = (
        f'"0","7","python3","7  ""<default domain>:workload_{workload}_:none:none"" ","k(a, b)"'
    )
    return [
        f'{launch},"Command line profiler metrics","{metric}","{unit}","{value:,}"'
        for metric, unit, value in (
            ("gpu__time_duration.sum", "ns", 150_000),
            ("launch__registers_per_thread", "register/thread", registers),
            ("smsp__inst_executed.sum", "inst", warp_instructions),
        )
    ]


def count_with(tmp_path, lines, status=0):
    (tmp_path / "output").write_text("\n".join(["==PROF== Connected to process 7", *lines, ""]))
    ncu = tmp_path / "ncu"
    ncu.write_text(f"#!/bin/sh\ncat '{tmp_path}/output'\nexit {status}\n")
    ncu.chmod(0o755)
    return instructions.count(str(ncu), CPU)


def test_all_launches_of_a_workload_count(tmp_path, capsys):
    lines = []
    for number, workload in enumerate(instructions.workloads()):
        warps = workload.units // 32
        lines += ncu_rows(number, 30 * warps, 64) + ncu_rows(number, 10 * warps, 32)
    assert count_with(tmp_path, lines)
    table = capsys.readouterr().out
    assert re.search(r"normal, bf16 +40.00  launches 2, registers 64, 300 us, target 60 met", table)
    assert "target 35 MISSED" in table and lines[0] in table
    assert not count_with(tmp_path, lines, status=1)
    assert not count_with(tmp_path, lines[6:])


def test_forbidden_counters_are_no_failure(tmp_path, capsys):
    assert count_with(tmp_path, ["==ERROR== ERR_NVGPUCTRPERM - no permission"], status=1)
    assert "nothing was counted" in capsys.readouterr().out


@pytest.mark.parametrize("batch", [1, 64])
def test_the_exact_gradient_of_the_ranks_is_what_many_directions_give(batch):
    x, cotangent = torch.randn(batch, 8, requires_grad=True), torch.randn(batch, 8)
    count = 4000
    settings = {"sigma": rows.SIGMA, "scalar_output": False, "batch_dims": 1, "chunk_size": 1000}
    estimated = zogx.zero_order(method="antithetic", num_samples=count, **settings)(rows.ranks)
    found, exact = (
        torch.autograd.grad(f(x), x, cotangent)[0] for f in (estimated, rows.smoothed_ranks)
    )
    noise = torch.randn(count, batch, 8) * rows.SIGMA
    slopes = ((rows.ranks(x + noise) - rows.ranks(x - noise)) * cotangent).sum(2) / (2 * rows.SIGMA)
    error = (slopes[..., None] * noise / rows.SIGMA).std(0) / count**0.5
    assert ((found - exact).abs() < SIGMAS * error).all()

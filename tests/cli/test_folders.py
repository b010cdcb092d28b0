"""Run folders: their lock, a kill at any moment, and damage."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny
from tests.helpers import ROOT
from tests.language.common import assert_one_line, finetune, metrics, write, zogx
from zogx.cli import runs

ROWS = [{"text": f"{i}{'xo'[i % 2] * 3}", "label": ("bad", "good")[i % 2]} for i in range(40)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A function that runs the command, and the folder of a run that it has finished."""
    folder = tmp_path_factory.mktemp("run")
    base, data = tiny.folder(folder / "base", layers=1), write(folder / "data.jsonl", ROWS)

    def run(out, *more):
        return finetune(base, out, "--data", data, "--steps", 10, "--batch", 4, *more)

    assert run(folder / "whole") == 0
    return run, folder / "whole"


HOLDER = """
import sys, time
from pathlib import Path
from zogx.cli import runs
with runs.locked(Path(sys.argv[1])):
    print("locked", flush=True)
    time.sleep(600)
"""


def test_a_second_run_is_refused_until_the_first_is_killed(finished, tmp_path, capsys):
    command = [sys.executable, "-c", HOLDER, tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as holder:
        try:
            holder.stdout.readline()
            assert_one_line(finished[0](tmp_path / "out"), capsys, "another run is using")
            status = zogx("control", "swingup", "--out", tmp_path / "out")
            assert_one_line(status, capsys, "another run is using")
        finally:
            holder.kill()
    with runs.locked(tmp_path / "out"):
        assert not list((tmp_path / "out").iterdir())


@pytest.mark.slow
def test_after_a_kill_at_any_write_the_same_command_ends_as_a_whole_run(
    finished, tmp_path, monkeypatch
):
    def keeping_a_copy(plain):
        def run(*args, **keywords):
            if out.exists() and len(copies) < 100 and not copying:
                copying.append(1)
                copies.append(shutil.copytree(out, tmp_path / str(len(copies))))
                copying.clear()
            return plain(*args, **keywords)

        return run

    (run, whole), out, copies, copying = finished, tmp_path / "out", [], []
    with monkeypatch.context() as patch:
        for owner, name in ((os, "replace"), (Path, "rename")):
            patch.setattr(owner, name, keeping_a_copy(getattr(owner, name)))
        assert run(out) == 0
    assert len(copies) > 15 and any(not (copy / "model").exists() for copy in copies[6:])
    for copy in copies:
        assert run(copy) == 0
        assert metrics(copy) == metrics(whole), copy
        for name in ("model/model.safetensors", "checkpoint-10/model.safetensors"):
            assert (copy / name).read_bytes() == (whole / name).read_bytes()


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero(path):
    data = path.read_bytes()
    path.write_bytes(data[:-500] + bytes(400) + data[-100:])


NAMES = "model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"


@pytest.mark.parametrize("damage", [cut, zero, Path.unlink])
def test_a_damaged_file_is_named(finished, tmp_path, capsys, damage):
    for number, name in enumerate(
        [*(f"checkpoint-10/{n}" for n in NAMES), "model/model.safetensors"]
    ):
        damage((out := shutil.copytree(finished[1], tmp_path / str(number))) / name)
        assert_one_line(finished[0](out, "--resume", "--steps", 15), capsys, out / name)


def test_a_copy_with_other_times_is_as_finished_as_its_metrics_say(finished, tmp_path, capsys):
    out = shutil.copytree(finished[1], tmp_path / "out")
    os.utime(out / "curve.png", (0, 0))
    assert_one_line(finished[0](out), capsys, "holds a run already")
    earlier = metrics(out) | {"curve": metrics(out)["curve"][:-1]}
    (out / "metrics.json").write_text(json.dumps(earlier))
    assert finished[0](out) == 0 and metrics(out) == metrics(finished[1])


def test_a_finished_run_without_its_model_is_not_called_whole(finished, tmp_path, capsys):
    shutil.rmtree((out := shutil.copytree(finished[1], tmp_path / "out")) / "model")
    assert_one_line(finished[0](out, "--resume"), capsys, out / "model", "is missing")


@pytest.mark.parametrize("words", [("bag", "goof"), ("negative", "positive")])
def test_a_resume_on_other_labels_is_refused(finished, tmp_path, capsys, words):
    rows = [{**row, "label": words[i % 2]} for i, row in enumerate(ROWS)]
    out, data = (
        shutil.copytree(finished[1], tmp_path / "out"),
        write(tmp_path / "other.jsonl", rows),
    )
    assert_one_line(finished[0](out, "--resume", "--data", data), capsys, "the data has changed")


def test_all_files_follow_the_umask(finished):
    os.umask(umask := os.umask(0))
    modes = {path.stat().st_mode & 0o777 for path in finished[1].rglob("*") if path.is_file()}
    assert modes == {0o666 & ~umask}


@pytest.mark.parametrize("below", ["", "below"])
def test_a_file_is_no_folder(finished, tmp_path, capsys, below):
    assert_one_line(
        finished[0](write(tmp_path / "file", "a") / below), capsys, "cannot be a folder"
    )


def test_a_rate_beyond_any_dtype_is_one_line(finished, tmp_path, capsys):
    with pytest.raises(SystemExit) as caught:
        finished[0](tmp_path / "out", "--lr", "1e40")
    assert_one_line(caught.value.code, capsys, "--lr: is 1e40")


def too_few_tokens(folder):
    model = tiny.model()
    model.resize_token_embeddings(30)
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: cut(folder / "model.safetensors"), "cannot be loaded"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (too_few_tokens, "the model has only 30"),
    ],
)
def test_a_broken_model_is_one_line(tmp_path, capsys, damage, words):
    damage(base := tiny.folder(tmp_path / "base", "gpt2", layers=1))
    data = write(tmp_path / "data.jsonl", [{"question": f"{i}?", "answer": "a"} for i in range(9)])
    assert_one_line(finetune(base, tmp_path / "a/out", "--data", data), capsys, words)
    assert not (tmp_path / "a").exists()


def test_long_work_shows_its_progress(finished, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(runs, "_SECONDS_BETWEEN_LINES", 0)
    assert finished[0](tmp_path / "out", "--method", "noise", "--steps", 2) == 0
    said = capsys.readouterr().out
    for words in (
        "rows: 40 of 40",
        "calibrating",
        "first step: 30",
        "step: 2 of 2",
        "rows: 4 of 4",
    ):
        assert words in said


@pytest.mark.slow
def test_lines_reach_a_pipe_before_the_error_that_follows_them(tmp_path):
    data, environment = write(tmp_path / "data.jsonl", ROWS[:1] * 2), dict(os.environ)
    environment.pop("PYTHONUNBUFFERED", None)
    command = [sys.executable, "-m", "zogx", "finetune", "--device", "cpu", "--data", data]
    command += ["--model", tiny.folder(tmp_path / "base"), "--out", tmp_path / "out"]
    said = subprocess.run(
        command, stdout=-1, stderr=-2, text=True, cwd=ROOT, env=environment
    ).stdout
    assert "task: to choose" in said and said.splitlines()[-1].startswith("zogx: the label column")


def test_a_run_of_release_0_2_whose_rows_differ_measures_its_baseline_again(
    tmp_path, monkeypatch, capsys
):
    shutil.copytree(ROOT / "tests/fixtures/0.1.0/finetune", tmp_path, dirs_exist_ok=True)
    run = shutil.copytree(ROOT / "tests/fixtures/0.2.0/finetune/stopped", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    best, record = (
        (run / "model/model.safetensors").read_bytes(),
        json.loads((run / "run.json").read_text()),
    )
    damaged = shutil.copytree(run, tmp_path / "damaged") / "checkpoint-5/optimizer.pt"
    cut(damaged)
    assert_one_line(zogx("finetune", "--out", tmp_path / "damaged", "--resume"), capsys, damaged)
    (run / "run.json").write_text(json.dumps({**record, "rows": [1, 2]}))
    assert zogx("finetune", "--out", run, "--resume") == 0
    assert "the baseline is measured again" in capsys.readouterr().out
    assert [point["step"] for point in metrics(run)["curve"]] == [0, 5, 10]
    assert (run / "model-earlier-1/model.safetensors").read_bytes() == best

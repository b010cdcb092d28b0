"""Writes tests/fixtures/VERSION for a new release: python -m tests.record_release

Each run is stored halfway, beside what it went on to give. The tests named test_released* read it.
"""

import contextlib
import copy
import io
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file
from torch.distributed import checkpoint

import zogx
from tests import released_0_3 as runs
from tests import released_0_4
from tests.helpers import ROOT
from tests.language import common
from tests.released_0_2 import SAVED_AT, STEPS, start, train
from zogx.language import finetune

FIXTURES = ROOT / "tests/fixtures"
REWARD = "def f(completion_ids): return [sum(ids) % 7 for ids in completion_ids]"


def optimizers(folder):
    states, pickles = {}, {}
    for name in runs.RUNS:
        log = {"log": folder / "adam.log"} if name == "adam" else {}
        params, optimizer = start(name, runs.RUNS, seed=1, **log)
        train(optimizer, 0, SAVED_AT)
        states[name] = copy.deepcopy({"params": params, "optimizer": optimizer.state_dict()})
        if name == "sgd":
            checkpoint.save({"optimizer": optimizer}, checkpoint_id="sgd.distcp")
            shutil.move("sgd.distcp", folder)
        train(optimizer, SAVED_AT, STEPS)
        states[name]["final params"] = params
        train(pickles.setdefault(name, start(name, runs.RUNS, seed=1)[1]), 0, SAVED_AT)
    torch.save(states, folder / "optimizers.pt")
    torch.save(pickles, folder / "optimizers.pickle.pt")


def searches(folder):
    states, pickles = {}, {}
    for name, (_, rounds) in runs.SEARCHES.items():
        runs.searched(search := runs.search(name), rounds)
        result, pickles[name] = search.result, copy.deepcopy(search)
        states[name] = {"fun": result.fun, "nfev": result.nfev, "x": result.x}
        states[name]["state"] = copy.deepcopy(search.state_dict())
        states[name]["later points"] = runs.searched(search, 3)
    torch.save(states, folder / "searches.pt")
    torch.save(pickles, folder / "searches.pickle.pt")


def guided(folder):
    model, optimizer = runs.guided()
    runs.train_guided(model, optimizer, 0, 5)
    saved = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    runs.train_guided(model, optimizer, 5, 12)
    torch.save(saved | {"final model": model.state_dict()}, folder / "guided.pt")


def rollouts(folder):
    rollouts = runs.rollouts(policy := runs.Reader(2, 2))
    runs.generation((policy, rollouts))
    observation = rollouts.record(1).observations
    observation = {key: steps[0] for key, steps in observation.items()} | {"side": torch.ones(5)}
    saved = {"policy": policy.state_dict(), "rollouts": rollouts.state_dict()}
    saved |= {"steps": rollouts.steps, "observation": observation}
    torch.save(saved | {"action": rollouts.export().act(observation)}, folder / "rollouts.pt")

    export = released_0_4.export()
    saved = {"state": export.state_dict(), "action": export.act(released_0_4.READING)}
    torch.save(saved, folder / "export.pt")


def pickles(folder):
    folder.mkdir()
    for name, (make, use) in released_0_4.PICKLED.items():
        use(value := make())
        if name == "gymnasium":  # or the pickle would need this very version of Gymnasium
            value[1].close()
        torch.save(value, file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        torch.save({"value": saved, "result": use(value)}, folder / f"{name}.pt")


def command(*words, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as said:
        assert common.zogx(*words) == status
    return said.getvalue()


def keep(name, folder):
    shutil.copytree(name, folder / name, ignore=shutil.ignore_patterns(".lock", "curve.png"))


def control(folder):
    for name, env, observation in (
        ("pendulum", "Pendulum-v1", np.float32([0.6, 0.8, -1])),
        ("cartpole", "CartPole-v1", np.float32([0.1, -0.2, 0.05, 0.3])),
        ("swingup", "swingup", torch.tensor([0.1, -0.2, 0.6, 0.8, 1.0])),
    ):
        flags = "--hidden", 3, "--pairs", 2, "--max-steps", 40, "--episodes", 1, "--steps", 500
        command("control", env, *flags, "--out", name)
        keep(name, folder)
        action = torch.load(f"{name}/policy.pt", weights_only=False).act(observation)
        command("control", "--out", name, "--resume", "--steps", 1000)
        saved = torch.load(f"{name}/checkpoint.pt")
        later = {"steps": 1000, "curve": saved["curve"], "policy": saved["policy"]}
        later |= {"observation": observation, "action": action}
        (folder / f"{name}-resumed.json").write_text(
            json.dumps(later, default=lambda x: x.tolist())
        )


def language(folder):
    def stop(self, *args, plain=finetune.Watcher.on_save, **keywords):
        plain(self, *args, **keywords)
        raise KeyboardInterrupt

    shutil.copytree(FIXTURES / "0.1.0/finetune/base", "base")
    folder.mkdir()
    for name in ("labels.csv", "prompts.jsonl"):
        shutil.copy(shutil.copy(FIXTURES / "0.3.0/finetune" / name, name), folder)
    Path("score.py").write_text(REWARD)
    reward = "--reward", "score.py:f"
    rewarded = "--max-new-tokens", 3, "--pairs", 8, "--anchor", 0.01, "--template", "{prompt}"
    for name, data, again, flags in (
        ("stopped", "labels.csv", (), ()),
        ("lora", "labels.csv", (), ("--lora", 2)),
        ("rewarded", "prompts.jsonl", reward, rewarded),
    ):
        flags = "--model", "base", "--data", data, "--steps", 10, "--batch", 4, *again, *flags
        with mock.patch.object(finetune.Watcher, "on_save", stop):
            command("finetune", *flags, "--out", name, status=130)
        keep(name, folder)
        evaluated = json.loads(command("evaluate", name, "--data", data, *again))
        command("finetune", "--out", name, "--resume", *again)
        later = {key: common.metrics(Path(name))[key] for key in ("curve", "best_step")}
        if again:
            weights = load_file(f"{name}/checkpoint-10/model.safetensors")
            later["weights"] = weights["transformer.h.0.mlp.c_fc.weight"].flatten().tolist()
        later |= {"data": data, "evaluated": evaluated}
        (folder / f"{name}-resumed.json").write_text(json.dumps(later))


if __name__ == "__main__":
    (release := FIXTURES / zogx.__version__).mkdir()  # it fails if that release has been recorded
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for record in (optimizers, searches, guided, rollouts):
            record(release)
        pickles(release / "pickles")
        control(release / "control")
        language(release / "finetune")

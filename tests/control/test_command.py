"""`zogx control`."""

import collections
import json
import shutil
import sys

import numpy as np
import pytest
import torch

from tests.helpers import ROOT, SIGMAS, assert_bits, python, torchrun
from tests.released import FOLDER
from zogx.cli import main
from zogx.control import Rollouts
from zogx.control.kernel.program import Program

gym = pytest.importorskip("gymnasium")
RELEASED = ROOT / "tests/fixtures/0.2.0/control"
SMALL = "Pendulum-v1", "--hidden", 4, "--pairs", 2


def control(*arguments):
    return main(["control", "--device", "cpu", *map(str, arguments)])


def saved(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current one, with the user's environments in myenvs.py."""
    shutil.copy(ROOT / "tests/control/envs.py", tmp_path / "myenvs.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "myenvs", raising=False)
    return tmp_path


@pytest.mark.parametrize("algorithm", ["ars", "openes", "pgpe", "snes", "cma"])
def test_a_resumed_run_ends_as_a_whole_one(tmp_path, algorithm):
    options = *SMALL, "--algorithm", algorithm, "--halve-at", 1000
    assert control(*options, "--steps", 2400, "--out", tmp_path / "whole") == 0
    assert control(*options, "--steps", 800, "--out", tmp_path / "parts") == 0
    assert control(SMALL[0], "--steps", 2400, "--out", tmp_path / "parts", "--resume") == 0
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert_bits(saved(parts)["policy"], saved(whole)["policy"])
    assert saved(parts)["curve"] == saved(whole)["curve"] and metrics(parts) == metrics(whole)
    assert metrics(whole)["evaluations"] == 2400 and (whole / "curve.png").exists()
    assert metrics(whole)["before"]["return"] != metrics(whole)["after"]["return"]


@pytest.mark.slow
def test_a_saved_policy_plays_and_is_filmed(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    control("CartPole-v1", "--steps", 500, "--out", tmp_path)
    capsys.readouterr()
    assert control("--out", tmp_path, "--play", "--video", tmp_path / "a.mp4") == 0
    assert f"return: {metrics(tmp_path)['after']['return']:.1f}" in capsys.readouterr().out
    assert (tmp_path / "a.mp4").read_bytes()[4:8] == b"ftyp"
    code = "import sys, torch; sys.modules['zogx'] = None\n"
    code += "print(torch.load('policy.pt', weights_only=False)(torch.eye(4)).tolist())"
    printed = python("-c", code, cwd=tmp_path).stdout
    matrix, bias = saved(tmp_path)["best"]["policy"]
    assert json.loads(printed) == (matrix + bias).tolist()


def test_a_new_run_keeps_the_earlier_checkpoint(tmp_path):
    for seed in (1, 2):
        control(*SMALL, "--steps", 1, "--seed", seed, "--out", tmp_path)
    assert torch.load(tmp_path / "checkpoint-1.pt")["settings"]["seed"] == 1
    names = "checkpoint{}.pt", "policy{}.pt", "metrics{}.json", "curve{}.png"
    expected = {name.format(number) for name in names for number in ("", "-1")}
    assert {path.name for path in tmp_path.iterdir()} == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Nothing-v0"], "`Nothing` doesn't exist"),
        (["not an id"], "not an id"),
        (["Pendulum-v1", "--resume", "--out", "empty"], "there is no checkpoint in empty"),
        (["Pendulum-v1", "--resume", "--out", "torn"], "is damaged"),
        (
            ["Pendulum-v1", "--resume", "--hidden", 9],
            "--hidden is [9], but this run began with [8]",
        ),
        (["CartPole-v1", "--play"], "another environment"),
        (["Pendulum-v1", "--video", "a.mp4"], "add --play"),
        (["Pendulum-v1", "--onnx", "a.onnx"], "add --play"),
        (["Pendulum-v1", "--hidden", 0], "--hidden is [0]"),
        (["Pendulum-v1", "--sigma", -1], "sigma is -1"),
        (["Pendulum-v1", "--algorithm", "snes", "--top", 2], "takes no top"),
        (["Pendulum-v1", "--device", "abacus"], "--device abacus"),
        ([], "name an environment"),
        (["--play"], "does not name its environment"),
        (["Pendulum-v1", "--env-kwargs", "g=3"], "give a JSON object"),
        (["Pendulum-v1", "--env-kwargs", '{"gravity": 3}'], "'gravity'"),
        (["CliffWalking-v1", "--pairs", 1], "--max-steps"),
        (["absent.py:env"], "there is no file"),
        (["myenvs.py"], "myenvs.py:NAME"),
        (["myenvs.py:number"], "gives 3; it must be"),
        (["myenvs.py:broken"], "myenvs.py, line"),
        (["myenvs.py:instance", "--env-kwargs", '{"best": 1}'], "needs a function or a class"),
        (["myenvs.py:any_width"], "actions=1"),
        (["myenvs.py:Const", "--env-kwargs", '{"fails": 1}'], "not finite"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(folder, tmp_path, capsys, arguments, message):
    (tmp_path / "torn").mkdir()
    (tmp_path / "torn/checkpoint.pt").write_bytes(b"PK")
    shutil.copy(FOLDER / "control-checkpoint.pt", "checkpoint.pt")
    before = sorted(tmp_path.rglob("*"))
    assert control("--out", ".", *arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and sorted(tmp_path.rglob("*")) == before


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    assert control("CartPole-v1") == 1
    assert "pip install 'zogx[control]'" in capsys.readouterr().err


def test_a_checkpoint_of_the_example_of_0_1_resumes(tmp_path):
    shutil.copy(FOLDER / "control-checkpoint.pt", tmp_path / "checkpoint.pt")
    before = saved(tmp_path)
    options = "--hidden", 8, "--normalize", "--pairs", 4, "--top", 3, "--seed", 5, "--steps", 4800
    assert control("Pendulum-v1", *options, "--resume", "--out", tmp_path) == 0
    after = saved(tmp_path)
    assert after["curve"][:2] == before["curve"] and after["optimizer"]["zogx"]["step"] == 3
    assert after["curve"][2] == pytest.approx(
        (4800, -1168.7334110738716)
    )  # as release 0.1 goes on from there


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ars", "snes"])
def test_cartpole_is_solved_with_the_same_bits_under_torchrun(tmp_path, algorithm):
    arguments = "-m", "zogx", "control", "CartPole-v1", "--device", "cpu", "--no-normalize"
    arguments += "--algorithm", algorithm, "--out"
    python(*arguments, tmp_path / "1")
    assert metrics(tmp_path / "1")["after"]["return"] == 500
    torchrun(2, *arguments, tmp_path / "2")
    found = ([saved(tmp_path / n)[name] for name in ("policy", "rollouts", "best")] for n in "12")
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_checkpoint_of_the_example_of_0_1_plays(tmp_path, capsys):
    shutil.copy(FOLDER / "control-checkpoint.pt", tmp_path / "checkpoint.pt")
    assert control("Pendulum-v1", "--play", "--out", tmp_path) == 0
    assert "held-out return" in capsys.readouterr().out


def test_ctrl_c_names_resume_which_ends_as_a_whole_run(tmp_path, monkeypatch, capsys):
    def interrupted(self, population, play=Rollouts.__call__):
        returns = play(self, population)
        if self.steps > 800:
            raise KeyboardInterrupt
        return returns

    options = *SMALL, "--steps", 1600, "--out"
    with monkeypatch.context() as patch:
        patch.setattr("zogx.control.command._SECONDS_BETWEEN_CHECKPOINTS", -1)
        patch.setattr(Rollouts, "__call__", interrupted)
        assert control(*options, tmp_path / "parts") == 130
    assert "add --resume" in capsys.readouterr().err
    assert control("CartPole-v1", "--out", tmp_path / "parts", "--resume") == 1
    assert "is for Pendulum-v1" in capsys.readouterr().err
    control(*options, tmp_path / "parts", "--resume"), control(*options, tmp_path / "whole")
    assert_bits(*(saved(tmp_path / name)["policy"] for name in ("parts", "whole")))


def test_an_earlier_runs_folder_that_cannot_be_written_is_one_line(tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise PermissionError("read-only")

    (tmp_path / "checkpoint.pt").touch()
    monkeypatch.setattr("pathlib.Path.rename", refuse)
    assert control(*SMALL, "--out", tmp_path) == 1
    assert "change --out" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("name", ["pendulum", "lake", "cartpole", "cliff"])
def test_a_run_of_release_0_2_goes_on_as_it_would_have(tmp_path, name):
    shutil.copytree(RELEASED / name, tmp_path, dirs_exist_ok=True)
    expected = json.loads((RELEASED / f"{name}-resumed.json").read_text())
    assert control("--out", tmp_path, "--play") == 0
    assert control("--out", tmp_path, "--resume", "--steps", expected["steps"]) == 0
    np.testing.assert_allclose(saved(tmp_path)["curve"], expected["curve"], rtol=1e-4)
    for weight, released in zip(saved(tmp_path)["policy"], expected["policy"], strict=True):
        np.testing.assert_allclose(weight, released, atol=1e-3)


def test_a_policy_of_release_0_2_is_exported_as_that_release_did(tmp_path):
    shutil.copytree(RELEASED / "lake", tmp_path, dirs_exist_ok=True)
    assert control("--out", tmp_path, "--resume") == 0
    folders = tmp_path, RELEASED / "lake"
    policies = (torch.load(folder / "policy.pt", weights_only=False) for folder in folders)
    torch.testing.assert_close(*(policy(torch.eye(16)) for policy in policies))


@pytest.mark.parametrize("damage", ["policy", "ars"])
def test_a_damaged_checkpoint_is_refused(tmp_path, capsys, damage):
    control("CartPole-v1", "--steps", 100, "--out", tmp_path)
    old = saved(tmp_path)["policy"][0].numpy().tobytes() if damage == "policy" else b"ars"
    path, new = tmp_path / "checkpoint.pt", bytes(len(old)) if damage == "policy" else b"arr"
    path.write_bytes(path.read_bytes().replace(old, new))
    for flag in ("--play", "--resume"):
        capsys.readouterr()
        assert control("--out", tmp_path, flag) == 1 and "is damaged" in capsys.readouterr().err


def test_play_takes_its_own_episodes_and_seed_and_names_the_file_it_needs(tmp_path, capsys):
    def played(*flags):
        capsys.readouterr(), control("--out", tmp_path, "--play", *flags)
        return "".join(capsys.readouterr())

    control(*SMALL, "--steps", 1, "--out", tmp_path)
    assert f"{metrics(tmp_path)['after']['return']:.1f} (" in played()
    assert "3 episodes" in played("--episodes", 3) != played("--episodes", 3, "--seed", 3)
    (tmp_path / "checkpoint.pt").unlink()
    assert "needs the run's checkpoint.pt" in played()


def test_the_best_policy_is_kept_and_chosen_on_other_episodes(tmp_path, monkeypatch):
    numbers, play = collections.defaultdict(set), Rollouts.play

    def recording(self, episodes, first):
        numbers[sys._getframe(2).f_code.co_name] |= set(range(first, first + episodes))
        return play(self, episodes, first)

    monkeypatch.setattr(Rollouts, "play", recording)
    options = "CartPole-v1", "--max-steps", 100, "--out", tmp_path
    control(*options, "--steps", 10_000)
    good = saved(tmp_path)
    torch.save({**good, "policy": [-x for x in good["policy"]]}, tmp_path / "checkpoint.pt")
    first = metrics(tmp_path)
    control(*options, "--steps", 13_000, "--resume", "--lr", 0)
    assert saved(tmp_path)["curve"][-1][1] < first["after"]["return"] / 2
    assert (metrics(tmp_path)["after"], metrics(tmp_path)["best_at"]) == (
        first["after"],
        first["best_at"],
    )
    assert numbers["better"] and numbers["reported"].isdisjoint(numbers["better"])
    assert set(numbers) == {"better", "reported"}


def test_a_noisy_return_is_reported_with_its_error_and_the_export_earns_it(tmp_path):
    control("Blackjack-v1", "--steps", 50, "--out", tmp_path)
    after, policy = (
        metrics(tmp_path)["after"],
        torch.load(tmp_path / "policy.pt", weights_only=False),
    )
    env, returns = gym.make("Blackjack-v1"), []
    for seed in range(1000):
        (observation, _), done = env.reset(seed=seed), False
        while not done:
            observation, reward, done, _, _ = env.step(policy.act(observation))
        returns.append(reward)
    assert after["standard_error"] == pytest.approx(
        np.std(returns) / after["episodes"] ** 0.5, rel=0.3
    )
    assert after["standard_error"] < 0.02
    error = np.hypot(after["standard_error"], np.std(returns) / 1000**0.5)
    assert abs(np.mean(returns) - after["return"]) < SIGMAS * error


def test_a_module_in_the_current_folder_is_found_and_presets_survive_one(folder):
    assert control("myenvs:Const-v0", "--steps", 1) == 0
    assert (folder / "out/myenvs-Const-v0-0/policy.pt").exists()
    assert control("gymnasium.envs:CartPole-v1", "--steps", 1, "--out", "c") == 0
    assert saved(folder / "c")["settings"]["sigma"] == 0.3


@pytest.mark.slow
@pytest.mark.parametrize("box", [{}, {"low": 0, "high": 5000, "best": 3000}])
def test_the_defaults_find_a_constant_action_in_any_box(folder, box):
    control("myenvs:Const-v0", "--env-kwargs", json.dumps(box), "--steps", 100_000, "--out", ".")
    assert metrics(folder)["after"]["return"] > -0.4


@pytest.mark.parametrize(
    ("name", "keywords"),
    [("Const", {"low": 0, "high": 5000, "best": 3000}), ("instance", {}), ("vector", {"count": 5})],
)
def test_a_file_gives_an_environment_or_a_vector_one(folder, monkeypatch, name, keywords):
    flags = "--env-kwargs", json.dumps(keywords), "--hidden", "--sigma", 0.05, "--lr", 0.002
    assert control(f"myenvs.py:{name}", *flags, "--pairs", 4, "--steps", 6000) == 0
    out = folder / f"out/myenvs-{name}-0"
    assert metrics(out)["after"]["return"] > metrics(out)["before"]["return"] / 4
    monkeypatch.chdir(out)
    assert control(f"../../myenvs.py:{name}", "--play", "--out", ".") == 0


def test_a_bare_image_and_a_dict_of_actions_train(folder):
    control("myenvs.py:Halves", "--steps", 8000, "--out", ".")
    assert metrics(folder)["after"]["return"] == 20


def test_a_bad_observation_now_and_then_does_not_ruin_the_run(folder, capsys):
    flags = "--env-kwargs", '{"fails": 0.02}', "--steps", 4000, "--out", "."
    assert control("myenvs.py:Const", *flags) == 0 and "ranked worst" in capsys.readouterr().out
    assert torch.load("policy.pt", weights_only=False)(torch.ones(1, 2)).isfinite().all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("name", "width"), [("follow", 2), ("first_column", 1)])
def test_a_simulator_is_compiled_and_its_actions_width_is_found(folder, monkeypatch, name, width):
    kernels, compile = [], Program.compile
    monkeypatch.setattr(Program, "compile", lambda *given: kernels.append(compile(*given)))
    assert control(f"myenvs.py:{name}", "--steps", 2_400_000, "--out", ".") == 0
    assert len(kernels) == 1 and metrics(folder)["after"]["return"] > -0.1
    del sys.modules["users_myenvs"]  # the file needs none of its classes
    observation = collections.namedtuple("Seen", "x index")(torch.rand(5, width), torch.zeros(5))
    assert torch.load("policy.pt", weights_only=False).act(observation).shape == (5, width)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_without_a_kernel_a_simulator_gets_a_smaller_budget(folder, monkeypatch):
    def halving_step(*flags):
        assert control("swingup", "--steps", 1, "--out", ".", *flags) == 0
        return saved(folder)["settings"]["halve_at"]

    with_kernel = halving_step()
    monkeypatch.setenv("CXX", "no-such-compiler")
    without = halving_step("--no-compile")  # which does not even try, and so does not warn
    with pytest.warns(RuntimeWarning, match="eagerly") as caught:
        assert halving_step() == without < with_kernel
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_swingup_is_learnt_on_the_compiled_path(tmp_path, device):
    assert main(["control", "swingup", "--device", str(device), "--out", str(tmp_path)]) == 0
    assert metrics(tmp_path)["after"]["return"] > 170  # spinning the pole earns under 140


@pytest.mark.slow
def test_pendulum_is_learnt_with_no_flags(tmp_path):
    control("Pendulum-v1", "--out", tmp_path)
    assert metrics(tmp_path)["after"]["return"] > -300


def test_more_processes_than_gpus_is_an_error_with_both_counts(monkeypatch, capsys):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert main(["control", "Swimmer-v5", "--device", "cuda"]) == 1
    assert "2 processes, and this machine has 1 GPU" in capsys.readouterr().err


def test_the_width_of_an_action_that_is_rounded_is_found(folder):
    assert control("myenvs.py:rounded", "--steps", 0, "--out", ".") == 0
    assert saved(folder)["policy"][-1].shape == (2,)

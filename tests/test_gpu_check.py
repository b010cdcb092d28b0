"""The GPU check's own machinery. CI also rehearses the whole of it on the CPU."""

import dataclasses
import re
import subprocess
import sys
import sysconfig
import time
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests import gpu_check, stages
from tests.helpers import ROOT, python
from tests.stages import Command, Stage


def code(name, source, **keywords):
    return Command(name, [sys.executable, "-S", "-c", source], **keywords)


def verdicts(folder):
    rows = re.findall(r": (\S+) +\d+ s  (.*?)(?:  |$)", (folder / "summary.txt").read_text(), re.M)
    return dict(rows)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_a_failure_is_reported_and_stops_nothing(tmp_path):
    failing = [
        code("exits", "print('why'); raise SystemExit(3)"),
        Command("absent", [tmp_path / "absent"]),
        code("silent", "print('lost')", expected="learned"),
    ]
    passing = Stage("second", 60, [code("passes", "print('learned')", expected="learned")])
    assert not stages.run([Stage("first", 60, failing), passing], tmp_path)
    assert verdicts(tmp_path) == {
        "exits": "FAILED: status 3",
        "absent": "FAILED: did not start",
        "silent": "FAILED: no 'learned' in its output",
        "passes": "ok",
    }
    assert "\nwhy\n" in (tmp_path / "first.log").read_text()
    assert stages.run([passing], tmp_path)


STUBBORN = """
import os, signal, time
signal.signal(signal.SIGINT, lambda *_: print("interrupted"))
os.fork()
os.write(1, f"pid {os.getpid()}\\n".encode())
time.sleep(100)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it looks for the processes in /proc")
@pytest.mark.parametrize(("stage_limit", "own_limit"), [(2, 60), (60, 2)])
def test_a_hanging_command_is_interrupted_and_then_killed_with_its_children(
    tmp_path, stage_limit, own_limit
):
    hanging = Stage("first", stage_limit, [code("hangs", STUBBORN, limit=own_limit)])
    start = time.monotonic()
    assert not stages.run([hanging, Stage("second", 60, [code("passes", "")])], tmp_path)
    assert time.monotonic() - start < 30
    assert verdicts(tmp_path) == {"hangs": "FAILED: out of time", "passes": "ok"}
    log = (tmp_path / "first.log").read_text()
    pids = re.findall(r"^pid (\d+)", log, re.M)
    assert "\ninterrupted" in log and len(pids) == 2 and not any(map(is_alive, pids))


def test_commands_side_by_side_run_at_once_and_are_logged_as_they_go(tmp_path):
    def meeting(name, other):
        wait = f"while '\\n[{other}] here' not in open({str(tmp_path / 'both.log')!r}).read(): pass"
        return code(name, f"print('here')\n{wait}")

    both = Stage("both", 20, [meeting("a", "b"), meeting("b", "a")], side_by_side=True)
    assert stages.run([both], tmp_path)


def test_time_that_a_stage_does_not_use_goes_to_the_next(tmp_path):
    late = Stage("second", 0.1, [code("sleeps", "import time; time.sleep(0.3)")])
    assert stages.run([Stage("first", 60, [code("passes", "")]), late], tmp_path)
    assert not stages.run([late], tmp_path)


def test_the_limits_fit_nine_minutes():
    assert sum(gpu_check.LIMITS[name] for name in gpu_check.BY_DEFAULT) < 9 * 60
    assert gpu_check.LIMITS["rest"] < 9 * 60


def planned(monkeypatch, *arguments):
    """The stages that the check would run on a GPU, by name."""
    found = {}
    monkeypatch.setattr(gpu_check, "run", lambda all, _: found.update({s.name: s for s in all}))
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", *arguments])
    monkeypatch.setenv("PYTHONPATH", "")  # the check changes it, and the folder too
    monkeypatch.chdir(ROOT)
    gpu_check.main()
    return found


def test_the_first_call_names_its_files_and_the_second_takes_all_others(monkeypatch):
    first, second = planned(monkeypatch), planned(monkeypatch, "--stages", "rest")
    assert "rest" not in first
    given = [list(map(str, s.commands[0].arguments)) for s in (first["tests"], second["rest"])]
    named, left_out = ([word for word in words if "tests/" in word] for words in given)
    assert "tests/control" in named and all((ROOT / path).exists() for path in named)
    assert left_out == [f"--ignore={path}" for path in named]


FALLING_BACK = """
import runpy, sys, warnings
from zogx.control import Rollouts

def fall_back(self, *args, plain=Rollouts.__init__, **keywords):
    if keywords.pop("compile", False):
        warnings.warn("compile=True is ignored, and the episodes run eagerly", RuntimeWarning)
    plain(self, *args, **keywords)

Rollouts.__init__ = fall_back
is_module = sys.argv[1] == "-m"
del sys.argv[: 1 + is_module]
(runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("name", ["swing-up", pytest.param("cases", marks=pytest.mark.slow)])
def test_a_fallback_to_eager_code_fails_the_check(tmp_path, monkeypatch, name):
    monkeypatch.chdir(ROOT)
    (command,) = [one for one in gpu_check.bench("cpu", tmp_path) if one.name == name]
    arguments = [sys.executable, "-c", FALLING_BACK, *command.arguments[1:]]
    falling_back = dataclasses.replace(command, arguments=arguments)
    assert not stages.run([Stage("bench", 600, [falling_back])], tmp_path)
    assert verdicts(tmp_path) == {name: "FAILED: status 1"}
    assert "\nRuntimeWarning: compile=True is ignored" in (tmp_path / "bench.log").read_text()


@pytest.mark.parametrize(
    ("share", "passes"), [(1, True), (0.93, True), (0.89, False), (0.095, False)]
)
def test_swingup_has_to_learn(share, passes):
    pattern = gpu_check.bench("cuda", "out")[0].expected
    assert bool(re.search(pattern, f"0.9; {share:.1%} of episodes end upright")) == passes


LATE = """
import pytest
from tests.helpers import python
def test_import(): import absent_c.part
def test_program(): python("-c", "import absent_d")
def test_skip(): pytest.skip("there is no GPU")
def test_missing_part_of_a_package(): pytest.importorskip("zogx.absent")
def test_other_error(): python("-c", "print(\\"No module named 'absent_e'\\"); 1 / 0")
"""


@pytest.mark.parametrize("required", ["1", ""])
def test_where_a_gpu_is_required_only_a_missing_package_excuses_a_test(tmp_path, required):
    (tmp_path / "test_a.py").write_text("import pytest\npytest.importorskip('absent_a')")
    (tmp_path / "test_b.py").write_text("import absent_b")
    (tmp_path / "test_c.py").write_text("import pytest\npytest.skip(allow_module_level=True)")
    (tmp_path / "test_late.py").write_text(LATE)
    options = "-q", "-rfE", "-p", "tests.conftest", "--continue-on-collection-errors"
    settings = {"PYTHONPATH": str(ROOT), "ZOGX_REQUIRE_GPU": required}
    output = python("-m", "pytest", *options, cwd=tmp_path, check=False, **settings).stdout
    left_out = dict(re.findall(r"^left out for want of (\w+): (.*)", output, re.M))
    failed = set(re.findall(r"^(?:FAILED|ERROR) (?:\S+::)?test_(\w+)", output, re.M))
    if required:
        assert failed == {"c", "skip", "missing_part_of_a_package", "other_error"}
        assert left_out == {
            "absent_a": "test_a.py",
            "absent_b": "test_b.py",
            "absent_c": "test_late.py::test_import",
            "absent_d": "test_late.py::test_program",
        }
    else:
        assert failed == {"b", "import", "program", "other_error"} and not left_out


def environment_with(folder, *packages):
    """A virtual environment with links to these packages and what they require. Its Python."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    waiting, found = [(name, "") for name in packages], set()
    while waiting:
        if (entry := waiting.pop()) in found:
            continue
        found.add(entry)
        package = metadata.distribution(entry[0])
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).is_symlink():
                (site / name).symlink_to(package.locate_file(name))
        for needed in map(Requirement, package.requires or ()):
            if not needed.marker or needed.marker.evaluate({"extra": entry[1]}):
                waiting += [(needed.name, extra) for extra in ("", *needed.extras)]
    return folder / "bin/python"


@pytest.mark.slow
def test_the_check_passes_without_the_extras_and_names_what_it_leaves_out(tmp_path):
    packages = "torch", "scipy", "transformers", "pytest"
    command = [environment_with(tmp_path / "bare", *packages), gpu_check.__file__]
    command += ["--device", "cpu", "--stages", "tests", "rest", "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    summary = (tmp_path / "summary.txt").read_text()
    for line in (
        "left out for want of hypothesis: tests/test_properties.py",
        "left out for want of accelerate: tests/language/test_transformers.py",
        "left out for want of torchopt: tests/estimators/test_torchopt.py",
    ):
        assert line in summary and line in result.stdout
    # The files that test the kernels and the optimizers need no extra.
    assert not re.search("tests/(formats|kernels|members|optim|search|update)/", summary)

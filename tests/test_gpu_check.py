"""The GPU check's own machinery. CI also rehearses the whole of it on the CPU."""

import re
import sys
import time
from pathlib import Path

import pytest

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


def test_the_limits_fit_nine_minutes():
    assert sum(gpu_check.LIMITS.values()) < 9 * 60


@pytest.mark.parametrize(
    ("share", "passes"), [(1, True), (0.93, True), (0.89, False), (0.095, False)]
)
def test_swingup_has_to_learn(share, passes):
    pattern = gpu_check.bench("cuda", "out", "scratch")[0].expected
    assert bool(re.search(pattern, f"0.9; {share:.1%} of episodes end upright")) == passes


@pytest.mark.parametrize(("required", "summary"), [("1", "1 failed, 1 error"), ("", "2 skipped")])
def test_no_skip_escapes_where_a_gpu_is_required(tmp_path, required, summary):
    (tmp_path / "test_early.py").write_text("import pytest\npytest.importorskip('no_such_peer')")
    (tmp_path / "test_late.py").write_text("import pytest\ndef test(): pytest.skip('not here')")
    options = "-q", "-rsfE", "-p", "tests.conftest", "--continue-on-collection-errors"
    settings = {"PYTHONPATH": str(ROOT), "ZOGX_REQUIRE_GPU": required}
    result = python("-m", "pytest", *options, cwd=tmp_path, check=False, **settings)
    assert summary in result.stdout and "no_such_peer" in result.stdout
    assert bool(result.returncode) == bool(required)

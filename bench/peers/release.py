"""Runs a generation of bench/rollouts.py on release 0.3, in a process of its own."""

from __future__ import annotations

import io
import json
import os
import subprocess
import sys
import tarfile
import weakref
from collections.abc import Callable
from pathlib import Path

COMMIT = "6b200e21902392e396defb32147f9d6d7efcaa98"
ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build/release-0.3"


def _build() -> None:
    """Builds the release from this clone's history, once."""
    if any(FOLDER.glob("zogx/_C.*.so")):
        return
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise ImportError("release 0.3 is not in this folder's git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(FOLDER, filter="data")
    build = sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"
    environment = os.environ | {"ZOGX_CUDA": "0"}
    subprocess.run(build, cwd=FOLDER, env=environment, check=True, capture_output=True)


def generation(name: str, members: int) -> Callable[[], None]:
    """The other process waits between generations, so the two releases take turns on one core."""
    _build()
    command = sys.executable, "-m", __name__, json.dumps([name, members])
    pipe = subprocess.PIPE
    worker = subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True)

    def run() -> None:
        assert worker.stdin and worker.stdout
        print(file=worker.stdin, flush=True)
        if not worker.stdout.readline():
            raise RuntimeError("release 0.3's process has ended")

    weakref.finalize(run, worker.communicate)
    return run


if __name__ == "__main__":
    sys.path.insert(0, str(FOLDER))
    import warnings

    import torch

    import zogx

    sys.path.remove(str(FOLDER))  # the simulators and the benchmark are this clone's
    from bench import rollouts

    assert FOLDER in Path(zogx.__file__).parents
    warnings.filterwarnings("error", "compile=True is ignored")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    play = rollouts.users_generation(*json.loads(sys.argv[1]))
    for _ in sys.stdin:
        play()
        print(flush=True)

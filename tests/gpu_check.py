"""Builds, times and tests zogx on a GPU in under 9 minutes, with this Python and no network.

Tests and peers that need a package which is not installed are left out, and named in the summary.
`--stages rest` runs the GPU tests that do not fit into that time, in under 9 minutes more.
`--stages warp` runs those of MuJoCo Warp, which first has to compile its kernels.
With `--device cpu` it rehearses every stage at a tiny size, and builds nothing.
"""

import argparse
import importlib.util
import os
import signal
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.stages import Command, Stage, run  # noqa: E402

LIMITS = {"build": 115, "bench": 270, "tests": 100, "sanitizers": 50}  # in seconds
BY_DEFAULT = list(LIMITS)
LIMITS |= {"rest": 530, "warp": 530}
# The stage "tests" names its files, since each worker collects all that pytest is given. They test
# the kernels, and what only a GPU can show: streams, threads and waits.
FIRST_TESTS = [
    "tests/control",
    "tests/kernels/test_cuda.py",
    "tests/kernels/test_layers.py",
    "tests/kernels/test_noise.py",
    "tests/kernels/test_stream.py",
    "tests/optim/test_kernels.py",
    "tests/optim/test_shaping.py",
    "tests/optim/test_launches.py",
    "tests/optim/test_released.py",
    "tests/language/test_step.py",
    "tests/estimators/test_calling_thread.py",
]
WORKERS = 12
PYTHON = sys.executable
TESTING = {"ZOGX_REQUIRE_GPU": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
NO_FALLBACK = {"PYTHONWARNINGS": "error:compile=True is ignored:RuntimeWarning"}


def is_installed(name):
    return importlib.util.find_spec(name) is not None


def build(device):
    setup = [PYTHON, "setup.py", "build_ext", "--inplace"]
    if device == "cuda":
        cards = os.environ.get("ZOGX_CUDA_ARCHITECTURES", "native")
        settings = {"ZOGX_CUDA": "1", "ZOGX_CUDA_ARCHITECTURES": cards}
        compiling = Command("compile", setup, settings)
    else:  # a build would replace the checkout's libraries
        compiling = Command("load setup.py", [*setup, "--help"])
    answered = rf"known answers on {device}.* ok"
    return [compiling, Command("known answers", [PYTHON, "-m", "zogx"], expected=answered)]


def bench(device, out):
    swingup = [PYTHON, "examples/swingup.py", "--device", device]
    instructions = [PYTHON, "-m", "bench.instructions", "--device", device]
    cases = [PYTHON, "-m", "bench", "--check", "--device", device, "--out", out]
    learned = r" (9\d|100)\.\d% of episodes end upright"
    if device == "cpu":
        swingup += ["--members", 16, "--generations", 2]
        instructions += ["--scale", 2**-12]
        cases += ["--quick", "--scale", 2**-12, "--threads", 1]
        learned = "of episodes end upright"
    return [
        Command("swing-up", swingup, NO_FALLBACK, expected=learned, limit=90),
        Command("instructions", instructions, limit=40, noted="^nothing was counted"),
        Command("cases", cases, NO_FALLBACK, noted=r"\bmissing\b"),
    ]


def pytest(device, marks):
    command = [PYTHON, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
    if device == "cpu":  # the small subset, on one instruction set
        return [*command, "-m", "sanitized and not gpu and not slow", "-k", "scalar or cpu"]
    return [*command, "-m", f"{marks} and not slow and not download"]


def testing(name, arguments, **environment):
    """conftest.py prints a line for each test or file that it leaves out."""
    return Command(name, arguments, TESTING | environment, r"\d+ passed", noted="^left out ")


def tests(device, selection):
    command = [*pytest(device, "gpu"), *selection, "--durations", 15]
    if is_installed("xdist"):
        command += ["-n", min(WORKERS, os.cpu_count() or 1), "--dist", "worksteal"]
    if is_installed("pytest_timeout"):
        command += ["--timeout", 80]
    return [testing("pytest", command)]


def warp(device):
    """One process, so that Warp compiles each kernel once."""
    marks = "slow and gpu" if device == "cuda" else "slow and not gpu"
    command = [PYTHON, "-m", "pytest", "-q", "--tb=short", "tests/integrations/test_mujoco.py"]
    if not is_installed("mujoco_warp"):
        command = [PYTHON, "-c", "print('left out for want of mujoco_warp')"]
        return [Command("pytest", command, noted="^left out ")]
    return [testing("pytest", [*command, "-m", marks])]


def sanitizers(device):
    marked = [
        path
        for path in Path("tests").rglob("test_*.py")
        if "mark.sanitized" in path.read_text("utf-8")
    ]
    subset = [*pytest(device, "gpu and sanitized"), *sorted(marked)]
    # Within a block of torch's allocator, memcheck sees no access as out of bounds.
    settings = {"memcheck": {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, "racecheck": {}}
    commands = []
    for tool, environment in settings.items():
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1]
        sanitizer += ["--kernel-name", "kns=zogx", "--launch-timeout", 60, "--print-limit", 20]
        sanitizer += ["--report-api-errors", "no"]  # torch's libraries probe with calls that fail
        arguments = [*sanitizer, *subset] if device == "cuda" else subset
        commands.append(testing(tool, arguments, **environment))
    return commands


def limit(text):
    name, _, seconds = text.partition("=")
    if name not in LIMITS or not float(seconds) > 0:
        raise ValueError(text)
    return name, float(seconds)


def main():
    defaults = " ".join(f"{name}={seconds}" for name, seconds in LIMITS.items())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument(
        "--stages",
        nargs="+",
        choices=LIMITS,
        default=BY_DEFAULT,
        help="all but rest and warp by default",
    )
    parser.add_argument("--out", type=Path, default=ROOT / "out/gpu-check", help="for the results")
    parser.add_argument(
        "--limits",
        nargs="+",
        type=limit,
        default=[],
        metavar="STAGE=SECONDS",
        help=f"by default {defaults}",
    )
    args = parser.parse_args()
    out, limits = args.out.resolve(), LIMITS | dict(args.limits)

    os.chdir(ROOT)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    for number in (signal.SIGINT, signal.SIGTERM):  # so that the commands end with this process
        signal.signal(number, signal.default_int_handler)
    commands = {
        "build": lambda: build(args.device),
        "bench": lambda: bench(args.device, out),
        "tests": lambda: tests(args.device, FIRST_TESTS),
        "sanitizers": lambda: sanitizers(args.device),
        "rest": lambda: tests(args.device, [f"--ignore={path}" for path in FIRST_TESTS]),
        "warp": lambda: warp(args.device),
    }
    stages = [
        Stage(name, limits[name], commands[name](), side_by_side=name == "sanitizers")
        for name in LIMITS
        if name in args.stages
    ]
    return 0 if run(stages, out) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Builds a wheel, and tries it and a git URL in fresh environments outside the checkout.

Run it with `make release-check`. It builds from the last commit.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TINY = ROOT / "tests/fixtures/0.1.0/finetune"  # a model and its data
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
ENVIRONMENT["SDL_VIDEODRIVER"] = "dummy"
EXTRAS = "examples", "control", "finetune", "lightning", "onnx"
TO_PARQUET = f"import pandas; pandas.read_json('{TINY}/data.jsonl', lines=True, dtype=False)"
TO_PARQUET += ".to_parquet('data.parquet')"


def run(*command, cwd, **environment):
    print("+", *(str(word).splitlines()[0] for word in command), flush=True)
    subprocess.run(command, cwd=cwd, env=ENVIRONMENT | environment, check=True)


def program_in(page):
    return "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def lower_bounds():
    """Returns torch's lower bound, and then those of the users' extras, as pins."""
    lines = (ROOT / "pyproject.toml").read_text().splitlines()
    own = [line for line in lines if line.split(" = ")[0] in ("dependencies", *EXTRAS)]
    return [text.replace(">=", "==") for text in re.findall(r'"([^"]+>=[^"]+)"', "".join(own))]


def without_extras(home):
    """Each job that lacks its extra must say so."""
    python, zogx = home / "bin/python", home / "bin/zogx"
    tuned, data = ROOT / "tests/fixtures/0.3.0/finetune/stopped", ("--data", TINY / "data.jsonl")
    for extra, *command in (
        ("control", zogx, "control", "CartPole-v1"),
        ("finetune", zogx, "finetune", *data),
        ("finetune", zogx, "evaluate", tuned, *data),
        ("finetune", zogx, "predict", tuned, *data),
        ("finetune", python, "-c", "import zogx.integrations.transformers"),
        ("lightning", python, "-c", "import zogx.integrations.lightning"),
    ):
        result = subprocess.run(command, cwd=home, env=ENVIRONMENT, capture_output=True, text=True)
        if not (result.returncode and f"pip install 'zogx[{extra}]'" in result.stderr):
            sys.exit(f"{command} does not name the extra {extra}:\n{result.stderr}")


def with_extras(home):
    python, zogx = home / "bin/python", home / "bin/zogx"
    with tempfile.TemporaryDirectory(dir=home) as cwd:
        for page in ("docs/kernel.md", "docs/tutorial-layer.md", "docs/language.md"):
            run(python, "-c", program_in(page), cwd=cwd)
        for env in ("swingup", "Hopper-v5", "CartPole-v1"):
            run(zogx, "control", env, "--steps", "5000", "--out", env, cwd=cwd)
        run(
            zogx, "control", "--out", env, "--play", "--video", "a.mp4", "--onnx", "a.onnx", cwd=cwd
        )
        run(python, "-c", TO_PARQUET, cwd=cwd)
        given = "--model", TINY / "base", "--lora", "2", "--steps", "2", "--out", "tuned"
        for command in (("finetune", *given), ("evaluate", "tuned"), ("predict", "tuned")):
            run(zogx, *command, "--data", "data.parquet", cwd=cwd)


def try_out(folder, torch, sources):
    """Installs torch, and then zogx from each source in turn, which must leave that torch alone."""
    torch, *pins = lower_bounds() if torch == "lowest" else [torch]
    with tempfile.TemporaryDirectory(dir=folder) as name:
        venv.create(home := Path(name), with_pip=True)
        python = home / "bin/python"
        pip = python, "-m", "pip", "--disable-pip-version-check", "--quiet"
        install = *pip, "install", "--no-compile"
        version = [python, "-c", "from importlib.metadata import version; print(version('torch'))"]
        run(*install, torch, cwd=home)
        before = subprocess.check_output(version)
        for number, source in enumerate(sources):
            # Only the wheel carries the CUDA kernels: compiling them again would show nothing new.
            run(*install, source, cwd=home, ZOGX_CUDA="0")
            run(home / "bin/zogx", cwd=home)
            run(python, "-c", program_in("README.md"), cwd=home)
            if not number:  # so far there has been torch alone
                without_extras(home)
                run(*install, f"{source}[{','.join(EXTRAS)}]", *pins, cwd=home)
            if subprocess.check_output(version) != before:
                sys.exit(f"installing {source} replaced torch {before}")
            with_extras(home)
            run(*pip, "uninstall", "--yes", "zogx", cwd=home)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    what = "requirements such as torch==2.13.0, or `lowest` for all lower bounds in pyproject.toml"
    parser.add_argument("torch", nargs="+", help=what)
    parser.add_argument("--wheel-only", action="store_true", help="skip the git URL")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run("git", "clone", "--quiet", ROOT, "source", cwd=folder)
        # This builds the wheel from the sdist, and so shows that the sdist is whole.
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", ".", "source", cwd=folder)
        (wheel,) = folder.glob("*.whl")
        others = [] if args.wheel_only else [f"git+{(folder / 'source').as_uri()}"]
        for torch in args.torch:
            try_out(folder, torch, [wheel, *others])
    print("the release is sound")


if __name__ == "__main__":
    main()

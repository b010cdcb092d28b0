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


def run(*command, cwd, **environment):
    print("+", *(str(word).splitlines()[0] for word in command), flush=True)
    subprocess.run(command, cwd=cwd, env=ENVIRONMENT | environment, check=True)


def try_out(folder, torch, sources):
    """Installs torch, and then zogx from each source in turn, which must leave that torch alone."""
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    with tempfile.TemporaryDirectory(dir=folder) as home:
        venv.create(home, with_pip=True)
        python, zogx = Path(home, "bin/python"), Path(home, "bin/zogx")
        pip = python, "-m", "pip", "--disable-pip-version-check", "--quiet"
        install = *pip, "install", "--no-compile"
        version = [python, "-c", "from importlib.metadata import version; print(version('torch'))"]
        run(*install, torch, cwd=home)
        before = subprocess.check_output(version)
        for number, source in enumerate(sources):
            # Only the wheel carries the CUDA kernels: compiling them again would show nothing new.
            run(*install, source, cwd=home, ZOGX_CUDA="0")
            run(zogx, cwd=home)
            run(python, "-c", example, cwd=home)
            if not number:  # so far there has been torch alone
                run(*install, f"{source}[control,finetune]", cwd=home)
            if subprocess.check_output(version) != before:
                sys.exit(f"installing {source} replaced torch {before}")
            run(zogx, "control", "CartPole-v1", cwd=home)
            given = (
                "--model",
                TINY / "base",
                "--data",
                TINY / "data.jsonl",
                "--out",
                f"out/{number}",
            )
            run(zogx, "finetune", *given, "--steps", "2", cwd=home)
            run(zogx, "evaluate", f"out/{number}", "--data", TINY / "data.jsonl", cwd=home)
            run(*pip, "uninstall", "--yes", "zogx", cwd=home)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("torch", nargs="+", help="requirements, such as torch==2.10.0")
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

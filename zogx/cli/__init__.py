"""The entry of the `zogx` command, and its self-check.

With no command, it reports how zogx was built, and holds every device to the known answers.
"""

from __future__ import annotations

import argparse
import hashlib
import io
import json
import os
import platform
import struct
import sys
from pathlib import Path
from typing import Any, NoReturn

import torch

import zogx
from zogx import kernels
from zogx.cli.runs import UsageError
from zogx.control import command as control
from zogx.kernels import accumulate, noise, perturb
from zogx.language import settings as language


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def main(arguments: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # so that each line reaches a pipe as it happens
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    parser = _Parser(
        prog="zogx", description="With no command, says how zogx was built, and checks its kernels."
    )
    parser.set_defaults(run=lambda _: report())
    commands = parser.add_subparsers(title="commands")
    control.add_to(
        commands.add_parser("control", help=control.__doc__, description=control.__doc__)
    )
    language.add_commands(commands)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except UsageError as error:
        print("zogx:", *str(error).split(), file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`, where Python's last flush would complain too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        if hasattr(options, "resume") and not getattr(options, "play", False):
            print("zogx: stopped; add --resume to go on from the last checkpoint", file=sys.stderr)
        return 130


def known_answers() -> list[dict[str, Any]]:
    return json.loads((Path(__file__).parents[1] / "_known_answers.json").read_text())["answers"]


def _compute(case: dict[str, Any], device: torch.device) -> list[float]:
    where = {key: case[key] for key in ("seed", "distribution")}
    where.update(leaves=[case["leaf"]], offsets=[case["offset"]])
    x = torch.ones(case["count"], dtype=getattr(torch, case["dtype"]), device=device)
    if "scale" in case:
        return perturb(x, scale=case["scale"], sample=case["sample"], **where).tolist()
    if "samples" in case:
        weights = [1 / (k + 3) for k in range(case["samples"])]
        return accumulate(x, weights=weights, first_sample=case["sample"], **where).tolist()
    return noise(x, sample=case["sample"], **where).tolist()


def count_wrong(device: torch.device) -> int:
    wrong = 0
    for case in known_answers():
        values = _compute(case, device)
        digest = hashlib.sha256(struct.pack(f"<{len(values)}d", *values)).hexdigest()
        wrong += digest != case["sha256"] or values[:2] != case["first"]
    return wrong


def _check_device(name: str, device: torch.device) -> bool:
    total = len(known_answers())
    try:
        wrong = count_wrong(device)
    except RuntimeError as error:
        print(f"known answers on {name}: FAILED: {error}")
        return False
    print(f"known answers on {name}: {f'{wrong} of {total} WRONG' if wrong else f'{total} ok'}")
    return not wrong


def report() -> int:
    library = kernels.library
    print(f"zogx {zogx.__version__}, built with {library.compiler}")
    print(f"torch {torch.__version__}, Python {platform.python_version()}")
    print(f"instruction set: {library.instruction_set()}, {torch.get_num_threads()} threads")
    print(f"CUDA architectures: {library.cuda_architectures or 'none'}")
    if kernels.cuda_problem or not torch.cuda.is_available():
        print(f"CUDA is not in use: {kernels.cuda_problem or 'torch finds no GPU.'}")

    results = []
    for name in library.instruction_sets():
        library.select_instruction_set(name)
        results.append(_check_device(f"cpu ({name})", torch.device("cpu")))
    for index in range(0 if kernels.cuda_problem else torch.cuda.device_count()):
        name = f"cuda:{index} ({torch.cuda.get_device_name(index)})"
        results.append(_check_device(name, torch.device("cuda", index)))
    return 0 if all(results) else 1

"""The `zogx` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
from typing import NoReturn

from zogx.cli import check
from zogx.cli.runs import UsageError
from zogx.control import command as control
from zogx.language.settings import add_commands as add_language_commands


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def main(arguments: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # so that each line reaches a pipe as it happens
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    parser = _Parser(
        prog="zogx", description="With no command, says how zogx was built, and checks its kernels."
    )
    parser.set_defaults(run=lambda _: check.main())
    commands = parser.add_subparsers(title="commands")
    control.add_to(
        commands.add_parser("control", help=control.__doc__, description=control.__doc__)
    )
    add_language_commands(commands)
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

"""The `zogx` command."""

from __future__ import annotations

import argparse
import sys

from zogx._cli import check
from zogx._cli.control import command as control
from zogx._cli.finetune import command as finetune
from zogx._cli.runs import UsageError


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="zogx", description="With no command, says how zogx was built, and checks its kernels."
    )
    parser.set_defaults(run=lambda _: check.main())
    commands = parser.add_subparsers(title="commands")
    for name, command in (("control", control), ("finetune", finetune)):
        command.add_to(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except UsageError as error:
        print("zogx:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        if hasattr(options, "resume") and not getattr(options, "play", False):
            print("zogx: stopped; add --resume to go on from the last checkpoint", file=sys.stderr)
        return 130

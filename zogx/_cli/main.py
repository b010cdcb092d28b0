"""The `zogx` command."""

from __future__ import annotations

import argparse
import sys

from zogx._cli import check, control
from zogx._cli.runs import UsageError


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="zogx", description="With no command, says how zogx was built, and checks its kernels."
    )
    parser.set_defaults(run=lambda _: check.main())
    commands = parser.add_subparsers(title="commands")
    control.add_to(
        commands.add_parser("control", help=control.__doc__, description=control.__doc__)
    )
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except UsageError as error:
        print("zogx:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        if getattr(options, "play", None) is False:
            print("zogx: stopped; add --resume to go on from the last checkpoint", file=sys.stderr)
        return 130

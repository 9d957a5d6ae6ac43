"""The ``gradguard`` command. Each subcommand imports what it needs when it runs, so that ``--help`` is quick."""

import argparse
import sys
from collections.abc import Sequence

from gradguard.command import launch, report

SUBCOMMANDS = (launch, report)
"""Each has ``add_to(subparsers)``, whose parser sets ``run`` to a function from the arguments to an exit status."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("gradguard", description="Check backprop against finite differences.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in SUBCOMMANDS:
        subcommand.add_to(subparsers)
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_args(words, argparse.Namespace(words=words))
    status: int = arguments.run(arguments)
    return status

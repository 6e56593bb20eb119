"""The `kernfold` command."""

import argparse
from collections.abc import Sequence

from kernfold.cli.doctor import doctor


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="kernfold")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say what was found, and run one kernel on each back end")
    parser.parse_args(arguments)
    return doctor()

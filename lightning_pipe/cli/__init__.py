"""The `lightning-pipe` command."""

import argparse
import sys
from collections.abc import Sequence

from lightning_pipe.cli import check, checkpoints, plan
from lightning_pipe.errors import PipeError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lightning-pipe", description="Pipeline parallelism for Lightning.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    plan.add_commands(commands)
    check.add_commands(commands)
    checkpoints.add_commands(commands)
    parsed = parser.parse_args(arguments)
    try:
        parsed.run(parsed)
    except PipeError as error:
        print(f"lightning-pipe: {error}", file=sys.stderr)
        return 1
    return 0

"""`vime supervisor`: what launch.sh and stop.sh hand over to."""

import argparse

from vime.cli.common import require_extra
from vime.runtime.supervisor import command

configure = command.configure


def run(args: argparse.Namespace) -> int:
    if args.action == "start":
        require_extra("runtime")
    return command.run(args)

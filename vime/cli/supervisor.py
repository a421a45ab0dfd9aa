"""`vime supervisor`, which the generated scripts run."""

import argparse

from vime.cli.common import missing_modules, require_runtime
from vime.runtime.supervisor import command

configure = command.configure


def run(args: argparse.Namespace) -> int:
    if args.action == "start" and missing_modules("runtime"):
        from vime.spec.job_file import JobFile  # only here: a running supervisor does not need pydantic

        require_runtime(JobFile.read(args.job).job)
    return command.run(args)

"""`vime run`."""

import argparse
import os
import sys
import sysconfig

from vime.cli.common import CommandError, add_overrides, require_extra
from vime.cli.findings import checked_specs
from vime.compile.folder import Folder
from vime.compile.render import render
from vime.runtime.errors import JobError
from vime.runtime.output import Output
from vime.runtime.prepare import check_start
from vime.runtime.supervisor.command import add_start_flags
from vime.runtime.supervisor.records import is_locked
from vime.runtime.supervisor.verdict import Verdict
from vime.spec.layout import nodes_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC")
    add_start_flags(parser)
    add_overrides(parser)


def run(args: argparse.Namespace) -> int:  # noqa: RET503 (exec does not return)
    [spec] = checked_specs([args.spec], args.overrides)
    job, output, nodes = spec.job, Output.of(spec.job), nodes_of(spec.job)
    if len(nodes) > 1 or job.cluster.slurm:
        raise CommandError("`vime run` starts a job on this machine alone; use `vime compile` and the job's README")
    # Inside a container, paths may mean something else. Upstream's supervisor makes its own checks.
    is_checked_here = not job.container and job.runtime == "bundled"
    if is_checked_here:
        require_extra("runtime")
    try:
        # A start that is refused leaves the output as it is, launch/ included.
        if is_locked(output.root):
            raise JobError(f"{job.name} is already running, in {output.root}; its stop.sh stops it")
        if is_checked_here:
            check_start(job, args.flags, verifies=False)
        Folder(output.launch, render(job)).write()
    except Verdict as verdict:
        print(f"vime: {job.name} {verdict.state}: {verdict.reason}", file=sys.stderr)
        return 0
    except (JobError, OSError) as error:
        raise CommandError(str(error)) from None
    script = output.launch / "nodes" / nodes[0].name / ("docker.sh" if job.container else "launch.sh")
    # The scripts find vime and ray on PATH, and this environment need not be activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    os.execvpe("bash", ["bash", str(script), *args.flags], os.environ | {"PATH": path})

"""`vime run`."""

import argparse
import contextlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from vime.cli.common import add_overrides, require_runtime
from vime.cli.findings import checked_specs
from vime.compile.folder import Folder
from vime.compile.render import render
from vime.runtime.driver.prepare import check_start
from vime.runtime.output.paths import Output
from vime.runtime.supervisor.command import add_start_flags
from vime.runtime.system.errors import JobError
from vime.runtime.system.records import is_locked
from vime.runtime.system.verdict import Verdict
from vime.spec import InputError
from vime.spec.planning.layout import nodes_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC")
    add_start_flags(parser)
    add_overrides(parser)


def run(args: argparse.Namespace) -> int:  # noqa: RET503 (exec does not return)
    [spec] = checked_specs([args.spec], args.overrides)
    job, output, nodes = spec.job, Output.of(spec.job), nodes_of(spec.job)
    if len(nodes) > 1 or job.cluster.scheduler:
        raise InputError("`vime run` starts a job on this machine alone; use `vime compile` and the job's README")
    # Inside a container, paths may mean something else. Upstream's supervisor makes its own checks.
    is_checked_here = not job.container and job.runtime == "bundled"
    if is_checked_here:
        require_runtime(job)
    script = Path("nodes", nodes[0].name, "docker.sh" if job.container else "launch.sh")
    # The scripts find vime and ray on PATH, and this environment need not be activated.
    env = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])}
    files = render(job)
    # A start that is refused leaves the output as it is, launch/ included.
    if is_locked(output.root):
        where = f"{output.launch / script.with_name('stop.sh')} if `vime run` started it"
        raise JobError(f"{job.name} is already running, in {output.root}; stop it with its stop.sh, which is {where}")
    if is_checked_here and isinstance(verdict := check_start(job, args.flags), Verdict):
        print(f"vime: {job.name} {verdict.state}: {verdict.reason}", file=sys.stderr)
        return 0
    if job.container and not _is_host_ready(files, script, output.root, env):
        return 1
    Folder(output.launch, files).write()
    os.execvpe("bash", ["bash", str(output.launch / script), *args.flags], env)


def _is_host_ready(files: dict[str, str], script: Path, output: Path, env: dict[str, str]) -> bool:
    """Runs `docker.sh --check` from a temporary copy. It prints what is missing."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as made:
        # container.mounts may name the output's folders, so they exist for as long as the check takes.
        with contextlib.suppress(OSError):
            for folder in reversed([output, *output.parents]):
                if not folder.exists():
                    folder.mkdir()
                    made.callback(folder.rmdir)
        Folder(copy := Path(scratch, "job"), files).write()
        return subprocess.run(["bash", str(copy / script), "--check"], env=env, check=False).returncode == 0

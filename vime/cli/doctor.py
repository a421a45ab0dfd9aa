"""`vime doctor`."""

import argparse
import contextlib
import sys

from vime.cli.common import counted
from vime.runtime.doctor import examine
from vime.runtime.doctor.base import Site, listed
from vime.runtime.doctor.network import has_address
from vime.spec import InputError
from vime.spec.job_file import JobFile
from vime.spec.planning.layout import Layout, NodeLayout


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job_file", metavar="JOB_JSON", help="job.json, in the job's generated folder")
    parser.add_argument("--node", metavar="NAME", help="the node to check (default: the one with this host's address)")


def run(args: argparse.Namespace) -> int:
    compiled = JobFile.read(args.job_file)
    node = _choose_node(compiled.layout, args.node)
    with contextlib.redirect_stdout(sys.stderr):  # a hook may print as it is imported
        findings = examine(Site(compiled, node))
    num_errors = sum(finding.severity == "error" for finding in findings)
    counts = {"error": num_errors, "warning": len(findings) - num_errors}
    summary = " and ".join(counted(count, word) for word, count in counts.items() if count)
    print(f"doctor found {summary or 'no problem'} on {node.name}")
    for finding in findings:
        print(f"  {finding.severity} [{finding.check}] {finding.text}")
    return 1 if num_errors else 0


def _choose_node(layout: Layout, name: str | None) -> NodeLayout:
    names = listed(list(layout.nodes_by_name), 8)
    if name is not None:
        if name not in layout.nodes_by_name:
            raise InputError(f"the job has no node {name}, only {names}", exit_code=2)
        return layout.nodes_by_name[name]
    if len(layout.nodes) == 1 or layout.head.address is None:  # a scheduler may make any host the head
        return layout.head
    if node := next((node for node in layout.nodes if has_address(node.address)), None):
        return node
    raise InputError(f"this host has the address of none of the nodes ({names}); pass --node", exit_code=2)

"""Compiles a job into job.json, a README and the files of each target. The same job gives the same bytes anywhere."""

import posixpath
from collections import defaultdict
from typing import Any

from vime.compile.kubernetes import head_pod, kubernetes_files
from vime.compile.nodes import launch_files, node_files
from vime.compile.slurm import slurm_files, srun_on_one_node
from vime.compile.ssh import ssh_files
from vime.compile.templating import fill
from vime.compile.upstream import upstream_files
from vime.spec.job_file import JobFile
from vime.spec.models import Job
from vime.spec.planning.paths import node_paths


def render(job: Job) -> dict[str, str]:
    """Returns the text of each file, by its path in the job's folder. The job must have passed lint."""
    compiled = JobFile.of(job)
    files = {"README.md": fill("README.md", compiled, **_readme_context(compiled)), "job.json": compiled.to_json()}
    files |= slurm_files(compiled) if job.cluster.slurm else {}
    files |= upstream_files(compiled) if job.runtime == "upstream" else {}
    files |= launch_files(compiled)
    if not job.cluster.is_on_platform:
        return files | node_files(compiled) | (ssh_files(compiled) if len(job.cluster.nodes or ()) > 1 else {})
    files["start.sh"] = fill("start.sh", compiled)
    return files | (kubernetes_files(compiled, files) if job.cluster.kubernetes else {})


def _readme_context(compiled: JobFile) -> dict[str, Any]:
    layout, ports = compiled.layout, compiled.layout.ports
    training, generating = defaultdict(list), defaultdict(list)
    for slot in layout.trainer:
        training[slot.node].append(slot.device)
    for engine in layout.engines:
        whose = f" (part of engine {engine.index})" if engine.other_parts else ""
        for part in engine.parts:
            generating[part.node].append(_span(part.devices) + whose)
    port_rows = [
        (ports.ray, "head", "Ray"),
        (ports.supervisor, "head", "the supervisors' heartbeat and verdict"),
        (f"{ports.ray_client}-{ports.dashboard_metrics}", "head", "Ray's client server and metrics"),
        (f"{ports.trainer}-{ports.weight_sync}", "head", "where the trainer's ranks and the engines meet"),
        (f"{ports.node_manager}-{ports.node_metrics}", "all", "Ray's managers and agents"),
        (ports.engines, "all", "engines"),
        (ports.ray_workers, "all", "Ray's workers"),
    ]
    if ports.engine_rendezvous:
        numbers = "-".join(str(port) for port in (ports.engine_rendezvous, ports.engine_handshake) if port)
        port_rows.insert(-1, (numbers, "all", "where the nodes of one engine meet"))
    if compiled.job.runtime == "upstream":
        port_rows = [row for row in port_rows if "engines" not in row[2]] + [
            ("3000-5999", "all", "train.py's router, on free ports that it picks"),
            ("15000-21999", "all", "its engines and trainer ranks, likewise. The engines have no authentication"),
        ]
    if compiled.job.hardware.is_ascend:
        port_rows += [(ports.hccl_host, "all", "HCCL, on the host"), (ports.hccl_npu, "all", "HCCL, on the devices")]
    return {
        "node_rows": [
            (node, _span(training[node.name]) or "-", ", ".join(generating[node.name]) or "-") for node in layout.nodes
        ],
        "port_rows": port_rows,
        "kubernetes_head": head_pod(compiled.job) if compiled.job.cluster.kubernetes else None,
        "srun": srun_on_one_node(compiled) if compiled.job.cluster.slurm else None,
        "relative_paths": dict.fromkeys(path for _, path in node_paths(compiled.job) if not posixpath.isabs(path)),
    }


def _span(devices: list[int] | tuple[int, ...]) -> str:
    is_a_run = len(devices) > 1 and devices[-1] - devices[0] == len(devices) - 1
    return f"{devices[0]}-{devices[-1]}" if is_a_run else "+".join(map(str, devices))

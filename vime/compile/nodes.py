"""The scripts that run a node. shared/ has their steps, and nodes/ only what differs between the nodes."""

import json
from typing import Any

from vime.compile.containers import docker_context
from vime.compile.templating import fill
from vime.spec.job_file import JobFile
from vime.spec.models.cluster import is_host_name
from vime.spec.planning import environment
from vime.spec.planning.layout import NodeLayout, node_resource

_PURPOSES = {
    "launch.sh": "Runs {job} on {node}.",
    "docker.sh": "Runs {job} on {node}, in its container.",
    "stop.sh": "Stops {job} on {node}.",
    "rehearse.sh": "Tests {node} with a miniature of {job}.",
}


def launch_files(compiled: JobFile) -> dict[str, str]:
    """The files that every job has, however it is started."""
    runtime_env = json.dumps(_runtime_env(compiled), indent=2, ensure_ascii=False) + "\n"
    launch = fill("shared/launch.sh", compiled, **_launch_context(compiled))
    return {"runtime-env.json": runtime_env, "shared/launch.sh": launch}


def node_files(compiled: JobFile) -> dict[str, str]:
    job, common = compiled.job, _common_settings(compiled)
    optional = {"docker.sh": job.container, "rehearse.sh": job.runtime != "upstream"}
    scripts = ["stop.sh", *filter(optional.get, optional)]
    context = docker_context(compiled) if job.container else {}
    shared = [f"shared/{name}" for name in [*scripts, *["container.sh"] * bool(job.container)]]
    files = {name: fill(name, compiled, **context) for name in shared}
    for node in compiled.layout.nodes:
        own = {name: value for name, value in _settings(node).items() if name not in common}
        for script in ["launch.sh", *scripts]:
            needed = {"launch.sh": own.keys(), "stop.sh": ()}.get(script, ("VIME_NODE_DEVICES",))
            exported = {"VIME_NODE": node.name} | {name: value for name, value in own.items() if name in needed}
            purpose = _PURPOSES[script].format(job=job.name, node=node.name)
            files[f"nodes/{node.name}/{script}"] = fill(
                "node.sh", compiled, script=script, purpose=purpose, own=exported
            )
    return files


def _settings(node: NodeLayout) -> dict[str, str]:
    """A node's variables. If the interface is empty, launch.sh finds it."""
    address = {"VIME_NODE_ADDRESS": node.address} if node.address and not is_host_name(node.address) else {}
    return address | {
        "VIME_NODE_INTERFACE": node.interface or ("lo" if address and str(node.address).startswith("127.") else ""),
        "VIME_NODE_DEVICES": ",".join(map(str, node.devices)),
        "VIME_NUM_DEVICES": str(len(node.devices)),
    }


def _common_settings(compiled: JobFile) -> dict[str, str]:
    first, *others = map(_settings, compiled.layout.nodes)
    first.pop("VIME_NODE_ADDRESS", None)
    return {name: value for name, value in first.items() if all(other[name] == value for other in others)}


def _launch_context(compiled: JobFile) -> dict[str, Any]:
    job, nodes, common = compiled.job, compiled.layout.nodes, _common_settings(compiled)
    variables = [*environment.shared_variables(job, compiled.layout.ports), *environment.ray_variables(job)]
    if not job.hardware.is_ascend:
        common.pop("VIME_NODE_DEVICES", None)
    return {
        "variables": [v for v in variables if v.name not in job.env and v.name not in job.secrets],
        "address_variables": environment.address_variables(job),
        "interface_variables": environment.interface_variables(job),
        "cleared_variables": environment.CLEARED_VARIABLES,
        "common": common,
        "has_host_names": any(node.address and is_host_name(node.address) for node in nodes),
        "finds_interface": not all(_settings(node)["VIME_NODE_INTERFACE"] for node in nodes),
        "node_resource": node_resource("$VIME_NODE"),
    }


def _runtime_env(compiled: JobFile) -> dict[str, Any]:
    """Builds Ray's runtime environment. Ray expands `$X` in it, so values with a `$` are left to launch.sh."""
    job, ports = compiled.job, compiled.layout.ports
    shared = {v.name: v.value for v in environment.shared_variables(job, ports) if v.name not in job.secrets}
    # kubernetes.yaml repeats each file, so there all of `env` is left to launch.sh.
    left_out = job.env if job.cluster.kubernetes else ()
    literal = {name: value for name, value in (shared | job.env).items() if "$" not in value and name not in left_out}
    # Ray itself runs with a private home, and the job gets the user's back.
    return {"env_vars": literal | {"HOME": "${VIME_USER_HOME}"}}

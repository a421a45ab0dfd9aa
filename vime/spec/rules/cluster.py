"""Rules on nodes, devices and ports."""

import ipaddress
import re
from collections.abc import Iterator
from itertools import combinations, pairwise

from vime.spec.models import Job
from vime.spec.models.cluster import PORTS_PER_JOB, SCHEDULERS, is_host_name, port_range
from vime.spec.planning.layout import PINNABLE_PORTS, PortLayout
from vime.spec.rules.base import Problems, error, rule, warning

_EPHEMERAL_PORTS = port_range(32768, 28232)
_DERIVED_SLURM_OPTIONS = {"nodes", "gres", "ntasks", "ntasks-per-node", "gpus", "gpus-per-node", "wrap"}


def _device_lists(job: Job) -> Iterator[tuple[tuple[str, ...], tuple[int, ...]]]:
    shared = job.cluster.devices
    nodes = job.cluster.nodes or ()
    if not nodes or any(node.devices == shared for node in nodes):
        yield ("cluster.devices", "cluster.devices_per_node"), shared
    for index, node in enumerate(nodes):
        if node.devices != shared:
            yield (f"cluster.nodes.{index}.devices",), node.devices


@rule("error")
def nodes_and_slurm(job: Job) -> Problems:
    """The spec has more than one of `cluster.nodes`, `slurm`, `platform` and `kubernetes`.

    Each says where the nodes come from, so only one could be used.

    Fails: cluster.slurm.nodes=1; cluster.nodes=[{name: a, address: 192.0.2.1}]
    Passes: cluster.slurm.nodes=1
    """
    if len(given := [name for name in ("nodes", *SCHEDULERS) if getattr(job.cluster, name)]) > 1:
        hint = f"keep one; `{given[0]}: null` drops what a base file gives"
        yield error(f"cluster.{given[1]}", f"cluster has both `{given[0]}` and `{given[1]}`", hint)


@rule("error", after=[nodes_and_slurm])
def device_ids(job: Job) -> Problems:
    """A node's devices are out of order, repeated, or not on this hardware.

    CANN sees no device at all when the visible ids are not in ascending order, and silently drops ids that do not
    exist.

    Fails: cluster.devices=[0, 2, 4, 6, 1, 3, 5, 7]
    Passes: cluster.devices=[0, 1, 2, 3, 4, 5, 6, 7]
    """
    cluster, most = job.cluster, job.hardware.max_devices_per_node
    for keys, ids in _device_lists(job):
        if max(ids) < most and any(left >= right for left, right in pairwise(ids)):
            yield error(keys, f"device ids must ascend, but are {list(ids)}", f"write {sorted(set(ids))}")
        elif max(ids) >= most:
            message = f"device {max(ids)} is used, but a node of {cluster.hardware} has at most {most} devices"
            yield error(keys, message, f"use at most {most} devices, with ids from 0 to {most - 1}; add nodes for more")
    if len(cluster.devices) != cluster.devices_per_node:
        message = f"devices_per_node is {cluster.devices_per_node}, but `devices` lists {len(cluster.devices)}"
        yield error("cluster.devices_per_node", message, "remove devices_per_node; the list gives the number")


@rule("warning", after=[device_ids])
def device_offset(job: Job) -> Problems:
    """A node's device ids do not start at 0.

    CANN numbers only the devices that it can see, from 0. In a container that is given only some devices, these ids
    mean other devices, or none. If the whole node is visible, ignore this rule.

    Fails: cluster.devices=[8, 9, 10, 11, 12, 13, 14, 15]
    Passes: cluster.devices=[0, 1, 2, 3, 4, 5, 6, 7]
    """
    for keys, ids in _device_lists(job):
        if ids[0] and job.hardware.is_ascend and not job.cluster.is_on_platform:
            message = f"device ids start at {ids[0]}, and CANN counts only the devices that it can see"
            yield warning(keys, message, "if every device is visible there, add device-offset to lint.ignore")


def _is_loopback(address: str) -> bool:
    return address.lower() == "localhost" if is_host_name(address) else address.startswith("127.")


@rule("error")
def node_identity(job: Job) -> Problems:
    """Two nodes share a name or an address, or an address cannot be reached by the others.

    The ranks would wait for each other until Gloo or HCCL times out. Nodes on `cpu` may use loopback addresses, if
    all of them do.

    Fails: cluster.nodes=[{name: a, address: 192.0.2.1}, {name: b, address: 192.0.2.1}]
    Passes: cluster.nodes=[{name: a, address: 192.0.2.1}, {name: b, address: 192.0.2.2}]
    """
    nodes = job.cluster.nodes or ()
    may_loop = len(nodes) == 1 or not job.hardware.is_ascend
    may_loop = may_loop and all(_is_loopback(node.address) for node in nodes)
    names: dict[str, int] = {}
    addresses: dict[str, int] = {}
    for index, node in enumerate(nodes):
        key, address = f"cluster.nodes.{index}", node.address
        number = None if is_host_name(address) else ipaddress.IPv4Address(address)
        # Each name is a folder, and some file systems ignore case.
        if names.setdefault(node.name.lower(), index) != index:
            yield error(f"{key}.name", f"two nodes are named {node.name}", "give each its own name")
        hint = "give each node the address that the others reach it on"
        if (first := addresses.setdefault(address.lower(), index)) != index:
            yield error(f"{key}.address", f"{nodes[first].name} and {node.name} are both at {address}", hint)
        elif (number and (number.is_unspecified or number.is_multicast)) or (_is_loopback(address) and not may_loop):
            yield error(f"{key}.address", f"no other node can reach {node.name} at {address}", hint)
        elif node.interface == "lo" and not may_loop and len(nodes) > 1:
            message = f"no other node can reach {node.name} through the loopback interface"
            yield error(f"{key}.interface", message, "remove it: the one that owns the address is the default")


@rule("error")
def port_clash(job: Job) -> Problems:
    """Two of the job's ports are the same.

    The second process that binds the port fails, which usually shows as a Ray or HCCL timeout. A port that you set
    must differ from the others that you set, and from those that vime takes from the job's block. `vime plan` lists
    them.

    Fails: cluster.ports={ray: 25010, hccl_host: 25000-25050}
    Passes: cluster.ports={ray: 24999, hccl_host: 25000-25050}
    """
    used = {name: ports for name, ports in PortLayout.of(job) if ports}
    spans = {name: port_range(ports, 1) if isinstance(ports, int) else ports for name, ports in used.items()}
    for (name, one), (other_name, other) in combinations(spans.items(), 2):
        if one.first <= other.last and other.first <= one.last:
            keys = [f"cluster.ports.{each}" for each in (name, other_name) if each in PINNABLE_PORTS]
            message = f"port {max(one.first, other.first)} is used for both {name} and {other_name}"
            block = port_range(job.cluster.ports.base, PORTS_PER_JOB)
            yield error(keys, message, f"pin ports apart from each other and outside {block}, or not at all")


@rule("error", "warning", after=[port_clash, device_ids])
def port_supply(job: Job) -> Problems:
    """Ports are in the ephemeral range, or are too few.

    Linux uses the ports 32768-60999 for outgoing connections, so a port in that range is sometimes busy. HCCL needs a
    port on a device for each process there, and a port on the host for each device.

    Fails: cluster.ports.base=40000
    Passes: cluster.ports.base=22000
    """
    ports, block = job.cluster.ports, port_range(job.cluster.ports.base, PORTS_PER_JOB)
    spans = {"base": block, "ray": port_range(ports.ray, 1), "dashboard": port_range(ports.dashboard, 1)}
    if job.hardware.is_ascend:
        spans |= {"hccl_host": ports.hccl_host, "hccl_npu": ports.hccl_npu}
        if job.is_colocated and ports.hccl_npu.first == ports.hccl_npu.last:
            message = "a trainer and an engine share each device, but HCCL has one port on it"
            yield error("cluster.ports.hccl_npu", message, "give a wider range, or remove the key")
        devices = max(len(ids) for _, ids in _device_lists(job))
        if (count := ports.hccl_host.last - ports.hccl_host.first + 1) < 2 * devices:
            message = f"HCCL has {count} ports on the host for {devices} devices"
            yield warning("cluster.ports.hccl_host", message, f"give it at least {2 * devices}")
    for name, span in spans.items():
        is_own = name == "base" or not block.first <= span.first <= block.last
        if is_own and span.first <= _EPHEMERAL_PORTS.last and span.last >= _EPHEMERAL_PORTS.first:
            message = f"any connection may take a port in {_EPHEMERAL_PORTS}, where {name} lies"
            highest = _EPHEMERAL_PORTS.first - (PORTS_PER_JOB if name == "base" else 1)
            yield warning(f"cluster.ports.{name}", message, f"keep it at or below {highest}")


@rule("error")
def slurm_option(job: Job) -> Problems:
    """An sbatch option is one that vime derives, or cannot be written on one line.

    The job runs one task on each node, with the devices that the spec uses.

    Fails: cluster.slurm={nodes: 1, options: {ntasks: 8}}
    Passes: cluster.slurm={nodes: 1, options: {partition: ascend}}
    """
    for name, value in job.cluster.slurm.options.items() if job.cluster.slurm else ():
        key = f"cluster.slurm.options.{name}"
        if name.lstrip("-").replace("_", "-") in _DERIVED_SLURM_OPTIONS:
            yield error(key, f"vime derives the sbatch option {name}", "remove it; see slurm.nodes and gres")
        elif not re.fullmatch(r"[a-z][a-z0-9_-]+", name):
            yield error(key, f"{name!r} is not a long option of sbatch", "write its long name, such as `partition`")
        elif isinstance(value, dict | list) or not str(value).isprintable():
            yield error(key, f"the sbatch option {name} must be one line of text", "join items with commas")

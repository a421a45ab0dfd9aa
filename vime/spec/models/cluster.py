"""The `cluster` and `container` sections: where a job runs."""

import ipaddress
import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, WithJsonSchema

from vime import __version__
from vime.spec.models.base import Section, derived, expected, key, matching, required, section
from vime.spec.models.kubernetes import Kubernetes
from vime.spec.models.values import ANY_CASE, MAX_NODES, Arguments, Count, NonEmptyText, Size, Text

PORTS_PER_JOB = 1000
SCHEDULERS = ("slurm", "platform", "kubernetes")


class _Span(NamedTuple):
    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.first}-{self.last}"


def _span(value: Any) -> _Span:
    match = re.fullmatch(r"(\d{1,5}) ?- ?(\d{1,5})", str(value), re.ASCII)
    if not match or not 1024 <= int(match[1]) <= int(match[2]) <= 65535:
        raise expected("a range of ports from 1024 to 65535, such as 25000-25099")
    return _Span(int(match[1]), int(match[2]))


def port_range(first: int, count: int) -> _Span:
    return _Span(first, first + count - 1)


def is_host_name(address: str) -> bool:
    """Whether this is a host name. Text that ends in a number is taken for a mistyped IPv4 address."""
    label = r"[a-z0-9]([\w-]{0,61}[a-z0-9])?"
    return len(address) <= 253 and bool(re.fullmatch(rf"({label}\.)*(?!\d+$){label}", address, re.I | re.ASCII))


def _address(text: str) -> str:
    if is_host_name(text):
        return text
    try:
        return str(ipaddress.IPv4Address(text))
    except ValueError:
        raise expected("an IPv4 address or a host name", "write it without a port, a user or a prefix length") from None


Port = Annotated[int, Field(ge=1024, le=65535)]
PortRange = Annotated[_Span, BeforeValidator(_span), PlainSerializer(str), WithJsonSchema({"type": "string"})]
DeviceIds = Annotated[tuple[Annotated[int, Field(ge=0, le=63)], ...], Field(min_length=1, max_length=64)]
NodeName = Annotated[
    str, matching(r"[A-Za-z0-9][\w.-]{0,62}", "up to 63 letters, digits, dots, hyphens and underscores")
]
Interface = Annotated[str, matching(r"\w[\w.:@-]{0,14}", "one interface's exact name, such as enp67s0f5")]


class Node(Section):
    name: NodeName = required("The node's name, and its folder under nodes/.")
    address: Annotated[str, AfterValidator(_address)] = required(
        "The IPv4 address or host name that other nodes reach it on."
    )
    interface: Interface | None = key(
        None, "The node's network interface. Default: the one that has the node's address."
    )
    devices: DeviceIds = derived("The device ids to use on it, ascending. Default: cluster.devices.")


class Slurm(Section):
    nodes: int = required("How many nodes to ask for.", ge=1, le=MAX_NODES)
    gres: Annotated[str, matching(r"[\w:.-]+", "a resource name, such as npu")] = key(
        "npu", "The name of the device resource (GRES) in the site's Slurm."
    )
    options: Arguments = key({}, "More sbatch options by their long names, such as {partition: ascend}.")


class Platform(Section):
    nodes: int = required("How many nodes the platform runs start.sh on.", ge=1, le=MAX_NODES)


class Ports(Section):
    base: int = key(21000, "The first of the job's block of 1,000 ports.", ge=1024, le=64536)
    ray: Port = derived("Ray's port on the head. Default: base.")
    dashboard: Port = derived("The port of Ray's dashboard, on the head's loopback. Default: base + 1.")
    hccl_host: PortRange = derived("HCCL's ports on the host. Default: base + 200 to base + 299.")
    hccl_npu: PortRange = derived("HCCL's ports on the devices. Default: base + 300 to base + 399.")


class Cluster(Section):
    hardware: Annotated[Literal["a2", "a2-32g", "a3", "cpu"], ANY_CASE] = required(
        "a2 (910B, 8 x 64 GB), a2-32g (910B, 8 x 32 GB), a3 (910C, 16 x 64 GB) or cpu (2 stand-in devices)."
    )
    devices_per_node: int = derived("Devices to use on each node. Default: the hardware's.", ge=1, le=64)
    devices: DeviceIds = derived("The device ids to use on every node, ascending. Default: from 0 up.")
    host_memory: Size | None = key(
        None, "A node's host memory, such as 1TiB. If it is set, lint checks that the job fits."
    )
    cann_path: NonEmptyText = key("/usr/local/Ascend", "Where CANN is installed.")
    nodes: Annotated[tuple[Node, ...], Field(min_length=1, max_length=MAX_NODES)] | None = derived(
        "The nodes; the first is the head. Default: one node, `local`, on 127.0.0.1."
    )
    slurm: Slurm | None = key(None, "Take the nodes from Slurm, instead of `nodes`.")
    platform: Platform | None = key(
        None, "Instead of `nodes`: a platform, such as ModelArts, runs start.sh on each node."
    )
    kubernetes: Kubernetes | None = key(None, "Instead of `nodes`: run as pods, from kubernetes.yaml.")
    ports: Ports = section(Ports, "The job's ports. Jobs can share a host if their blocks of ports do not overlap.")
    dashboard: bool = key(True, "Run Ray's dashboard. Without it a job starts a few seconds sooner.")
    join_timeout: Count = key(600, "Seconds that the nodes wait for each other, and for a lost node to rejoin.")

    @property
    def scheduler(self) -> str | None:
        """The key of what chooses the nodes, if the spec does not list them."""
        return next((name for name in SCHEDULERS if getattr(self, name)), None)

    @property
    def is_on_platform(self) -> bool:
        """Whether something else starts the containers, and runs start.sh in them."""
        return bool(self.platform or self.kubernetes)

    @property
    def node_sizes(self) -> list[int]:
        """How many devices the job uses on each node."""
        if self.nodes:
            return [len(node.devices) for node in self.nodes]
        return [len(self.devices)] * (getattr(self, self.scheduler).nodes if self.scheduler else 1)


class Container(Section):
    image: Annotated[str, matching(r"\w[\w./:@-]*", f"an image's name, such as vime:{__version__}-a2")] = derived(
        "The image. Default: the local tag that docker/build.sh makes. With `runtime: upstream`, its published image."
    )
    mounts: tuple[NonEmptyText, ...] = key(
        (), "More mounts, as PATH, HOST:INSIDE or HOST:INSIDE:ro. The job's own paths need not be listed."
    )
    shm_size: Size = key(64 << 30, "The size of /dev/shm.")
    privileged: bool = derived("Run privileged. Default: true on Ascend, except under Kubernetes.")
    user: NonEmptyText | None = key(None, "The user inside the container, as `docker run --user` takes it.")
    npu_smi: NonEmptyText | None = key(None, "npu-smi's path on the host. Default: the one on PATH.")
    args: tuple[Text, ...] = key((), "More arguments for `docker run`.")

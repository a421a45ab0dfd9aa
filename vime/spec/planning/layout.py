"""Assigns nodes, devices and ports to trainer ranks and engines. Rules, plan, templates and runtime all use it."""

from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Self

from vime.spec.models import Job
from vime.spec.models.base import Section
from vime.spec.models.cluster import PortRange, port_range

PINNABLE_PORTS = ("ray", "dashboard", "hccl_host", "hccl_npu")


class NodeLayout(Section):
    name: str
    address: str | None = None  # None if a scheduler chooses the node
    interface: str | None = None
    devices: tuple[int, ...]


class Slot(Section):
    """One device of one node."""

    node: str
    device: int


class EnginePart(Section):
    """An engine's devices on one node."""

    node: str
    devices: tuple[int, ...]


class EngineLayout(Section):
    """An engine's place. `node` is its first node, which serves its requests, and `devices` are those on that node."""

    index: int
    node: str
    devices: tuple[int, ...]
    port: int
    other_parts: tuple[EnginePart, ...] | None = None

    @classmethod
    def on(cls, slots: list[tuple[NodeLayout, int]], index: int, ports: "PortLayout") -> Self:
        """An engine on these nodes and places among their devices."""
        first, *others = (
            EnginePart(node=node.name, devices=tuple(node.devices[place] for _, place in own))
            for node, own in groupby(slots, key=lambda slot: slot[0])
        )
        port = ports.engines.first + slots[0][1]
        return cls(index=index, node=first.node, devices=first.devices, port=port, other_parts=tuple(others) or None)

    @property
    def parts(self) -> tuple[EnginePart, ...]:
        """The engine's devices on each node, in the order of vLLM's node ranks."""
        return (EnginePart(node=self.node, devices=self.devices), *(self.other_parts or ()))

    @property
    def slots(self) -> tuple[Slot, ...]:
        """All of the engine's devices, in the order of its workers' ranks."""
        return tuple(Slot(node=part.node, device=device) for part in self.parts for device in part.devices)


class PortLayout(Section):
    # On the head.
    ray: int
    dashboard: int
    supervisor: int
    ray_client: int
    autoscaler_metrics: int
    dashboard_metrics: int
    # On the node of the trainer's first rank.
    trainer: int
    weight_sync: int
    # On every node.
    node_manager: int
    object_manager: int
    agent_http: int
    agent_grpc: int
    runtime_env_agent: int
    node_metrics: int
    engines: PortRange
    hccl_host: PortRange
    hccl_npu: PortRange
    ray_workers: PortRange
    # On the first node of an engine that spans nodes. No node is the first of two such engines.
    engine_rendezvous: int | None = None
    engine_handshake: int | None = None

    @classmethod
    def of(cls, job: Job) -> Self:
        ports = job.cluster.ports
        pinned = {name: getattr(ports, name) for name in PINNABLE_PORTS}
        ranges = {
            "engines": port_range(ports.base + 100, 64),
            "ray_workers": port_range(ports.base + 500, 500),
        }
        spans = bool(engine_devices_by_node(job))
        across_nodes = {
            "engine_rendezvous": ports.base + 164 if spans else None,
            "engine_handshake": ports.base + 165 if spans and job.rollout.data_parallel > 1 else None,
        }
        # A single port's place in the block is its place among the fields above.
        in_order = {name: ports.base + offset for offset, name in enumerate(cls.model_fields)}
        return cls.model_construct(None, **(in_order | ranges | across_nodes | pinned))


class Layout(Section):
    """The placement of a job. Devices are assigned in the order of the nodes: first to the trainer, then to engines."""

    nodes: tuple[NodeLayout, ...]
    trainer: tuple[Slot, ...]  # by rank
    engines: tuple[EngineLayout, ...]
    ports: PortLayout
    data_parallel: int
    samples_per_step: int
    updates_per_step: int

    @classmethod
    def of(cls, job: Job) -> Self:
        """The layout of a job that the rules have passed."""
        nodes, ports = nodes_of(job), PortLayout.of(job)
        slots = [(node, place) for node in nodes for place in range(len(node.devices))]
        width, start = job.rollout.devices_per_engine, first_engine_slot(job)
        firsts = range(start, min(start + job.rollout.devices, len(slots)), width)
        engines = (EngineLayout.on(slots[first : first + width], index, ports) for index, first in enumerate(firsts))
        trainer = (Slot(node=node.name, device=node.devices[at]) for node, at in slots[: trainer_size(job)])
        return cls(
            nodes=nodes,
            trainer=tuple(trainer),
            engines=tuple(engines),
            ports=ports,
            data_parallel=num_replicas(job),
            samples_per_step=samples_per_step(job),
            updates_per_step=updates_per_step(job),
        )

    @property
    def head(self) -> NodeLayout:
        return self.nodes[0]

    @cached_property
    def nodes_by_name(self) -> dict[str, NodeLayout]:
        return {node.name: node for node in self.nodes}

    def engine_devices(self, node: str) -> list[int]:
        """The devices of a node that engines use."""
        parts = (part for engine in self.engines for part in engine.parts if part.node == node)
        return [device for part in parts for device in part.devices]


def nodes_of(job: Job) -> tuple[NodeLayout, ...]:
    cluster = job.cluster
    if cluster.nodes:
        return tuple(NodeLayout(**dict(node)) for node in cluster.nodes)
    return tuple(NodeLayout(name=f"node-{index}", devices=cluster.devices) for index in range(len(cluster.node_sizes)))


def trainer_size(job: Job) -> int:
    return job.train.devices if job.trains else 0


def first_engine_slot(job: Job) -> int:
    return 0 if job.is_colocated else trainer_size(job)


def engine_devices_by_node(job: Job) -> list[list[int]]:
    """For each engine that spans nodes, the number of its devices on each of its nodes."""
    start, width = first_engine_slot(job), job.rollout.devices_per_engine
    ends = (end - start for end in accumulate(job.cluster.node_sizes[:-1]))
    cuts = (end for end in ends if 0 < end < job.rollout.devices and end % width)
    edges = ([0, *(cut % width for cut in own), width] for _, own in groupby(cuts, key=lambda cut: cut // width))
    return [[last - first for first, last in pairwise(each)] for each in edges]


def devices_per_replica(job: Job) -> int:
    """Trainer devices that work on the same micro-batch."""
    parallel = job.train.parallel
    return parallel.tensor * parallel.pipeline * parallel.context


def num_replicas(job: Job) -> int:
    return job.train.devices // devices_per_replica(job)


def stage_layers(job: Job, num_layers: int) -> list[int] | None:
    """The number of layers in each pipeline stage, or None if they do not divide."""
    parallel = job.train.parallel
    first = [parallel.first_stage_layers] if parallel.first_stage_layers else []
    last = [parallel.last_stage_layers] if parallel.last_stage_layers else []
    stages, layers = parallel.pipeline - len(first + last), num_layers - sum(first + last)
    if stages == layers == 0:
        return first + last
    if 0 < stages <= layers and layers % stages == 0:
        return first + [layers // stages] * stages + last
    return None


def longest_sample(job: Job) -> int:
    """The most tokens in a sample. Several turns may fill the whole context."""
    if job.rollout.is_multi_turn:
        return job.rollout.max_context_tokens
    return job.data.max_prompt_tokens + job.rollout.max_response_tokens


def samples_per_step(job: Job) -> int:
    return job.rollout.prompts_per_step * job.rollout.samples_per_prompt


def updates_per_step(job: Job) -> int:
    return samples_per_step(job) // job.train.samples_per_update


def node_resource(name: str) -> str:
    """The Ray resource that identifies a node. Under Slurm, its address is not known in advance."""
    return f"vime_node_{name}"


def divisors(number: int, most: int = 256) -> list[int]:
    return [size for size in range(1, min(number, most) + 1) if number % size == 0]


def uneven_ends(layers: int, stages: int) -> tuple[int, int] | None:
    """Finds layer counts for the first and last stage, which also hold the embeddings, that leave the rest equal."""
    for each in (-(-layers // stages), layers // stages):
        if each and (ends := layers - each * (stages - 2)) >= 2:
            return ends - ends // 2, ends // 2
    return None

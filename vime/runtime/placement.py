"""Puts Ray actors where the layout says. Ray is imported late, since engines import this module too."""

import os
from typing import Any

from vime.spec.job_file import JobFile

# Set by launch.sh, and inherited by every process of the node.
ADDRESS_VARIABLE = "VIME_NODE_ADDRESS"
NODE_RESOURCE_PREFIX = "vime_node_"


def own_address() -> str:
    return os.environ.get(ADDRESS_VARIABLE, "127.0.0.1")


def start_actor(actor_class: type, compiled: JobFile, node: str, num_devices: int, *args: Any) -> Any:
    """An actor pinned to `node`. It takes its device ids from the layout; Ray only counts them."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    job = compiled.job
    options = {
        "num_cpus": 0,
        "resources": {job.hardware.resource: num_devices},
        "scheduling_strategy": NodeAffinitySchedulingStrategy(ray_node(node)["NodeID"], soft=False),
    }
    return ray.remote(actor_class).options(**options).remote(*args)


def ray_node(name: str) -> dict[str, Any]:
    import ray

    return next(n for n in ray.nodes() if n["Alive"] and NODE_RESOURCE_PREFIX + name in n["Resources"])

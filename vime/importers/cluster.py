"""Imports `cluster` from a script's devices and its `ray start`."""

import ipaddress
import json
import re
from typing import Any

from vime.importers.draft import Draft
from vime.importers.launch import TrainingCommand, flag_value
from vime.importers.options import typed
from vime.spec.loading.placeholders import placeholder
from vime.spec.models.hardware import HARDWARE

VISIBLE_DEVICES = ("ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_MAX_LISTED_NODES = 256


def _visible_devices(launch: TrainingCommand) -> list[int]:
    text = next((launch.env[name] for name in VISIBLE_DEVICES if name in launch.env), "")
    return sorted({int(id) for id in text.split(",")}) if re.fullmatch(r"[0-9]{1,2}(,[0-9]{1,2})*", text) else []


def devices_on_a_node(launch: TrainingCommand) -> int | None:
    """The number of devices on a node, from `ray start` or else from the visible devices."""
    try:
        count = json.loads(flag_value(launch.ray_start, "--resources") or "{}")["NPU"]
    except (ValueError, KeyError, TypeError, RecursionError):
        count = len(_visible_devices(launch)) or typed(flag_value(launch.ray_start, "--num-gpus") or "0")
    return count if type(count) is int and count > 0 else None


def import_cluster(draft: Draft, launch: TrainingCommand, total: Any, per_node: Any, hardware: str | None) -> None:
    """Sets `cluster`. `total` and `per_node` count devices, and either may be a placeholder."""
    visible = _visible_devices(launch)
    if hardware is None:
        seen = max(per_node if type(per_node) is int else 0, *(id + 1 for id in visible), 0)
        hardware = "a3" if seen > HARDWARE["a2"].devices_per_node else "a2"
        draft.set("cluster.hardware", hardware, "assumed from the devices on a node; --hardware names it")
    else:
        draft.set("cluster.hardware", hardware)
    if type(total) is not int or type(per_node) is not int or min(total, per_node) < 1:
        draft.set("cluster.devices_per_node", per_node if per_node != HARDWARE[hardware].devices_per_node else None)
        draft.set("cluster.nodes", placeholder("a name and an address for each node, or no key for one node"))
        return
    used, num_nodes = min(total, per_node), -(-total // per_node)
    if len(visible) >= used and visible[:used] != list(range(used)):
        draft.set("cluster.devices", visible[:used])
    elif used != HARDWARE[hardware].devices_per_node:
        draft.set("cluster.devices_per_node", used)
    if num_nodes > _MAX_LISTED_NODES:
        draft.set("cluster.nodes", placeholder(f"{num_nodes} names and addresses"))
    elif num_nodes > 1:
        addresses = [_head_address(launch), *[placeholder("its address")] * (num_nodes - 1)]
        nodes = [{"name": f"node-{at}", "address": address} for at, address in enumerate(addresses, 1)]
        draft.set("cluster.nodes", nodes)


def _head_address(launch: TrainingCommand) -> str:
    try:
        address = ipaddress.IPv4Address(flag_value(launch.ray_start, "--node-ip-address") or "")
        if not address.is_loopback and not address.is_unspecified:
            return str(address)
    except ValueError:
        pass
    return placeholder("the head's address")

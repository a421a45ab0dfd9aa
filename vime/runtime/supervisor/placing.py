"""Finds a node's place in the job: from a host name, or from the variables of the platform that has started it."""

import os
import re
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

from ..system import records
from ..system.environment import GIVEN_DEVICES_VARIABLE, HEAD_ADDRESS_VARIABLE, NODE_ADDRESS_VARIABLE
from ..system.errors import JobError
from ..system.network import address_towards, interfaces_by_address, resolve
from .beacon import read_beacon
from .config import NodeConfig

# The user's own; Volcano's and ModelArts'; an Indexed Job's; an AscendJob's.
RANK_VARIABLES = ("VIME_NODE_RANK", "VC_TASK_INDEX", "JOB_COMPLETION_INDEX", "RANK")
_SIZE_VARIABLE = re.compile(r"MA_NUM_HOSTS|VC_\w+_NUM")
_HOSTS_VARIABLE = re.compile(r"VC_\w+_HOSTS")
_ADDRESS_VARIABLES = ("POD_IP", "MA_CURRENT_IP")
# They describe one group of processes for torchrun, and the job makes several groups of its own.
_TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK_TABLE_FILE")
_LOOPBACK = "127.0.0.1"
_NO_ADDRESS = f"this node's address is not known; set {NODE_ADDRESS_VARIABLE} to the one that the others reach"

T = TypeVar("T")


def address_of(config: NodeConfig, seen_from: str) -> str:
    """The IPv4 address of `config.node`, whose address in the spec may be a host name."""
    host = str(config.addresses[config.node])
    if not (address := resolve(host)):
        raise JobError(f"{seen_from} cannot resolve {host}, the address of {config.node}; correct cluster.nodes")
    if address == host or not address.startswith("127."):
        return address
    if not config.workers:
        return _LOOPBACK
    # A host's own name often resolves to loopback.
    peer = resolve(str(config.addresses[config.workers[0] if config.node == config.head else config.head]))
    if config.node != seen_from or not (peer and (own := address_towards(peer))):
        raise JobError(f"on {seen_from}, {host} is a loopback address; give {config.node} its IPv4 address instead")
    return own


def launch_in_place(config: NodeConfig, command: list[str]) -> NoReturn:
    """Replaces this process by launch.sh, with the variables that a node's own script would set."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # a container's first process has no default action
    if "--detach" in command:
        raise JobError("leave out --detach, since the platform ends what a command leaves behind")
    is_alone = "--rehearse" in command or "--doctor" in command
    node = list(config.addresses)[0 if "--rehearse" in command else _rank(config)]
    env = {name: value for name, value in os.environ.items() if name not in _TORCHRUN_VARIABLES}
    env |= {"VIME_NODE": node, **_given_devices(config)}
    if is_alone or not config.workers:
        head = own = _LOOPBACK
    elif node == config.head:
        head = own = _stated_address() or _wait_for(config, _address_among_peers, _NO_ADDRESS)
    else:
        head, token = _find_head(config)
        own = _stated_address() or _wait_for(config, lambda: address_towards(head), f"there is no route to {head}")
        env |= {"RAY_AUTH_TOKEN": token} if token else {}
    if not is_alone:
        if node == config.head:  # after `kubectl delete` and `apply`, the earlier start may still be saving
            _wait_for(config, lambda: not records.is_locked(config.output), f"another start has {config.output}")
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until the supervisor can take it
    os.execvpe(command[0], command, env | {HEAD_ADDRESS_VARIABLE: head, NODE_ADDRESS_VARIABLE: own})


def _rank(config: NodeConfig) -> int:
    size, key = len(config.addresses), f"cluster.{config.platform}.nodes"
    name = next((name for name in RANK_VARIABLES if os.environ.get(name)), None)
    if name != RANK_VARIABLES[0]:
        if len(list(filter(_HOSTS_VARIABLE.fullmatch, os.environ))) > 1:
            raise JobError(f"each of Volcano's tasks counts from 0; use one task, or set {RANK_VARIABLES[0]}")
        for variable in filter(_SIZE_VARIABLE.fullmatch, os.environ):
            if os.environ[variable] != str(size):
                raise JobError(f"{variable} is {os.environ[variable]}, and {key} is {size}; make them equal")
    if name is None and size > 1:
        raise JobError(f"none of {', '.join(RANK_VARIABLES)} gives this node's rank; set the first, counting from 0")
    if not (rank := os.environ[name] if name else "0").isdecimal() or int(rank) >= size:
        raise JobError(f"{name} is {rank}, and {key} is {size}; run start.sh once on each of that many nodes")
    return int(rank)


def _given_devices(config: NodeConfig) -> dict[str, str]:
    """Checks that the platform has given this node enough devices, and returns the variable that lists them.

    A container usually sees only its own, numbered from 0, and needs no list.
    """
    if config.job["cluster"]["hardware"] == "cpu":
        return {}
    needed, stated = len(config.job["cluster"]["devices"]), os.environ.get("MA_NUM_GPUS", "")
    given = sorted(map(int, re.findall(r"\d+", os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ""))))
    if (count := len(given) or (int(stated) if stated.isdecimal() else needed)) < needed:
        raise JobError(
            f"the platform has given this node {count} devices, and the job needs {needed}; "
            "ask for more, or lower cluster.devices_per_node"
        )
    return {GIVEN_DEVICES_VARIABLE: ",".join(map(str, given[:needed]))} if given else {}


def _stated_address() -> str | None:
    stated, owned = (os.environ.get(name, "") for name in _ADDRESS_VARIABLES), interfaces_by_address()
    return os.environ.get(NODE_ADDRESS_VARIABLE) or next((address for address in stated if address in owned), None)


def _address_among_peers() -> str | None:
    """The head's address. The platform's host names may take a while to resolve."""
    outward = [address for address in interfaces_by_address() if not address.startswith("127.")]
    if len(outward) == 1:
        return outward[0]
    hosts = [host for name in filter(_HOSTS_VARIABLE.fullmatch, os.environ) for host in os.environ[name].split(",")]
    for host in hosts[:2] or [os.environ.get("MASTER_ADDR", socket.gethostname())]:
        if (peer := resolve(host)) and (address := address_towards(peer)) in outward:
            return address
    return None


def _find_head(config: NodeConfig) -> tuple[str, str | None]:
    print(f"vime: waiting for the head to write its address in {config.output}", file=sys.stderr, flush=True)
    first = read_beacon(config.output)
    problem = f"the head, {config.head}, has not written to {config.output}; see its log, and share output_root"
    found = _wait_for(config, lambda: now if (now := read_beacon(config.output)) != first else None, problem)
    if not (found["token"] or os.environ.get("RAY_AUTH_TOKEN")):
        raise JobError("the head has a RAY_AUTH_TOKEN, and this node has none; give it to every node, or to none")
    return found["address"], found["token"]


def _wait_for(config: NodeConfig, attempt: Callable[[], T | None], problem: str) -> T:
    deadline = time.monotonic() + config.join_timeout
    while not (result := attempt()):
        if time.monotonic() > deadline:
            raise JobError(f"after cluster.join_timeout ({config.join_timeout} s), {problem}")
        time.sleep(0.2)
    return result

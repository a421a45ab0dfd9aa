"""This host's interfaces and ports."""

import contextlib
import ctypes
import os
import random
import socket
from collections.abc import Iterator

from .errors import JobError

# Below the kernel's ephemeral ports, and not the spec's default block, where a real job may be about to start.
SPARE_BLOCKS = [base for base in range(10000, 32000, 1000) if base != 21000]
_MARKER_OFFSET = 499  # within a block; no job listens on it


class _InterfaceAddress(ctypes.Structure):
    """The start of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def interfaces_by_address() -> dict[str, str]:
    """Maps every IPv4 address, secondary ones too, to its interface. Images often lack the `ip` command."""
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    libc.getifaddrs(ctypes.byref(first))
    found, pointer = {}, first.value
    while pointer:
        entry = _InterfaceAddress.from_address(pointer)
        if entry.address and ctypes.c_ushort.from_address(entry.address).value == socket.AF_INET:
            found[socket.inet_ntoa(ctypes.string_at(entry.address + 4, 4))] = entry.name.decode()
        pointer = entry.next
    libc.freeifaddrs(first)
    return found


def interface_of(address: str) -> str:
    owned = interfaces_by_address()
    if address not in owned:
        raise JobError(
            f"this host does not have the address {address}, only {', '.join(owned)}; "
            "run the script of this host's node, or correct cluster.nodes"
        )
    return owned[address]


def resolve(host: str) -> str | None:
    """The IPv4 address of a host name, or the address itself."""
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        return None


def address_towards(peer: str) -> str | None:
    """The address from which this host reaches another. Connecting a UDP socket sends nothing."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        return str(probe.getsockname()[0])
    return None


def is_port_free(address: str, port: int) -> bool:
    try:
        socket.create_server((address, port)).close()
    except OSError:
        return False
    return True


def free_port_block() -> int:
    """Finds a free cluster.ports.base, in random order so that two callers seldom get the same."""
    for base in random.SystemRandom().sample(SPARE_BLOCKS, len(SPARE_BLOCKS)):
        if all(is_port_free("127.0.0.1", port) for port in range(base, base + _MARKER_OFFSET + 1)):
            return base
    raise OSError("no block of 1,000 ports from 10000 to 32000 is free on this machine")


@contextlib.contextmanager
def reserved_port_block() -> Iterator[int]:
    """Finds a free block and keeps one of its ports open, so that no other caller gets it between two launches."""
    base = free_port_block()
    with socket.create_server(("127.0.0.1", base + _MARKER_OFFSET)):
        yield base


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family)
    except OSError as error:
        raise JobError(
            f"cannot listen on {address}:{port} ({os.strerror(error.errno or 0)}); "
            "if another job has that port, give this one its own cluster.ports.base"
        ) from None

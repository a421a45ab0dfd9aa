"""This host's interfaces and ports."""

import ctypes
import socket

from .verdict import failure


class _InterfaceAddress(ctypes.Structure):
    """The start of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def interfaces_by_address() -> dict[str, str]:
    """Every IPv4 address, secondary ones too. Images often lack the `ip` command."""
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
        raise failure(
            f"this host does not have the address {address}, only {', '.join(owned)}; "
            "run the script of this host's node, or correct cluster.nodes"
        )
    return owned[address]


def is_port_free(address: str, port: int) -> bool:
    try:
        socket.create_server((address, port)).close()
    except OSError:
        return False
    return True

"""Checks the node's address, interface, ports and proxies, without sending anything."""

import socket
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass

from vime.runtime.doctor.base import Problems, Site, error, listed, warning
from vime.runtime.supervisor.config import NodeConfig
from vime.runtime.system.environment import JOB_FILE
from vime.runtime.system.network import interfaces_by_address, is_port_free, resolve
from vime.spec.models.cluster import PORTS_PER_JOB
from vime.spec.planning.layout import PINNABLE_PORTS, PortLayout

KERNEL_SETTINGS = Path("/proc/sys/net/ipv4")
_BASE_KEY = "cluster.ports.base"


def has_address(address: str | None) -> bool:
    """Whether this host has the address or name. A host's own name may resolve to any loopback address."""
    if not (address and (number := resolve(address))):
        return False
    return number in interfaces_by_address() or (number != address and number.startswith("127."))


def check_address(site: Site) -> Problems:
    address, interface, owners = site.address, site.node.interface, interfaces_by_address()
    if site.node.address and not address:
        yield error(f"this host cannot resolve the name {site.node.address}", "correct cluster.nodes")
    if address and not _can_listen_on(address):
        yield error(
            f"this host does not have the address {address}, only {', '.join(owners)}",
            "run the script of this host's node, or correct cluster.nodes",
        )
    owner = owners.get(address or "")
    names = {name for _, name in socket.if_nameindex()} | set(owners.values())
    fix = f"set the node's interface to {owner}" if owner else "correct the node's interface"
    if interface and interface not in names:
        yield error(f"this host has no interface {interface}, only {listed(sorted(names), 8)}", fix)
    elif interface and owner and interface != owner:
        yield warning(f"{address} belongs to {owner}, but gloo and HCCL are told to use {interface}", fix)


def _can_listen_on(address: str) -> bool:
    return has_address(address) or address.startswith("127.")


def check_ports(site: Site) -> Problems:
    config = NodeConfig({JOB_FILE: site.compiled.to_json().encode()}, site.node.name)
    ports = config.listening_ports()
    if site.is_head and config.workers and not site.is_launching:
        ports["supervisor"] = config.ports["supervisor"]
    address = site.address if site.address and _can_listen_on(site.address) else "127.0.0.1"
    for name, port in ports.items():
        if not is_port_free(address, port):
            yield error(f"port {port} ({name}) is taken", f"free it, or choose another {_port_key(site, name)}")
    first, last = map(int, (KERNEL_SETTINGS / "ip_local_port_range").read_text().split())
    is_reserving = (KERNEL_SETTINGS / "ip_local_reserved_ports").read_text().strip()
    exposed = [name for name, port in ports.items() if first <= port <= last]
    if exposed and not is_reserving:
        base, keys = site.job.cluster.ports.base, dict.fromkeys(_port_key(site, name) for name in exposed)
        pinned = [str(ports[name]) for name in exposed if _port_key(site, name) != _BASE_KEY]
        reserved = ",".join([f"{base}-{base + PORTS_PER_JOB - 1}", *pinned])
        yield warning(
            f"this host gives the ports {first}-{last} to outgoing connections, which may take the job's",
            f"move {' and '.join(keys)}, or set net.ipv4.ip_local_reserved_ports={reserved}",
        )


def _port_key(site: Site, name: str) -> str:
    """The key that moves a port. One that the spec pins does not follow the base."""
    ports = site.job.cluster.ports
    is_pinned = name in PINNABLE_PORTS and getattr(ports, name) != ports.base + [*PortLayout.model_fields].index(name)
    return f"cluster.ports.{name}" if is_pinned else _BASE_KEY


def check_proxies(site: Site) -> Problems:
    """Finds private hosts that would be called through a proxy. The supervisor exempts only the listed nodes."""
    proxies = getproxies_environment()
    exempt = {site.node.address and site.address, *(node.address for node in site.compiled.layout.nodes)}
    targets = {f"http://{site.address}": "this node"} if site.address and not site.is_head else {}
    for reward in site.job.custom_rewards.values() if site.is_head else ():
        if reward.url:
            targets[reward.url] = "the reward service"
    for url, what in targets.items():
        scheme, host = urlsplit(url).scheme, urlsplit(url).hostname or ""
        if scheme in proxies and host not in exempt and _is_private(host) and not proxy_bypass(host):
            yield warning(
                f"{scheme}_proxy is set, so requests to {what} at {host} would go to the proxy",
                "add that address to no_proxy, which does not understand ranges",
            )


def _is_private(host: str) -> bool:
    try:
        return ip_address(host).is_private and host != "127.0.0.1"
    except ValueError:
        return False

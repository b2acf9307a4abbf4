"""Where to listen, so that other hosts can reach this one and no more is exposed than that."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import socket
import struct
from typing import NamedTuple

_SIOCGIFADDR = 0x8915


class ListenAddress(NamedTuple):
    bind_to: str  # Empty for every interface.
    host: str  # What peers connect to.


LOOPBACK = ListenAddress("127.0.0.1", "127.0.0.1")


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.strip().rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"HVDLIB_ADDRESS={text!r} is not valid; use HOST:PORT")
    return host.strip("[]"), int(port)


def listen(listen_address: ListenAddress, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in listen_address.bind_to else socket.AF_INET
    # Anyone may fill the backlog, and a full one would cost a peer a second.
    listener = socket.create_server(
        (listen_address.bind_to, port), family=family, backlog=socket.SOMAXCONN
    )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit it.
    return listener


def on_interface(names: str) -> ListenAddress:
    """The first of these comma-separated interfaces that has an IPv4 address on this host."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for name in names.replace(",", " ").split():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                return ListenAddress(address := socket.inet_ntoa(reply[20:24]), address)
    present = ", ".join(name for _, name in socket.if_nameindex())
    raise ValueError(
        f"no network interface in {names!r} has an IPv4 address on {socket.gethostname()}, "
        f"whose interfaces are {present} (HVDLIB_NETWORK_INTERFACES)"
    )


def source_towards(host: str) -> str:
    """This host's address on the route to `host`, IPv4 if possible. Nothing is sent."""
    failure = OSError(f"{host} has no address")
    for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
        except OSError as error:
            failure = error
    raise failure


def is_loopback(host: str) -> bool:
    """By its spelling alone."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def facing(host: str, interfaces: str) -> ListenAddress:
    """The address for peers that can all reach `host`."""
    if interfaces:
        return on_interface(interfaces)
    source = source_towards(host)
    # Debian resolves a host's own name to loopback. Only the others know what it means to them.
    named_here = is_loopback(source) and not is_loopback(host)
    return ListenAddress("", host) if named_here else ListenAddress(source, source)

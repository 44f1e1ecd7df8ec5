"""Where ranks meet, and which address each of them uses."""

import contextlib
import errno
import hashlib
import ipaddress
import os
import secrets
import socket
import struct
import sys
import tempfile
from typing import Any

from graphsdk.errors import ConfigError
from graphsdk.topology.place import JOB_ID, Place

DEFAULT_PORT = 29600
# A name in Linux's abstract namespace vanishes with its process, however that ends.
_HAS_ABSTRACT_SOCKETS = sys.platform == "linux"
_SIOCGIFADDR = 0x8915 if sys.platform == "linux" else 0xC0206921
_LOOPBACK_LABELS = {"localhost", "localhost4", "localhost6", "ip6-localhost", "ip6-loopback"}

Address = str | tuple[str, int]  # a Unix socket, or a host and port


def meeting_point(place: Place) -> Address:
    """Where rank 0 listens."""
    if place.one_machine:
        path = place.table.path.resolve() if place.table.path else ""
        key = os.fsencode(f"{os.getuid()} {path} {os.environ.get(JOB_ID, '')}")
        return _unix(hashlib.sha256(key).hexdigest()[:20])
    server = place.table.cards[0].server_id
    host = _master_addr() or place.table.host_ips.get(server) or (server if _is_ip(server) else "")
    if not host:
        raise ConfigError(
            f"the servers have no place to meet: rank 0's server {server!r} has no host_ip in {place.table}, and its "
            "server_id is not an address. Set MASTER_ADDR to that server's address"
        )
    port = os.environ.get("MASTER_PORT", "").strip() or str(DEFAULT_PORT)
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise ConfigError(f"MASTER_PORT is {port!r}; give a port from 1 to 65535")
    return host, int(port)


def _master_addr() -> str:
    host = os.environ.get("MASTER_ADDR", "").strip()
    try:
        host.encode("idna")  # as the resolver does, whose refusal is no OSError
    except UnicodeError:
        raise ConfigError(f"MASTER_ADDR is {host!r}; give the address or the host name of rank 0's server") from None
    return host


def _unix(name: str) -> str:
    return f"\0graphsdk-{name}" if _HAS_ABSTRACT_SOCKETS else os.path.join(tempfile.gettempdir(), f"graphsdk-{name}")


def private_address(host: str | None) -> Address:
    return _unix(secrets.token_hex(10)) if host is None else (host, 0)


def _is_ip(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(text))
    return False


def is_loopback(address: str) -> bool:
    return _is_ip(address) and ipaddress.ip_address(address).is_loopback


def is_wildcard(address: str) -> bool:
    return _is_ip(address) and ipaddress.ip_address(address).is_unspecified


def is_on_this_machine(address: str) -> bool:
    try:
        listen((address, 0)).close()
    except OSError:
        return False
    return True


def listening_address(host: str) -> str:
    """The IP address to listen on, so as to be reached as `host`.

    Debian and Ubuntu resolve a machine's own name to 127.0.1.1, while other machines resolve it to a real address.
    Which one cannot be known here, so the answer for such a name is the wildcard: all of this machine's addresses.
    """
    if _is_ip(host):
        return host
    resolved = [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    if not is_loopback(resolved[0]) or _means_loopback(host):
        return resolved[0]
    return "::" if all(":" in address for address in resolved) else "0.0.0.0"


def _means_loopback(host: str) -> bool:
    """Whether a host that resolves to loopback here does so on every machine, as localhost and 127.1 do."""
    labels = host.lower().rstrip(".").split(".")
    return not _LOOPBACK_LABELS.isdisjoint(labels) or all(label.isdecimal() for label in labels)


def chosen_host() -> str | None:
    """This server's address by HCCL_IF_IP or HCCL_SOCKET_IFNAME, if either is set."""
    if address := os.environ.get("HCCL_IF_IP", "").strip():
        if not _is_ip(address):
            raise ConfigError(f"HCCL_IF_IP is {address!r}; give one IP address of this server")
        if not is_on_this_machine(address):
            raise ConfigError(
                f"HCCL_IF_IP is {address}, which no interface of this server has; give an interface's address"
            )
        return address
    if not (pattern := os.environ.get("HCCL_SOCKET_IFNAME", "").strip()):
        return None
    excludes, is_exact = pattern.startswith("^"), pattern.lstrip("^").startswith("=")
    words = [word.strip() for word in pattern.lstrip("^=").split(",") if word.strip()]
    interfaces = {name: found for _, name in socket.if_nameindex() if (found := _address_of(name))}
    matches = [name for word in words for name in interfaces if (name == word if is_exact else name.startswith(word))]
    if excludes:  # As in HCCL: ordinary interfaces first, then docker's, then loopback.
        matches = sorted(set(interfaces) - set(matches), key=lambda n: (n.startswith("lo"), n.startswith("docker"), n))
    if not matches:
        raise ConfigError(
            f"HCCL_SOCKET_IFNAME={pattern} leaves no interface; those with an IPv4 address are {', '.join(interfaces)}"
        )
    return interfaces[matches[0]]


def _address_of(interface: str) -> str | None:
    import fcntl

    with socket.socket() as probe, contextlib.suppress(OSError):
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))[20:24])
    return None


def listen(address: Address) -> socket.socket:
    if isinstance(address, tuple):
        family, *_, bound = socket.getaddrinfo(listening_address(address[0]), address[1], type=socket.SOCK_STREAM)[0]
        return socket.create_server(bound, family=family, backlog=socket.SOMAXCONN)
    listener = socket.socket(socket.AF_UNIX)
    try:
        if not address.startswith("\0") and os.path.exists(address):
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(address) == errno.ECONNREFUSED:  # left by a crash
                    os.unlink(address)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def stop_listening(listener: socket.socket) -> None:
    if isinstance(path := listener.getsockname(), str):
        with contextlib.suppress(OSError):
            os.unlink(path)
    listener.close()


def address_of(listener: socket.socket) -> Address:
    name = listener.getsockname()
    return name[:2] if isinstance(name, tuple) else os.fsdecode(name)


def connect(address: Any, seconds: float, source: str | None) -> socket.socket:
    if not isinstance(address, str):
        return socket.create_connection((address[0], address[1]), seconds, (source, 0) if source else None)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(seconds)
        connection.connect(address)
        if not is_own_user(connection):
            raise PermissionError(errno.EACCES, "another user's process listens there")
    except OSError:
        connection.close()
        raise
    return connection


def is_own_user(connection: socket.socket) -> bool:
    """Abstract sockets have no permissions, so ask who is at the other end."""
    if connection.family != socket.AF_UNIX or not hasattr(socket, "SO_PEERCRED"):
        return True
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.getuid())


def show(address: Address) -> str:
    return f"{address[0]}:{address[1]}" if isinstance(address, tuple) else "this machine"

"""The addresses at which ranks reach each other, and the sockets that listen on them or connect to them."""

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
# Linux can name a Unix socket without a file. Such a name vanishes with its process, even after a crash.
_HAS_ABSTRACT_SOCKETS = sys.platform == "linux"
_SIOCGIFADDR = 0x8915 if sys.platform == "linux" else 0xC0206921  # the ioctl that reads an interface's address
_LOOPBACK_LABELS = {"localhost", "localhost4", "localhost6", "ip6-localhost", "ip6-loopback"}

Address = str | tuple[str, int]  # a Unix socket, or a host and port


def meeting_point(place: Place) -> Address:
    """Return the address at which rank 0 waits for the other ranks."""
    if place.one_machine:
        # The name is the same for all ranks of a job, and differs between users, rank tables and jobs.
        path = place.table.path.resolve() if place.table.path else ""
        key = os.fsencode(f"{os.getuid()} {path} {os.environ.get(JOB_ID, '')}")
        return _unix(hashlib.sha256(key).hexdigest()[:20])
    server = place.table.cards[0].server_id
    host = _master_addr() or place.table.host_ips.get(server)
    if not host and _is_ip(server):
        host = server
    if not host:
        raise ConfigError(
            f"the address of rank 0 is unknown: its server {server!r} has no host_ip in {place.table}, and its "
            "server_id is not an address. Set MASTER_ADDR to that server's address"
        )
    port = os.environ.get("MASTER_PORT", "").strip() or str(DEFAULT_PORT)
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise ConfigError(f"MASTER_PORT is {port!r}; give a port from 1 to 65535")
    return host, int(port)


def _master_addr() -> str:
    host = os.environ.get("MASTER_ADDR", "").strip()
    try:
        host.encode("idna")  # The resolver does the same, and would raise a UnicodeError that no caller expects.
    except UnicodeError:
        raise ConfigError(f"MASTER_ADDR is {host!r}; give the address or the host name of rank 0's server") from None
    return host


def _unix(name: str) -> str:
    return f"\0graphsdk-{name}" if _HAS_ABSTRACT_SOCKETS else os.path.join(tempfile.gettempdir(), f"graphsdk-{name}")


def private_address(host: str | None) -> Address:
    """Return a new address to listen on: a free port of `host`, or a Unix socket if `host` is None."""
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
    """Return whether this machine has the address, by trying to listen on it."""
    try:
        listen((address, 0)).close()
    except OSError:
        return False
    return True


def listening_address(host: str) -> str:
    """Return the IP address to listen on, so that others can reach this machine as `host`.

    Debian and Ubuntu resolve a machine's own name to 127.0.1.1, while other machines resolve it to a real address. This
    machine cannot know which address that is, so for such a name it listens on all its addresses (the wildcard).
    """
    if _is_ip(host):
        return host
    resolved = [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    if not is_loopback(resolved[0]) or _means_loopback(host):
        return resolved[0]
    return "::" if all(":" in address for address in resolved) else "0.0.0.0"


def _means_loopback(host: str) -> bool:
    """Return whether a host name means loopback on every machine, as localhost and 127.1 do."""
    labels = host.lower().rstrip(".").split(".")
    return not _LOOPBACK_LABELS.isdisjoint(labels) or all(label.isdecimal() for label in labels)


def chosen_host() -> str | None:
    """Return the address that HCCL_IF_IP or HCCL_SOCKET_IFNAME gives this server, or None if neither is set."""
    if address := os.environ.get("HCCL_IF_IP", "").strip():
        if not _is_ip(address):
            raise ConfigError(f"HCCL_IF_IP is {address!r}; give one IP address of this server")
        if not is_on_this_machine(address):
            raise ConfigError(
                f"HCCL_IF_IP is {address}, which no interface of this server has; give an interface's address"
            )
        return address
    pattern = os.environ.get("HCCL_SOCKET_IFNAME", "").strip()
    if not pattern:
        return None
    interfaces = interface_addresses()
    matches = _matching_interfaces(pattern, list(interfaces))
    if not matches:
        raise ConfigError(
            f"HCCL_SOCKET_IFNAME={pattern} leaves no interface to use; "
            f"name one of those that have an IPv4 address: {', '.join(interfaces)}"
        )
    return interfaces[matches[0]]


def _matching_interfaces(pattern: str, interfaces: list[str]) -> list[str]:
    """Return the interfaces that a value of HCCL_SOCKET_IFNAME allows, with the preferred one first.

    The value lists prefixes of names. After "=" it lists whole names, and after "^" it lists what to exclude.
    """
    is_exclusion = pattern.startswith("^")
    is_exact = pattern.lstrip("^").startswith("=")
    words = [word.strip() for word in pattern.lstrip("^=").split(",") if word.strip()]
    if is_exact:
        listed = [word for word in words if word in interfaces]
    else:
        listed = [name for word in words for name in interfaces if name.startswith(word)]
    if not is_exclusion:
        return listed
    # Like HCCL, prefer ordinary interfaces, then docker's, then loopback.
    remaining = set(interfaces) - set(listed)
    return sorted(remaining, key=lambda name: (name.startswith("lo"), name.startswith("docker"), name))


def interface_addresses() -> dict[str, str]:
    """Return the primary IPv4 address of each network interface that has one."""
    import fcntl

    found = {}
    for _, name in socket.if_nameindex():
        with socket.socket() as probe, contextlib.suppress(OSError):
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            found[name] = socket.inet_ntoa(reply[20:24])  # the address's place in a struct ifreq
    return found


def listen(address: Address) -> socket.socket:
    """Return a socket that listens on the address."""
    if isinstance(address, tuple):
        family, *_, bound = socket.getaddrinfo(listening_address(address[0]), address[1], type=socket.SOCK_STREAM)[0]
        return socket.create_server(bound, family=family, backlog=socket.SOMAXCONN)
    listener = socket.socket(socket.AF_UNIX)
    try:
        if not address.startswith("\0") and os.path.exists(address):
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(address) == errno.ECONNREFUSED:  # A process that crashed left the file behind.
                    os.unlink(address)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def stop_listening(listener: socket.socket) -> None:
    """Close a listening socket, and remove its file if it has one."""
    path = listener.getsockname()
    if isinstance(path, str):
        with contextlib.suppress(OSError):
            os.unlink(path)
    listener.close()


def address_of(listener: socket.socket) -> Address:
    name = listener.getsockname()
    return name[:2] if isinstance(name, tuple) else os.fsdecode(name)


def connect(address: Any, seconds: float, source: str | None) -> socket.socket:
    """Connect to an address, waiting for at most `seconds`. A TCP connection starts from the IP address `source`."""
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
    """Return False if a Unix socket leads to another user's process. Abstract sockets have no file permissions."""
    if connection.family != socket.AF_UNIX or not hasattr(socket, "SO_PEERCRED"):
        return True
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.getuid())


def show(address: Address) -> str:
    """Describe an address for a message."""
    return f"{address[0]}:{address[1]}" if isinstance(address, tuple) else "this machine"

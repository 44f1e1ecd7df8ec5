"""How the ranks find each other and open their control channels.

1. Every other rank connects to rank 0 and sends a hello: its rank, its rank table's digest and its own address.
2. Rank 0 checks each hello. When all have come, it sends everybody the directory of all addresses.
3. Each rank connects to the ranks below it, and accepts the connections of those above it.
"""

import contextlib
import errno
import socket
import time
from typing import Any

from graphsdk.errors import ConfigError, PeerError, RunError, name_ranks
from graphsdk.runtime.transport import addresses
from graphsdk.support.channel import Channel, ChannelClosed, wait_readable
from graphsdk.support.log import logger
from graphsdk.topology.place import JOB_ID, Place

_MAX_MESSAGE_BYTES = 16 << 20
_REPLY_SECONDS = 5.0
_LOCAL_RETRY_SECONDS = 0.01
_REMOTE_RETRY_SECONDS = 0.2


def connect_ranks(place: Place, timeout: float, transport: str) -> tuple[dict[int, Channel], str]:
    """Return a channel to every other rank, and the IP address at which those ranks reach this one."""
    rendezvous_class = _Coordinator if place.rank == 0 else _Participant
    rendezvous = rendezvous_class(place, timeout, transport)
    try:
        rendezvous.run()
    except BaseException:
        for channel in rendezvous.channels.values():
            channel.close()
        raise
    finally:
        if rendezvous.listener is not None:
            addresses.stop_listening(rendezvous.listener)
    return rendezvous.channels, rendezvous.host or "127.0.0.1"


class _Rendezvous:
    """The state and the steps that rank 0 and the other ranks have in common."""

    def __init__(self, place: Place, timeout: float, transport: str) -> None:
        self.place = place
        self.transport = transport
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self.rank_0_address = addresses.meeting_point(place)
        self.chosen_host = None if place.one_machine else addresses.chosen_host()  # what the user asked for
        self.host = self.chosen_host  # this rank's IP address, once it is known
        self.channels: dict[int, Channel] = {}
        self.listener: socket.socket | None = None

    def next_wait_seconds(self) -> float:
        """Return how long the next wait may take: at most one second, and 0 after the deadline."""
        return max(0, min(1, self.deadline - time.monotonic()))

    def missing(self) -> list[int]:
        """Return the other ranks to which there is no channel yet."""
        ranks = range(self.place.table.world_size)
        return [rank for rank in ranks if rank not in self.channels and rank != self.place.rank]

    def timeout_error(self, ranks: list[int], detail: str = "") -> RunError:
        return RunError(
            f"{name_ranks(ranks)} did not join {self.place.table} on {addresses.show(self.rank_0_address)} within "
            f"{self.timeout:g} s{detail}; rank {self.place.rank} was waiting. Start every rank with the same table, "
            f"or raise HCCL_CONNECT_TIMEOUT (or timeout=, which overrides it){self.loopback_hint()}"
        )

    def loopback_hint(self) -> str:
        """Return a sentence for a time-out's message if other machines may be unable to reach rank 0, or else ""."""
        if isinstance(self.rank_0_address, str):
            return ""
        with contextlib.suppress(OSError):
            address = addresses.listening_address(self.rank_0_address[0])
            is_own_name_of_other_server = addresses.is_wildcard(address) and 0 not in self.place.neighbours
            if addresses.is_loopback(address) or is_own_name_of_other_server:
                return (
                    f". On this server {self.rank_0_address[0]} is loopback, so if the servers are different machines, "
                    "set MASTER_ADDR to the real address of rank 0's server"
                )
        return ""

    def refuse_loopback_for(self, peer: str) -> None:
        """Raise an error if the user chose loopback for this rank, although `peer` is on another machine."""
        if self.chosen_host and addresses.is_loopback(self.chosen_host) and not addresses.is_on_this_machine(peer):
            raise ConfigError(
                f"HCCL_IF_IP or HCCL_SOCKET_IFNAME puts rank {self.place.rank} on loopback ({self.chosen_host}), which "
                f"the server at {peer} cannot reach; name another interface, or leave both unset"
            )

    def open_channel(self, connection: socket.socket) -> Channel:
        connection.settimeout(_REPLY_SECONDS)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return Channel(connection, _MAX_MESSAGE_BYTES)

    def accept(self) -> tuple[Channel, dict[str, Any]] | None:
        """Accept a connection, and return it with its hello. Return None if it is not from a rank, as in a scan."""
        assert self.listener is not None
        connection, _ = self.listener.accept()
        channel = self.open_channel(connection)
        with contextlib.suppress(ChannelClosed):
            if addresses.is_own_user(connection):
                hello = channel.receive()
                if type(hello.get("rank")) is int:
                    return channel, hello
        channel.close()
        return None


class _Coordinator(_Rendezvous):
    """Rank 0, which collects the addresses of all other ranks and hands them out."""

    def run(self) -> None:
        listener = self.listener = self.listen()
        if not self.place.one_machine:
            listening_on = listener.getsockname()[0]
            self.host = self.host or listening_on
            if addresses.is_wildcard(listening_on):
                logger.info(
                    "rank 0 waits for %s on all of this server's addresses", addresses.show(self.rank_0_address)
                )
        try:
            directory = self.collect_addresses()
            if not self.place.one_machine:
                self.replace_wildcards(directory)
        except (RunError, ConfigError) as error:
            self.send_to_all({"failed": str(error)})
            raise
        # Stop listening first. Otherwise a fast rank could start its next session and connect to this listener.
        addresses.stop_listening(listener)
        self.listener = None
        self.send_to_all({"directory": directory})

    def listen(self) -> socket.socket:
        try:
            return addresses.listen(self.rank_0_address)
        except OSError as error:
            remedy = f"set {JOB_ID} to tell the jobs apart" if self.place.one_machine else "set another MASTER_PORT"
            if error.errno == errno.EADDRINUSE:
                raise ConfigError(
                    f"another rank 0 is already waiting on {addresses.show(self.rank_0_address)}; end it, or {remedy}"
                ) from None
            raise ConfigError(
                f"rank 0 cannot listen on {addresses.show(self.rank_0_address)}: {error.strerror}. "
                "Set MASTER_ADDR to an address of this server"
            ) from None

    def collect_addresses(self) -> dict[int, Any]:
        """Wait until every other rank has connected, and return the address on which each one listens."""
        directory = {}
        while self.missing():
            if not self.next_wait_seconds():
                raise self.timeout_error(self.missing())
            ready = wait_readable([self.listener, *self.channels.values()], self.next_wait_seconds())
            # After its hello, a rank's channel becomes readable only if the rank gives up or dies.
            for rank, channel in list(self.channels.items()):
                if channel in ready:
                    self.remove_rank(rank)
            accepted = self.accept() if self.listener in ready else None
            if accepted is not None:
                channel, hello = accepted
                self.add_rank(channel, hello)
                directory[hello["rank"]] = hello.get("address")
            if ready:  # A rank that times out can then name the ranks that are missing.
                self.send_to_all({"missing": self.missing()})
        return directory

    def send_to_all(self, message: dict[str, Any]) -> None:
        for channel in self.channels.values():
            channel.try_send(message)

    def replace_wildcards(self, directory: dict[int, Any]) -> None:
        """Give the ranks that listen on the wildcard the address at which other servers have reached this one."""
        for host, _ in directory.values():
            self.refuse_loopback_for(host)
        reached_at = [channel.socket.getsockname()[0] for _, channel in sorted(self.channels.items())]
        external = next((address for address in reached_at if not addresses.is_loopback(address)), reached_at[0])
        if self.host is None or addresses.is_wildcard(self.host):
            self.host = external
        for rank, (host, port) in directory.items():
            if addresses.is_wildcard(host):
                directory[rank] = (external, port)

    def remove_rank(self, rank: int) -> None:
        """Drop a rank that has died, so that it can be started again. If it has reported a failure, raise that."""
        with contextlib.closing(self.channels.pop(rank)) as channel, contextlib.suppress(ChannelClosed):
            raise RunError(channel.receive().get("failed"))

    def add_rank(self, channel: Channel, hello: dict[str, Any]) -> None:
        """Keep the channel of a rank whose hello fits this job. Otherwise send it the reason, and raise that too."""
        rank = hello["rank"]
        if hello.get("table") != self.place.table.digest:
            problem = (
                f"rank {rank} has a different rank table ({hello.get('path')}) than rank 0 ({self.place.table.path}); "
                "give every rank the same one"
            )
        elif hello.get("transport") != self.transport:
            problem = (
                f"rank {rank} uses the transport {hello.get('transport')!r} and rank 0 {self.transport!r}; "
                "give every rank the same one"
            )
        elif rank not in self.missing():
            problem = f"two processes claim to be rank {rank}; give each its own RANK_ID, or each job its own {JOB_ID}"
        else:
            self.channels[rank] = channel
            return
        channel.try_send({"failed": problem})
        channel.close()
        raise ConfigError(problem)


class _Participant(_Rendezvous):
    """A rank other than rank 0."""

    def run(self) -> None:
        missing = [0]
        detail = ""
        while self.next_wait_seconds():
            try:
                if 0 not in self.channels:
                    self.send_hello()
                if not wait_readable([self.channels[0]], self.next_wait_seconds()):
                    continue
                message = self.channels[0].receive()
            except (OSError, ChannelClosed) as cause:  # Rank 0 may start later, or again after a crash.
                missing = [0]
                detail = "" if self.place.one_machine else f" ({getattr(cause, 'strerror', None) or cause})"
                if 0 in self.channels:
                    self.channels.pop(0).close()
                time.sleep(_LOCAL_RETRY_SECONDS if self.place.one_machine else _REMOTE_RETRY_SECONDS)
                continue
            if "failed" in message:
                raise PeerError(message["failed"])
            if "directory" in message:
                self.connect_pairs(message["directory"])
                return
            missing = message.get("missing") or [0]
            detail = ""
        error = self.timeout_error(missing, detail)
        if 0 in self.channels:
            self.channels[0].try_send({"failed": str(error)})
        raise error

    def send_hello(self) -> None:
        """Connect to rank 0, start to listen for the higher ranks, and send rank 0 that address."""
        if isinstance(self.rank_0_address, tuple) and self.chosen_host:
            self.refuse_loopback_for(addresses.listening_address(self.rank_0_address[0]))
        connection = addresses.connect(self.rank_0_address, self.next_wait_seconds() or 1, self.chosen_host)
        channel = self.channels[0] = self.open_channel(connection)
        if self.listener is None:
            self.host = self.host_to_listen_on(connection)
            self.listener = addresses.listen(addresses.private_address(self.host))
        table = self.place.table
        address = addresses.address_of(self.listener)
        channel.send(
            {
                "rank": self.place.rank,
                "table": table.digest,
                "path": str(table.path),
                "address": address,
                "transport": self.transport,
            }
        )

    def host_to_listen_on(self, connection: socket.socket) -> str | None:
        """Return the IP address to listen on, or None for a Unix socket.

        The interface that reaches rank 0 is the best guess at one that reaches all ranks.
        """
        if isinstance(self.rank_0_address, str):
            return None
        host: str = connection.getsockname()[0]
        if self.chosen_host is None and addresses.is_loopback(host):
            # On the server of a rank 0 that listens on the wildcard, do the same. Rank 0 will send the real address.
            rank_0_listens_on = addresses.listening_address(self.rank_0_address[0])
            if addresses.is_wildcard(rank_0_listens_on):
                return rank_0_listens_on
        return host

    def connect_pairs(self, directory: dict[str, Any]) -> None:
        """Connect to the lower ranks, and accept the connections of the higher ones."""
        if not self.place.one_machine:
            self.host = directory[str(self.place.rank)][0]
        self.deadline = max(self.deadline, time.monotonic() + _REPLY_SECONDS)
        for rank in range(1, self.place.rank):
            try:
                connection = addresses.connect(directory[str(rank)], _REPLY_SECONDS, source=self.host)
                self.channels[rank] = self.open_channel(connection)
                self.channels[rank].send({"rank": self.place.rank})
            except (OSError, ChannelClosed) as error:
                raise PeerError(f"rank {self.place.rank} cannot reach rank {rank}: {error}") from None
        while missing := self.missing():
            if not self.next_wait_seconds():
                raise self.timeout_error(missing)
            if not wait_readable([self.listener], self.next_wait_seconds()):
                continue
            accepted = self.accept()
            if accepted is None:
                continue
            channel, hello = accepted
            if hello["rank"] in missing:
                self.channels[hello["rank"]] = channel
            else:
                channel.close()

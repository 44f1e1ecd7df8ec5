"""Ranks finding each other: all call on rank 0, learn the others' addresses there, and connect pairwise."""

import contextlib
import errno
import select
import socket
import time
from typing import Any

from graphsdk.errors import ConfigError, PeerError, RunError, name_ranks
from graphsdk.runtime.transport import addresses
from graphsdk.support.channel import Channel, ChannelClosed
from graphsdk.support.log import logger
from graphsdk.topology.place import JOB_ID, Place

_MAX_MESSAGE_BYTES = 16 << 20
_REPLY_SECONDS = 5.0
_RETRY_SECONDS = 0.01


def meet(place: Place, timeout: float, transport: str) -> tuple[dict[int, Channel], str]:
    """A channel to every other rank, and the address at which they reach this one."""
    meeting = _Meeting(place, timeout, transport)
    try:
        meeting.receive_guests() if place.rank == 0 else meeting.visit()
    except BaseException:
        for channel in meeting.channels.values():
            channel.close()
        raise
    finally:
        if meeting.listener is not None:
            addresses.stop_listening(meeting.listener)
    return meeting.channels, meeting.host or "127.0.0.1"


def wait_readable(sources: list[Any], seconds: float) -> list[Any]:
    """As select, which fails on descriptors above 1023."""
    poller = select.poll()
    for source in sources:
        poller.register(source, select.POLLIN)
    ready = dict(poller.poll(seconds * 1000))
    return [source for source in sources if source.fileno() in ready]


class _Meeting:
    def __init__(self, place: Place, timeout: float, transport: str) -> None:
        self.place = place
        self.transport = transport
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self.point = addresses.meeting_point(place)
        self.chosen_host = None if place.one_machine else addresses.chosen_host()
        self.host = self.chosen_host
        self.channels: dict[int, Channel] = {}
        self.listener: socket.socket | None = None

    def seconds_left(self) -> float:
        return max(0, min(1, self.deadline - time.monotonic()))

    def missing(self) -> list[int]:
        return [r for r in range(self.place.table.world_size) if r not in self.channels and r != self.place.rank]

    def too_late(self, ranks: list[int], detail: str = "") -> RunError:
        return RunError(
            f"{name_ranks(ranks)} did not join {self.place.table} on {addresses.show(self.point)} within "
            f"{self.timeout:g} s{detail}; rank {self.place.rank} was waiting. Start every rank with the same table, "
            f"or raise HCCL_CONNECT_TIMEOUT (or timeout=, which beats it){self.loopback_hint()}"
        )

    def loopback_hint(self) -> str:
        """A sentence to end a time-out's message with, if other machines could not reach the meeting point."""
        if isinstance(self.point, str):
            return ""
        with contextlib.suppress(OSError):
            address = addresses.listening_address(self.point[0])
            if addresses.is_loopback(address) or (addresses.is_wildcard(address) and 0 not in self.place.neighbours):
                return (
                    f". On this server {self.point[0]} is loopback, so if the servers are different machines, "
                    "set MASTER_ADDR to the real address of rank 0's server"
                )
        return ""

    def refuse_loopback_for(self, peer: str) -> None:
        """Raise if this rank was told to use loopback, where `peer` cannot call it from another machine."""
        if self.chosen_host and addresses.is_loopback(self.chosen_host) and not addresses.is_on_this_machine(peer):
            raise ConfigError(
                f"HCCL_IF_IP or HCCL_SOCKET_IFNAME puts rank {self.place.rank} on loopback ({self.chosen_host}), which "
                f"the server at {peer} cannot reach; name another interface, or leave both unset"
            )

    def open(self, connection: socket.socket) -> Channel:
        connection.settimeout(_REPLY_SECONDS)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return Channel(connection, _MAX_MESSAGE_BYTES)

    def accept(self) -> tuple[Channel, dict[str, Any]] | None:
        """A caller and its first message, unless it is a stranger such as a port scan."""
        assert self.listener is not None
        channel = self.open(self.listener.accept()[0])
        with contextlib.suppress(ChannelClosed):
            if addresses.is_own_user(channel.socket) and type((hello := channel.receive()).get("rank")) is int:
                return channel, hello
        channel.close()
        return None

    def receive_guests(self) -> None:
        try:
            self.listener = addresses.listen(self.point)
        except OSError as error:
            remedy = f"set {JOB_ID} to tell the jobs apart" if self.place.one_machine else "set another MASTER_PORT"
            if error.errno == errno.EADDRINUSE:
                raise ConfigError(
                    f"another rank 0 is already waiting on {addresses.show(self.point)}; end it, or {remedy}"
                ) from None
            raise ConfigError(
                f"rank 0 cannot listen on {addresses.show(self.point)}: {error.strerror}. "
                "Set MASTER_ADDR to an address of this server"
            ) from None
        if not self.place.one_machine:
            listening_on = self.listener.getsockname()[0]
            self.host = self.host or listening_on
            if addresses.is_wildcard(listening_on):
                logger.info("rank 0 waits for %s on all of this server's addresses", addresses.show(self.point))
        directory: dict[int, Any] = {}
        try:
            while self.missing():
                if not self.seconds_left():
                    raise self.too_late(self.missing())
                ready = wait_readable([self.listener, *self.channels.values()], self.seconds_left())
                for rank in [rank for rank, channel in self.channels.items() if channel in ready]:
                    self.dismiss(rank)
                if self.listener in ready and (caller := self.accept()):
                    self.admit(*caller)
                    directory[caller[1]["rank"]] = caller[1].get("address")
                if ready:
                    news = {"missing": self.missing()}
                    for channel in self.channels.values():
                        channel.try_send(news)
            if not self.place.one_machine:
                self.settle_addresses(directory)
        except (RunError, ConfigError) as error:
            for channel in self.channels.values():
                channel.try_send({"failed": str(error)})
            raise
        # Before anybody goes on, or a quick rank's next session could call on this one.
        addresses.stop_listening(self.listener)
        self.listener = None
        for channel in self.channels.values():
            channel.try_send({"directory": directory})

    def settle_addresses(self, directory: dict[int, Any]) -> None:
        """Give the ranks that listen on the wildcard the address at which other servers have reached this one."""
        for host, _ in directory.values():
            self.refuse_loopback_for(host)
        dialled = [channel.socket.getsockname()[0] for _, channel in sorted(self.channels.items())]
        outward = next((address for address in dialled if not addresses.is_loopback(address)), dialled[0])
        if self.host is None or addresses.is_wildcard(self.host):
            self.host = outward
        for rank, (host, port) in directory.items():
            if addresses.is_wildcard(host):
                directory[rank] = (outward, port)

    def dismiss(self, rank: int) -> None:
        """A waiting rank has given up, or has died and may be started again."""
        with contextlib.closing(self.channels.pop(rank)) as channel, contextlib.suppress(ChannelClosed):
            raise RunError(channel.receive().get("failed"))

    def admit(self, channel: Channel, hello: dict[str, Any]) -> None:
        rank = hello["rank"]
        if hello.get("table") != self.place.table.digest:
            problem = (
                f"rank {rank} has a different rank table ({hello.get('path')}) than rank 0 ({self.place.table.path}); "
                "give every rank the same one"
            )
        elif hello.get("transport") != self.transport:
            problem = (
                f"rank {rank} uses the transport {hello.get('transport')!r} and rank 0 {self.transport!r}; use one"
            )
        elif rank not in self.missing():
            problem = f"two processes claim to be rank {rank}; give each its own RANK_ID, or each job its own {JOB_ID}"
        else:
            self.channels[rank] = channel
            return
        channel.try_send({"failed": problem})
        channel.close()
        raise ConfigError(problem)

    def visit(self) -> None:
        missing, detail = [0], ""
        while self.seconds_left():
            try:
                if 0 not in self.channels:
                    self.greet()
                if not wait_readable([self.channels[0]], self.seconds_left()):
                    continue
                message = self.channels[0].receive()
            except (OSError, ChannelClosed) as cause:  # Rank 0 may start later, or again after a crash.
                missing = [0]
                detail = "" if self.place.one_machine else f" ({getattr(cause, 'strerror', None) or cause})"
                if 0 in self.channels:
                    self.channels.pop(0).close()
                time.sleep(_RETRY_SECONDS if self.place.one_machine else 20 * _RETRY_SECONDS)
                continue
            if "failed" in message:
                raise PeerError(message["failed"])
            if "directory" in message:
                return self.connect_pairs(message["directory"])
            missing, detail = message.get("missing") or [0], ""
        error = self.too_late(missing, detail)
        if 0 in self.channels:
            self.channels[0].try_send({"failed": str(error)})
        raise error

    def greet(self) -> None:
        if isinstance(self.point, tuple) and self.chosen_host:
            self.refuse_loopback_for(addresses.listening_address(self.point[0]))
        connection = addresses.connect(self.point, self.seconds_left() or 1, self.chosen_host)
        channel = self.channels[0] = self.open(connection)
        if self.listener is None:
            self.host = self.host_to_listen_on(connection)
            self.listener = addresses.listen(addresses.private_address(self.host))
        table, address = self.place.table, addresses.address_of(self.listener)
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
        """The interface that reaches rank 0 is the best guess at one that reaches all."""
        if isinstance(self.point, str):
            return None
        host: str = connection.getsockname()[0]
        if self.chosen_host is None and addresses.is_loopback(host):
            # Beside a rank 0 that listens on the wildcard, loopback says nothing. Rank 0 will tell the address.
            rank_0_listens_on = addresses.listening_address(self.point[0])
            if addresses.is_wildcard(rank_0_listens_on):
                return rank_0_listens_on
        return host

    def connect_pairs(self, directory: dict[str, Any]) -> None:
        if not self.place.one_machine:
            self.host = directory[str(self.place.rank)][0]
        self.deadline = max(self.deadline, time.monotonic() + _REPLY_SECONDS)
        for rank in range(1, self.place.rank):
            try:
                self.channels[rank] = self.open(addresses.connect(directory[str(rank)], _REPLY_SECONDS, self.host))
                self.channels[rank].send({"rank": self.place.rank})
            except (OSError, ChannelClosed) as error:
                raise PeerError(f"rank {self.place.rank} cannot reach rank {rank}: {error}") from None
        while missing := self.missing():
            if not self.seconds_left():
                raise self.too_late(missing)
            if wait_readable([self.listener], self.seconds_left()) and (caller := self.accept()):
                if caller[1]["rank"] in missing:
                    self.channels[caller[1]["rank"]] = caller[0]
                else:
                    caller[0].close()

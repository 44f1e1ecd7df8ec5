"""The launcher's side of a job: one helper process, and under it one process for each rank."""

import collections
import contextlib
import os
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from graphsdk import errors
from graphsdk.errors import ConfigError, GraphSDKError, PeerError, RunError
from graphsdk.support.channel import Channel, ChannelClosed
from graphsdk.support.log import logger
from graphsdk.topology import RankTable
from graphsdk.topology.place import JOB_ID, LOCAL, SERVER_ID, Timeouts, threads_per_rank

MAX_LOCAL_RANKS = 256
_CAUSE_SECONDS = 1.5  # How long a report of "another rank failed" is held back for that rank's own.
_STALL_GRACE_SECONDS = 3.0  # The ranks' own report of a stall says more, so it gets a head start.


def python_command(function: str) -> list[str]:
    """A command line that calls a function of this very graphsdk, with the working folder off the path."""
    module, _, name = function.partition(":")
    root = str(Path(__file__).parents[3])
    setup = f"import sys; {root!r} in sys.path or sys.path.insert(0, {root!r})"
    return [sys.executable, "-P", "-c", f"{setup}; from {module} import {name}; {name}()"]


def describe_error(error: BaseException, text: str | None = None) -> dict[str, Any]:
    """The message in which a rank tells its launcher of a failure."""
    return {
        "error": text or str(error),
        "kind": type(error).__name__ if isinstance(error, GraphSDKError) else "RunError",
    }


class Job:
    def __init__(
        self,
        table: RankTable,
        local: bool,
        server_id: str | None,
        timeouts: Timeouts,
        entry: str,
        arguments: Sequence[Any],
    ) -> None:
        """Each rank calls `entry`, a "module:function", with its channel to this process and the `arguments`."""
        self.ranks = table.ranks_to_start(local, server_id)
        if len(self.ranks) > MAX_LOCAL_RANKS:
            raise ConfigError(
                f"{len(self.ranks)} processes are too many for one machine, where the limit is {MAX_LOCAL_RANKS}; "
                "`graphsdk check` and graphsdk.simulate need none"
            )
        self.pids: list[int] = []
        self.running = set(self.ranks)
        self._stall_seconds = timeouts.execute + _STALL_GRACE_SECONDS
        self._stopped_since: dict[int, float] = {}
        self._inbox = {rank: collections.deque[dict[str, Any]]() for rank in self.ranks}
        self._explained: set[int | None] = set()
        self._selector = selectors.DefaultSelector()
        self._channels: dict[int | None, Channel] = {}  # None is the helper
        far_ends = {}
        try:
            for key in (None, *self.ranks):
                near, far_ends[key] = socket.socketpair()
                near.settimeout(min(self._stall_seconds, 1e8))
                self._channels[key] = Channel(near)
                self._selector.register(near, selectors.EVENT_READ, key)
            helper = subprocess.Popen(
                [*python_command("graphsdk.runtime.launch.helper:main"), str(far_ends[None].fileno())],
                pass_fds=[end.fileno() for end in far_ends.values()],
                env=_environment(table, self.ranks, local, server_id),
                start_new_session=True,  # Ctrl-C reaches the launcher alone, which then ends the ranks in order.
            )
            self.stop = weakref.finalize(self, _stop, helper, self._channels, self._selector, os.getpid())
            ranks = [(rank, table.cards[rank].device_id, far_ends[rank].fileno()) for rank in self.ranks]
            order = {"ranks": ranks, "entry": entry, "arguments": arguments, "launcher": os.getpid()}
            self._channels[None].try_send(order | {"table": None if table.path else table.to_json()})
        except OSError as error:
            raise RunError(f"cannot start {len(self.ranks)} ranks: {error.strerror}") from None
        finally:
            for end in far_ends.values():
                end.close()

    def send(self, rank: int, message: dict[str, Any]) -> None:
        start = time.monotonic()
        try:
            self._channels[rank].send(message)
        except ChannelClosed:
            if time.monotonic() - start < self._stall_seconds:
                self.collect([rank])  # It has ended, and this raises the reason.
            self._poll()  # The ranks that wait for it may have said more.
            raise self._stalled(rank) from None

    def collect(self, ranks: Collection[int], seconds: float | None = None) -> dict[int, dict[str, Any]]:
        """The next message of each of these ranks. The first failure of any rank is raised."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while missing := [rank for rank in ranks if not self._inbox[rank]]:
            if ended := [rank for rank in missing if rank not in self.running]:
                raise RunError(f"rank {ended[0]} has ended")
            if deadline is not None and time.monotonic() > deadline:
                raise RunError(f"{errors.name_ranks(missing)} did not answer within {seconds:g} s")
            self._poll()
        return {rank: self._inbox[rank].popleft() for rank in ranks}

    def wait(self, seconds: float | None = None) -> None:
        """Return when every rank has ended well, or the time is up. The first failure is raised."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while self.running and (deadline is None or time.monotonic() < deadline):
            self._poll()

    def _poll(self) -> None:
        failures = self._receive(0.2)
        deadline = time.monotonic() + _CAUSE_SECONDS
        while (
            failures
            and all(isinstance(f, PeerError) for f in failures)
            and self.running
            and time.monotonic() < deadline
        ):
            failures += self._receive(0.05)
        if failures:
            raise min(failures, key=lambda failure: isinstance(failure, PeerError))
        for rank, since in self._stopped_since.items():
            if time.monotonic() - since > self._stall_seconds:
                raise self._stalled(rank)

    def _stalled(self, rank: int) -> RunError:
        return RunError(
            f"timed out: rank {rank} is missing. Its process has been stopped or frozen for {self._stall_seconds:g} s"
        )

    def _receive(self, seconds: float) -> list[GraphSDKError]:
        failures: list[GraphSDKError] = []
        # The helper comes last, since a rank says why it failed before it ends.
        for rank in sorted((key.data for key, _ in self._selector.select(seconds)), key=lambda rank: rank is None):
            try:
                message = self._channels[rank].receive()
            except ChannelClosed:
                self._selector.unregister(self._channels[rank].socket)
                if rank is None and self.running:
                    failures.append(RunError("the helper process that holds the ranks has ended"))
                    self.running.clear()
                continue
            if "error" in message:
                failures.append(getattr(errors, message["kind"], RunError)(message["error"]))
                self._explained.add(rank)
            elif rank is not None:
                self._inbox[rank].append(message)
            elif failure := self._note(message):
                failures.append(failure)
        return failures

    def _note(self, news: dict[str, Any]) -> RunError | None:
        match news:
            case {"pids": pids}:
                self.pids = pids
                logger.info("started %s as processes %s", errors.name_ranks(self.ranks), pids)
            case {"stopped": rank}:
                self._stopped_since[rank] = time.monotonic()
            case {"continued": rank}:
                self._stopped_since.pop(rank, None)
            case {"ended": rank, "code": code}:
                self.running.discard(rank)
                self._stopped_since.pop(rank, None)
                if code and rank not in self._explained:
                    return RunError(f"rank {rank} {_ending(code)}")
        return None


def _ending(code: int) -> str:
    if code > 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}" + " (if nobody sent it, memory may have run out)" * (-code == signal.SIGKILL)


def _environment(table: RankTable, ranks: Sequence[int], local: bool, server_id: str | None) -> dict[str, str]:
    own = {
        "RANK_SIZE": str(table.world_size),
        JOB_ID: secrets.token_hex(8),
        LOCAL: str(int(local)),
        SERVER_ID: server_id or "",
    }
    own["RANK_TABLE_FILE"] = str(table.path or "")
    return {"OMP_NUM_THREADS": str(threads_per_rank(len(ranks))), **os.environ, **own}


def _stop(
    helper: "subprocess.Popen[bytes]", channels: dict[int | None, Channel], selector: selectors.BaseSelector, pid: int
) -> None:
    """End every process of the job, and return when they are gone."""
    if os.getpid() != pid:  # A child that the user forked does not own the job.
        return
    helper.terminate()
    helper.send_signal(signal.SIGCONT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        helper.wait(10)
    helper.kill()
    helper.wait()
    selector.close()
    for channel in channels.values():
        channel.close()

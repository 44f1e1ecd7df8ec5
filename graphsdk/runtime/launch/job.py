"""The launcher's side of a job: one supervisor process, and under it one process for each rank."""

import collections
import contextlib
import functools
import importlib
import os
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Self

from graphsdk import errors
from graphsdk.errors import ConfigError, GraphSDKError, PeerError, RunError
from graphsdk.runtime.launch.forking import ForkedProcess
from graphsdk.support.channel import Channel, ChannelClosed
from graphsdk.support.log import logger
from graphsdk.topology import RankTable
from graphsdk.topology.place import JOB_ID, LOCAL, SERVER_ID, Timeouts, threads_per_rank

MAX_LOCAL_RANKS = 256
TORCH_PRELOAD = "graphsdk.runtime.engines.preload"
_SUPERVISOR = None  # stands in place of a rank for the channel to the supervisor
_SUPERVISOR_MODULE = "graphsdk.runtime.launch.supervisor"  # It imports this one.
_ROOT_CAUSE_SECONDS = 1.5  # After a report that "another rank failed", how long to wait for that rank's own report.
_STALL_GRACE_SECONDS = 3.0  # The ranks' own report of a stall says more, so the launcher waits this much longer.
_MAX_SOCKET_TIMEOUT = 1e8  # Sockets do not take an infinite time-out.


def function_name(function: Callable[..., Any]) -> str:
    """Return the name "module:function", by which another process can find a top-level function."""
    return f"{function.__module__}:{function.__name__}"


def find_function(name: str) -> Any:
    """Import and return the function that `function_name` named."""
    module, _, function = name.partition(":")
    return getattr(importlib.import_module(module), function)


def python_command(function: str) -> list[str]:
    """Return a command line that calls a "module:function" of this copy of graphsdk.

    The working folder is kept off the new interpreter's path, so that a user's files cannot hide modules.
    """
    module, _, name = function.partition(":")
    root = str(Path(__file__).parents[3])
    setup = f"import sys; {root!r} in sys.path or sys.path.insert(0, {root!r})"
    return [sys.executable, "-P", "-c", f"{setup}; from {module} import {name}; {name}()"]


def describe_error(error: BaseException, text: str | None = None) -> dict[str, Any]:
    """Return the message with which a rank reports a failure to its launcher. `text` replaces the error's own."""
    return {
        "error": text or str(error),
        "kind": type(error).__name__ if isinstance(error, GraphSDKError) else "RunError",
    }


class Job:
    """The processes of this machine's ranks, with a channel to each. Calling `stop()` ends them all."""

    def __init__(
        self,
        table: RankTable,
        entry: Callable[..., None],
        arguments: Sequence[Any],
        *,
        local: bool,
        server_id: str | None,
        timeouts: Timeouts,
        forks_caller: bool = False,
    ) -> None:
        """Start the supervisor. After `start`, each rank calls `entry(channel_to_this_process, *arguments)`.

        With `forks_caller`, the supervisor is a copy of this process and no new interpreter, so that the arguments can
        be any objects.
        """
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
        self._reported_failure: set[int | None] = set()  # The exit status of these ranks adds nothing.
        self._reports_exits = False
        self._exit_codes: dict[int, int] = {}
        self._closed: set[int | None] = set()  # All that these have sent has been read.
        self._selector = selectors.DefaultSelector()
        self._channels: dict[int | None, Channel] = {}
        child_ends = {}
        try:
            for key in (_SUPERVISOR, *self.ranks):
                own_end, child_ends[key] = socket.socketpair()
                own_end.settimeout(min(self._stall_seconds, _MAX_SOCKET_TIMEOUT))
                self._channels[key] = Channel(own_end)
                self._selector.register(own_end, selectors.EVENT_READ, key)
            environment = _environment(table, self.ranks, local, server_id)
            supervisor: subprocess.Popen[bytes] | ForkedProcess
            if forks_caller:
                supervise = functools.partial(self._supervise, child_ends[_SUPERVISOR], entry, arguments)
                supervisor = ForkedProcess(supervise, environment)
            else:
                supervisor = subprocess.Popen(
                    [*python_command(f"{_SUPERVISOR_MODULE}:main"), str(child_ends[_SUPERVISOR].fileno())],
                    pass_fds=[end.fileno() for end in child_ends.values()],
                    env=environment,
                    start_new_session=True,  # Ctrl-C reaches only the launcher, which then ends the ranks itself.
                )
            self.stop = weakref.finalize(self, _stop, supervisor, self._channels, self._selector, os.getpid())
            self._job_spec = {
                "ranks": [(rank, table.cards[rank].device_id, child_ends[rank].fileno()) for rank in self.ranks],
                "entry": function_name(entry),
                "arguments": [] if forks_caller else arguments,
                "launcher_pid": os.getpid(),
                "table": None if table.path else table.to_json(),
            }
        except OSError as error:
            raise RunError(f"cannot start {len(self.ranks)} ranks: {error.strerror}") from None
        finally:
            for end in child_ends.values():
                end.close()

    def start(self, preloads: Sequence[str] = (TORCH_PRELOAD,)) -> Self:
        """Have the supervisor import these modules once for all ranks, and then start them."""
        self._channels[_SUPERVISOR].try_send(self._job_spec | {"preloads": preloads})
        return self

    def _supervise(self, launcher: socket.socket, entry: Callable[..., None], arguments: Sequence[Any]) -> None:
        """Be the supervisor, in a copy of the launcher's process."""
        for channel in self._channels.values():
            channel.close()
        descriptor, _ = find_function(f"{_SUPERVISOR_MODULE}:fork_ranks")(Channel(launcher))
        entry(Channel(socket.socket(fileno=descriptor)), *arguments)

    def try_send(self, rank: int, message: dict[str, Any]) -> None:
        """Send a message to a rank, unless it has ended."""
        self._channels[rank].try_send(message)

    def messages(self) -> list[tuple[int, dict[str, Any]]]:
        """Return the messages that arrive within a moment, with their senders.

        A rank that ends is no failure from the first call on. Its last message is then `{"exit_code": code}`.
        """
        self._reports_exits = True
        self._poll()
        received = [(rank, message) for rank, inbox in self._inbox.items() for message in inbox]
        for rank, _ in received:
            self._inbox[rank].clear()
        for rank in self._exit_codes.keys() & self._closed:
            received.append((rank, {"exit_code": self._exit_codes.pop(rank)}))
        return received

    def send(self, rank: int, message: dict[str, Any]) -> None:
        """Send a message to a rank. If it has ended or stalled, raise the reason."""
        start = time.monotonic()
        try:
            self._channels[rank].send(message)
        except ChannelClosed:
            if time.monotonic() - start < self._stall_seconds:
                self.collect([rank])  # The rank has ended, and this raises the reason.
            self._poll()  # The ranks that wait for it may have reported more.
            raise self._stall_error(rank) from None

    def collect(self, ranks: Collection[int], seconds: float | None = None) -> dict[int, dict[str, Any]]:
        """Return the next message of each of these ranks. Raise the first failure of any rank."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while missing := [rank for rank in ranks if not self._inbox[rank]]:
            self._check_running(missing)
            if deadline is not None and time.monotonic() > deadline:
                raise RunError(f"{errors.name_ranks(missing)} did not answer within {seconds:g} s")
            self._poll()
        return {rank: self._inbox[rank].popleft() for rank in ranks}

    def receive_any(self, ranks: Collection[int]) -> tuple[int, dict[str, Any]]:
        """Return the next message of any of these ranks, with its sender. Raise the first failure of any rank."""
        while True:
            for rank in ranks:
                if self._inbox[rank]:
                    return rank, self._inbox[rank].popleft()
            self._check_running(ranks)
            self._poll()

    def wait(self, seconds: float | None = None) -> None:
        """Return when every rank has ended without an error, or the time is up. Raise the first failure."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while self.running and (deadline is None or time.monotonic() < deadline):
            self._poll()

    def _check_running(self, ranks: Collection[int]) -> None:
        for rank in ranks:
            if rank not in self.running:
                raise RunError(f"rank {rank} has ended")

    def _poll(self) -> None:
        """Receive messages for a moment, and raise if a rank has failed or stalled."""
        failures = self._receive(0.2)
        if failures:
            raise self._root_cause(failures)
        for rank, since in self._stopped_since.items():
            if time.monotonic() - since > self._stall_seconds:
                raise self._stall_error(rank)

    def _root_cause(self, failures: list[GraphSDKError]) -> GraphSDKError:
        """Return the first failure that is not merely the effect of another. Wait briefly for one to arrive."""
        deadline = time.monotonic() + _ROOT_CAUSE_SECONDS
        while True:
            for failure in failures:
                if not isinstance(failure, PeerError):
                    return failure
            if not self.running or time.monotonic() >= deadline:
                return failures[0]
            failures += self._receive(0.05)

    def _stall_error(self, rank: int) -> RunError:
        return RunError(
            f"timed out: rank {rank} is missing. Its process has been stopped or frozen for {self._stall_seconds:g} s"
        )

    def _receive(self, seconds: float) -> list[GraphSDKError]:
        """Read one message from each channel that has one, and return the failures among them."""
        failures: list[GraphSDKError] = []
        senders = [key.data for key, _ in self._selector.select(seconds)]
        # The supervisor is read last, because a rank's own report says more than its exit status.
        senders.sort(key=lambda sender: sender is _SUPERVISOR)
        for sender in senders:
            try:
                message = self._channels[sender].receive()
            except ChannelClosed:
                self._selector.unregister(self._channels[sender].socket)
                self._closed.add(sender)
                if sender is _SUPERVISOR and self.running:
                    failures.append(RunError("the process that supervises the ranks has ended"))
                    self.running.clear()
                continue
            if "error" in message:
                error_class = getattr(errors, message["kind"], RunError)
                failures.append(error_class(message["error"]))
                self._reported_failure.add(sender)
            elif sender is not _SUPERVISOR:
                self._inbox[sender].append(message)
            elif failure := self._record_status(message):
                failures.append(failure)
        return failures

    def _record_status(self, message: dict[str, Any]) -> RunError | None:
        """Record what the supervisor reports about the ranks' processes. Return an error if one ended badly."""
        match message:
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
                self._exit_codes[rank] = code
                if code and rank not in self._reported_failure and not self._reports_exits:
                    return RunError(f"rank {rank} {describe_exit(code)}")
        return None


def describe_exit(code: int) -> str:
    """Describe an exit code. A negative one is the number of the signal that killed the process."""
    if code > 0:
        return f"exited with status {code}"
    if -code == signal.SIGKILL:
        return "was killed by SIGKILL (if nobody sent it, memory may have run out)"
    if -code in set(signal.Signals):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"


def _environment(table: RankTable, ranks: Sequence[int], local: bool, server_id: str | None) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(threads_per_rank(len(ranks)))}
    of_this_job = {
        "RANK_SIZE": str(table.world_size),
        "RANK_TABLE_FILE": str(table.path or ""),
        JOB_ID: secrets.token_hex(8),
        LOCAL: str(int(local)),
        SERVER_ID: server_id or "",
    }
    return {**defaults, **os.environ, **of_this_job}


def _stop(
    supervisor: "subprocess.Popen[bytes] | ForkedProcess",
    channels: dict[int | None, Channel],
    selector: selectors.BaseSelector,
    owner_pid: int,
) -> None:
    """End every process of the job, and return when they are gone."""
    if os.getpid() != owner_pid:  # A child that the user forked does not own the job.
        return
    supervisor.terminate()
    supervisor.send_signal(signal.SIGCONT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        supervisor.wait(10)
    supervisor.kill()
    supervisor.wait()
    selector.close()
    for channel in channels.values():
        channel.close()

"""The process between a launcher and its ranks.

It imports torch once and forks the ranks from that, tells the launcher when one ends, and ends them all when
the launcher does, in whatever way. The user's own process is never forked, and never imported again.
"""

import contextlib
import ctypes
import gc
import importlib
import io
import json
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from graphsdk.errors import RunError
from graphsdk.runtime.launch.job import describe_error, python_command
from graphsdk.support.channel import Channel, ChannelClosed

# Elsewhere a process with system frameworks loaded does not survive a fork, so ranks start new interpreters.
_CAN_FORK_TORCH = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 2.0


def main() -> None:
    launcher = Channel(socket.socket(fileno=int(sys.argv[1])))
    try:
        order = launcher.receive()
    except ChannelClosed:
        return
    if _CAN_FORK_TORCH:
        gc.disable()
        importlib.import_module("graphsdk.runtime.engines.preload")
        gc.freeze()  # Otherwise the collector touches every shared page, and each rank gets its own copy.
        gc.enable()
    helper = _Helper(launcher, order)
    if (descriptor := helper.run()) is None:
        os._exit(0)  # Taking torch down in an orderly way would only keep the launcher waiting.
    sys.argv[1:] = [json.dumps([descriptor, order["entry"], order["arguments"]])]
    if not _CAN_FORK_TORCH:
        os.execv(sys.executable, [*python_command("graphsdk.runtime.launch.helper:enter_rank"), sys.argv[1]])
    enter_rank()


def enter_rank() -> None:
    descriptor, entry, arguments = json.loads(sys.argv[1])
    os.set_inheritable(descriptor, False)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Whole lines, so that those of different ranks do not mix.
            stream.reconfigure(line_buffering=True, write_through=False)
    module, _, function = entry.partition(":")
    getattr(importlib.import_module(module), function)(Channel(socket.socket(fileno=descriptor)), *arguments)


class _Helper:
    def __init__(self, launcher: Channel, order: dict[str, Any]) -> None:
        self.launcher = launcher
        self.order = order
        self.ranks: dict[int, int] = {}  # by process id
        self.signals, self.alarm = socket.socketpair()

    def run(self) -> int | None:
        """In a new rank, returns the descriptor of its channel. In the helper, returns None when all is over."""
        self.alarm.setblocking(False)
        signal.set_wakeup_fd(self.alarm.fileno())
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        folder = None
        try:
            if self.order["table"]:  # It lies here because this process can clean up after a killed launcher.
                folder = tempfile.mkdtemp(prefix="graphsdk-")
                os.environ["RANK_TABLE_FILE"] = os.path.join(folder, "rank_table.json")
                Path(os.environ["RANK_TABLE_FILE"]).write_text(self.order["table"])
            for at, (rank, device, descriptor) in enumerate(self.order["ranks"]):
                helper = os.getpid()
                if not (pid := os.fork()):
                    self.become_rank(at, rank, device, helper)
                    return int(descriptor)
                with contextlib.suppress(OSError):
                    os.setpgid(pid, pid)
                self.ranks[pid] = rank
                os.close(descriptor)
            self.launcher.try_send({"pids": list(self.ranks)})
            self.watch()
        except OSError as error:
            self.launcher.try_send(describe_error(RunError(f"cannot start the ranks: {error}")))
        self.end_ranks()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        return None

    def become_rank(self, at: int, rank: int, device: int, helper: int) -> None:
        os.setpgid(0, 0)  # Whatever the rank starts ends with it.
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != helper:
            os._exit(1)
        for end in (self.launcher, self.signals, self.alarm):
            end.close()
        for *_, descriptor in self.order["ranks"][at + 1 :]:
            os.close(descriptor)
        if at:  # The keyboard belongs to the first rank.
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), 0)
        os.environ.update(RANK_ID=str(rank), DEVICE_ID=str(device))

    def watch(self) -> None:
        poller = select.poll()
        for source in (self.launcher, self.signals):
            poller.register(source, select.POLLIN)
        # The launcher's socket can outlive it in a child that it forked, so look at the parent too.
        while self.ranks and os.getppid() == self.order["launcher"]:
            ready = dict(poller.poll(200))
            if self.launcher.fileno() in ready or (ready and signal.SIGTERM in self.signals.recv(4096)):
                return
            self.reap()

    def reap(self) -> None:
        while self.ranks:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if not pid:
                return
            if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                self.launcher.try_send({"stopped" if os.WIFSTOPPED(status) else "continued": self.ranks[pid]})
            else:
                _signal_group(pid, signal.SIGKILL)
                self.launcher.try_send({"ended": self.ranks.pop(pid), "code": os.waitstatus_to_exitcode(status)})

    def end_ranks(self) -> None:
        self.launcher.socket.setblocking(False)  # Nobody reads any more, and a full buffer must not hold this up.
        for numbers in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
            for number in numbers:
                for pid in self.ranks:
                    _signal_group(pid, number)
            deadline = time.monotonic() + _GRACE_SECONDS
            while self.ranks and time.monotonic() < deadline:
                time.sleep(0.002)
                self.reap()


def _signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)

"""The supervisor: the process between a launcher and its ranks.

It imports torch, if the ranks need it, and then forks them. It reports to the launcher when a rank ends, and it ends
all ranks when the launcher ends, however that happens. The user's script is never imported again, and the launcher's
own process is forked only to record torch code, since the function of `capture` may be a closure.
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
from graphsdk.runtime.launch.job import describe_error, find_function, function_name, python_command
from graphsdk.support.channel import Channel, ChannelClosed

# On other systems, a process that has loaded system frameworks does not survive a fork, so ranks start afresh.
_CAN_FORK_TORCH = sys.platform == "linux"
_NEEDED_BY_EVERY_RANK = ("numpy.random", "graphsdk.runtime.engines.rank")
_PR_SET_PDEATHSIG = 1  # the prctl option that names a signal to receive when the parent dies
_GRACE_SECONDS = 2.0  # how long the ranks get to end after each signal


def main() -> None:
    """Start the ranks of the job that the launcher describes, and supervise them."""
    descriptor, job_spec = fork_ranks(Channel(socket.socket(fileno=int(sys.argv[1]))))
    sys.argv[1:] = [json.dumps([descriptor, job_spec["entry"], job_spec["arguments"]])]
    if not _CAN_FORK_TORCH:
        os.execv(sys.executable, [*python_command(function_name(enter_rank)), sys.argv[1]])
    enter_rank()


def fork_ranks(launcher: Channel) -> tuple[int, dict[str, Any]]:
    """Supervise the job until it ends. Only the ranks return, each with its channel's descriptor and the job."""
    gc.disable()
    for module in _NEEDED_BY_EVERY_RANK:  # The launcher may still be busy, so these cost no time.
        importlib.import_module(module)
    try:
        job_spec = launcher.receive()
    except ChannelClosed:
        os._exit(0)
    if _CAN_FORK_TORCH:
        for module in job_spec["preloads"]:
            importlib.import_module(module)
        gc.freeze()  # Otherwise the collector touches every shared page, and each rank gets its own copy.
    gc.enable()
    descriptor = _Supervisor(launcher, job_spec).run()
    if descriptor is None:
        os._exit(0)  # Shutting torch down in an orderly way would only keep the launcher waiting.
    return descriptor, job_spec


def enter_rank() -> None:
    """Call the job's entry function in a new rank."""
    descriptor, entry, arguments = json.loads(sys.argv[1])
    os.set_inheritable(descriptor, False)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Write whole lines, so that the output of ranks does not mix.
            stream.reconfigure(line_buffering=True, write_through=False)
    launcher = Channel(socket.socket(fileno=descriptor))
    find_function(entry)(launcher, *arguments)


class _Supervisor:
    def __init__(self, launcher: Channel, job_spec: dict[str, Any]) -> None:
        self.launcher = launcher
        self.job_spec = job_spec
        self.rank_by_pid: dict[int, int] = {}  # of the ranks that have not ended
        # Python writes the number of each signal into this pair, which wakes `watch`.
        self.signal_reader, self.signal_writer = socket.socketpair()

    def run(self) -> int | None:
        """Fork and supervise the ranks, and return None at the end. In each rank, return its channel's descriptor."""
        self.signal_writer.setblocking(False)
        signal.set_wakeup_fd(self.signal_writer.fileno())
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        folder = None
        try:
            # This process writes the table, because it can still remove the file if the launcher is killed.
            if self.job_spec["table"]:
                folder = tempfile.mkdtemp(prefix="graphsdk-")
                os.environ["RANK_TABLE_FILE"] = os.path.join(folder, "rank_table.json")
                Path(os.environ["RANK_TABLE_FILE"]).write_text(self.job_spec["table"])
            supervisor_pid = os.getpid()
            for index, (rank, device, descriptor) in enumerate(self.job_spec["ranks"]):
                pid = os.fork()
                if pid == 0:
                    self.become_rank(index, rank, device, supervisor_pid)
                    return int(descriptor)
                with contextlib.suppress(OSError):
                    os.setpgid(pid, pid)
                self.rank_by_pid[pid] = rank
                os.close(descriptor)
            self.launcher.try_send({"pids": list(self.rank_by_pid)})
            self.watch()
        except OSError as error:
            self.launcher.try_send(describe_error(RunError(f"cannot start the ranks: {error}")))
        self.end_ranks()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        return None

    def become_rank(self, index: int, rank: int, device: int, supervisor_pid: int) -> None:
        """Set up a process that was just forked as the rank at `index` among this machine's ranks."""
        os.setpgid(0, 0)  # In its own process group, whatever the rank starts can be ended with it.
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != supervisor_pid:  # The supervisor died before prctl took effect.
            os._exit(1)
        for end in (self.launcher, self.signal_reader, self.signal_writer):
            end.close()
        for *_, descriptor in self.job_spec["ranks"][index + 1 :]:
            os.close(descriptor)
        if index > 0:  # Only the first rank reads standard input.
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), 0)
        os.environ.update(RANK_ID=str(rank), DEVICE_ID=str(device))

    def watch(self) -> None:
        """Return when all ranks have ended, when the launcher is gone, or on SIGTERM."""
        poller = select.poll()
        for source in (self.launcher, self.signal_reader):
            poller.register(source, select.POLLIN)
        # A child that the launcher forked can keep its socket open, so the parent's process id is checked too.
        while self.rank_by_pid and os.getppid() == self.job_spec["launcher_pid"]:
            ready = dict(poller.poll(200))
            if self.launcher.fileno() in ready:  # The launcher sends nothing more, so it has closed its end.
                return
            if ready and signal.SIGTERM in self.signal_reader.recv(4096):
                return
            self.reap()

    def reap(self) -> None:
        """Report each rank that has stopped, continued or ended to the launcher."""
        while self.rank_by_pid:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if not pid:
                return
            if os.WIFSTOPPED(status):
                self.launcher.try_send({"stopped": self.rank_by_pid[pid]})
            elif os.WIFCONTINUED(status):
                self.launcher.try_send({"continued": self.rank_by_pid[pid]})
            else:
                _signal_group(pid, signal.SIGKILL)
                self.launcher.try_send({"ended": self.rank_by_pid.pop(pid), "code": os.waitstatus_to_exitcode(status)})

    def end_ranks(self) -> None:
        """Ask the remaining ranks to end, and kill those that do not."""
        self.launcher.socket.setblocking(False)  # Nobody reads any more, and a full buffer must not hold this up.
        for numbers in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
            for number in numbers:
                for pid in self.rank_by_pid:
                    _signal_group(pid, number)
            deadline = time.monotonic() + _GRACE_SECONDS
            while self.rank_by_pid and time.monotonic() < deadline:
                time.sleep(0.002)
                self.reap()


def _signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)

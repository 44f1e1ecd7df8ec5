"""A copy of this process, with the few methods of `subprocess.Popen` that a job needs."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Mapping


class ForkedProcess:
    """Calls a function in a new session, and ends without running any of its parent's exit handlers."""

    def __init__(self, function: Callable[[], None], environment: Mapping[str, str]) -> None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()  # Otherwise each process would print what is in the buffer.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Python warns if there are threads, as torch's are.
            self._pid: int | None = os.fork()
        if self._pid == 0:
            try:
                os.setsid()
                os.environ.update(environment)
                if torch := sys.modules.get("torch"):
                    torch.set_num_threads(1)  # The threads that OpenMP has started do not survive a fork.
                function()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)

    def send_signal(self, number: int) -> None:
        if self._pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout: float = float("inf")) -> None:
        deadline = time.monotonic() + timeout
        with contextlib.suppress(ChildProcessError):
            while self._pid is not None and os.waitpid(self._pid, os.WNOHANG)[0] == 0:
                if time.monotonic() > deadline:
                    raise subprocess.TimeoutExpired("the supervisor", timeout)
                time.sleep(0.002)
        self._pid = None

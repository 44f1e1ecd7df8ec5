"""What runs a rank's programs: the core, its instruction set and its threads."""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable

from graphsdk.runtime.engines.native import library
from graphsdk.topology.place import core_count

# Handing a task to another core costs about a microsecond, and moves its data between caches.
_MIN_SHARED_NANOSECONDS = 2_500
# Longer work is cut into more tasks than threads, which evens out unequal parts and a core that is busy elsewhere.
_MIN_BALANCED_NANOSECONDS = 50_000
_MAX_TASKS_PER_THREAD = 8


class Processor:
    """The core as one rank uses it.

    Attributes:
        kernels: The address of the table of the chosen instruction set.
        run: The core's gs_run.
    """

    def __init__(self, thread_count: int | None) -> None:
        self._core = library.load()
        self.kernels: int = self._core.gs_kernels(library.chosen_instruction_set().encode())
        self.run: Callable[[int], int] = self._core.gs_run
        self.thread_count = thread_count or _default_thread_count()
        self._threads = 0
        self._owner_pid = 0

    def tasks_for(self, nanoseconds: float) -> int:
        """Return how many tasks to cut an instruction into, given a rough guess of its time on one core."""
        if self.thread_count == 1 or nanoseconds < _MIN_SHARED_NANOSECONDS:
            return 1
        if nanoseconds < 2 * _MIN_BALANCED_NANOSECONDS * self.thread_count:
            return min(self.thread_count, int(2 * nanoseconds / _MIN_SHARED_NANOSECONDS))
        per_thread = int(nanoseconds / _MIN_BALANCED_NANOSECONDS / self.thread_count)
        return self.thread_count * min(per_thread, _MAX_TASKS_PER_THREAD)

    def threads(self) -> int:
        """Return the address of the helper threads. They start on the first call, and anew in a forked child."""
        if self._owner_pid != os.getpid():
            self._owner_pid = os.getpid()
            self._threads = self._core.gs_start_threads(self.thread_count - 1)
            weakref.finalize(self, _stop_threads, self._core, self._threads, self._owner_pid).atexit = False
        return self._threads


def _stop_threads(core: ctypes.CDLL, threads: int, owner_pid: int) -> None:
    if threads and os.getpid() == owner_pid:
        core.gs_stop_threads(threads)


def _default_thread_count() -> int:
    """Return torch's number of threads. If torch is not loaded, return the number that it would choose."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(setting), core_count()) if setting.isdecimal() and int(setting) > 0 else core_count()

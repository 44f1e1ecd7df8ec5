"""With this folder on PYTHONPATH, every process runs its native programs in the command that TEST_RUNNER gives.

That is how a core that this Python cannot load is tested: one for another processor, or one with sanitizers. A request
holds a program and a copy of each of its regions, and the reply holds them again. Only the ranks' pipes are shared.
Every buffer gets a region of its own, so that no overflow can hide in the arena.
"""

import ctypes
import os
import shlex
import struct
import subprocess
import threading
import weakref
from pathlib import Path

import numpy as np

from graphsdk.runtime.engines.native.program import NativeProgram
from graphsdk.runtime.engines.native.views import Buffer
from graphsdk.runtime.engines.native.weights import WeightStore

_runners = {}  # by process id, since ranks are forked
_lock = threading.Lock()


def _runner():
    if os.getpid() not in _runners:
        command = shlex.split(os.environ["TEST_RUNNER"])
        _runners[os.getpid()] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return _runners[os.getpid()]


def _path_of_mapping(address):
    """The path under which another process can open the file that is mapped at this address."""
    (line,) = (line for line in Path("/proc/self/maps").read_text().splitlines() if line.startswith(f"{address:x}-"))
    inode = int(line.split()[4])
    for link in Path(f"/proc/{os.getpid()}/fd").iterdir():
        if link.exists() and "memfd:graphsdk" in os.readlink(link) and link.stat().st_ino == inode:
            return bytes(link)
    raise AssertionError("the shared memory has no descriptor")


def _run_remotely(program):
    run, sizes, addresses = program._run, program.region_bytes, list(program.regions)
    pipes = program._transport and program._transport.pipes
    shared = addresses.index(pipes.array.ctypes.data) if pipes and pipes.array.ctypes.data in addresses else -1
    path = _path_of_mapping(addresses[shared]) if shared >= 0 else b""
    time_count = len(program._origins) if run.finish_times else 0
    copied = [(ctypes.addressof(run.progress), ctypes.sizeof(run.progress)), (run.finish_times, 8 * time_count)]
    copied += [region for index, region in enumerate(zip(addresses, sizes, strict=True)) if index != shared]
    progress, times, *regions = (ctypes.string_at(address, size) if size else b"" for address, size in copied)
    head = struct.pack("5q64s", run.words, len(sizes), shared, time_count, bool(run.threads), path)
    with _lock:
        runner = _runner()
        runner.stdin.write(
            b"".join([head, progress, program.words.tobytes(), times, np.int64(sizes).tobytes(), *regions])
        )
        runner.stdin.flush()
        reply = runner.stdout.read(8)
        if not reply:
            del _runners[os.getpid()]
            raise AssertionError(f"the runner has ended with status {runner.wait()}; see its standard error")
        for (address, size), before in zip(copied, [progress, times, *regions], strict=True):
            if (after := runner.stdout.read(size)) != before:
                ctypes.memmove(address, after, size)
    return struct.unpack("q", reply)[0]


class _RemoteProcessor:
    def __init__(self, program, processor):
        self.program = weakref.ref(program)
        self.threads = processor.threads

    def run(self, _):
        return _run_remotely(self.program())


def _make_program(self, code, arguments, *others, make=NativeProgram.__init__, **keywords):
    for buffer in {buffer for _, buffer, _ in code.addresses} - set(arguments):
        if buffer.memory is None:
            buffer.memory = np.full(buffer.nbytes, 0xFF, np.uint8)  # What is read before it is written is NaN.
    make(self, code, arguments, *others, **keywords)
    self._processor = _RemoteProcessor(self, self._processor)


NativeProgram.__init__ = _make_program
WeightStore._allocate = lambda self, size: Buffer(size, np.full(size, 0xFF, np.uint8))

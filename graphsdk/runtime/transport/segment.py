"""An anonymous segment of shared memory, and the POSIX semaphores inside it.

The segment has no name, and the ranks pass it to each other as a file descriptor. So no other user can open it, and the
system frees it when the last rank ends, even after a crash.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import socket
import time
from collections.abc import Sequence

from graphsdk.errors import PeerError, RunError
from graphsdk.runtime.transport import addresses
from graphsdk.runtime.transport.control import Control
from graphsdk.support.text import format_bytes

# Calls that never block go through PyDLL, which keeps the GIL and is faster. CDLL releases the GIL.
_libc_with_gil = ctypes.PyDLL(None)
_libc_without_gil = ctypes.CDLL(None)

# POSIX makes each of these a memory barrier, which a plain flag in shared memory would not be on Arm.
try_wait = _libc_with_gil.sem_trywait  # As in C, it returns 0 if it took the semaphore, and -1 if it could not.
post = _libc_with_gil.sem_post


def initialize(semaphore: ctypes.c_void_p, value: int) -> None:
    """Set up a semaphore that several processes can use."""
    is_shared = 1
    _libc_with_gil.sem_init(semaphore, is_shared, value)


def timed_wait(semaphore: ctypes.c_void_p, seconds: float) -> bool:
    """Wait for a semaphore for at most `seconds`, and return whether it was taken."""
    whole_seconds, nanoseconds = divmod(time.time_ns() + int(seconds * 1e9), 10**9)
    deadline = (ctypes.c_long * 2)(whole_seconds, nanoseconds)  # a struct timespec
    return bool(_libc_without_gil.sem_timedwait(semaphore, deadline) == 0)


def create(size: int) -> int:
    """Create a segment of `size` bytes, and return its descriptor. Containers' small /dev/shm does not limit it."""
    descriptor = -1
    try:
        descriptor = os.memfd_create("graphsdk")
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, size)  # A shortage is an error now, not a SIGBUS in some later run.
    except OSError as error:
        if descriptor >= 0:
            os.close(descriptor)
        is_shortage = error.errno in (errno.ENOSPC, errno.ENOMEM, errno.EFBIG)
        cause = "shared memory is too small" if is_shortage else "shared memory cannot be created"
        raise RunError(
            f"{cause}: the ranks need {format_bytes(size)} ({error.strerror}); raise the limit, or use transport='gloo'"
        ) from None
    return descriptor


def send_descriptor(descriptor: int, control: Control, others: Sequence[int], seconds: float) -> None:
    """Pass the segment to the other ranks of this machine, each of which calls `receive_descriptor`."""
    listener = addresses.listen(addresses.private_address(None))
    with contextlib.closing(listener):
        control.publish(f"shm {control.rank}", os.fsencode(str(addresses.address_of(listener))))
        listener.settimeout(0.1)
        remaining = len(others)
        deadline = time.monotonic() + seconds
        while remaining:
            if control.failure:
                raise control.failure
            still_running = set(others) - control.disconnected
            if remaining > len(still_running) or time.monotonic() > deadline:
                raise PeerError("a rank ended or stalled before it had the shared memory")
            with contextlib.suppress(TimeoutError), listener.accept()[0] as connection:
                if addresses.is_own_user(connection):
                    socket.send_fds(connection, [b"."], [descriptor])
                    remaining -= 1


def receive_descriptor(control: Control, owner: int, seconds: float) -> int:
    """Return the descriptor of the segment that the rank `owner` has created."""
    try:
        address = os.fsdecode(control.lookup(f"shm {owner}", seconds))
        with addresses.connect(address, seconds, source=None) as connection:
            _, (descriptor,), _, _ = socket.recv_fds(connection, bufsize=1, maxfds=1, flags=socket.MSG_CMSG_CLOEXEC)
    except (OSError, RuntimeError, ValueError) as error:
        raise control.failure or PeerError(
            f"rank {control.rank} cannot get shared memory from rank {owner}: {error}"
        ) from None
    return descriptor


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))

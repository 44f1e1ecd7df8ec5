"""Shared memory that has no name, and the semaphores inside it.

Only the ranks hold it, by descriptor. So no other user can open it, and it is gone when they are, however they end.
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

SEMAPHORE_BYTES = 64  # a cache line; sem_t needs 32

# The quick calls keep the GIL. POSIX makes each of them a memory barrier, which plain flags would not be on Arm.
_quick, _blocking = ctypes.PyDLL(None), ctypes.CDLL(None)
try_wait, post = _quick.sem_trywait, _quick.sem_post


def initialize(semaphore: ctypes.c_void_p, value: int) -> None:
    _quick.sem_init(semaphore, 1, value)


def timed_wait(semaphore: ctypes.c_void_p, seconds: float) -> bool:
    deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
    return bool(_blocking.sem_timedwait(semaphore, deadline) == 0)


def create(size: int) -> int:
    """A descriptor of this many bytes. Unlike /dev/shm, which containers keep small, only memory limits it."""
    descriptor = -1
    try:
        descriptor = os.memfd_create("graphsdk")
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, size)  # A shortage is an error now, not a SIGBUS in some later run.
    except OSError as error:
        if descriptor >= 0:
            os.close(descriptor)
        cause = (
            "shared memory is too small"
            if error.errno in (errno.ENOSPC, errno.ENOMEM, errno.EFBIG)
            else "shared memory failed"
        )
        raise RunError(
            f"{cause}: the ranks need {format_bytes(size)} ({error.strerror}); raise the limit, or use transport='gloo'"
        ) from None
    return descriptor


def hand_out(descriptor: int, control: Control, others: Sequence[int], seconds: float) -> None:
    listener = addresses.listen(addresses.private_address(None))
    with contextlib.closing(listener):
        control.publish(f"shm {control.rank}", os.fsencode(str(addresses.address_of(listener))))
        listener.settimeout(0.1)
        left, deadline = len(others), time.monotonic() + seconds
        while left:
            if control.failure or left > len(set(others) - control.gone) or time.monotonic() > deadline:
                raise control.failure or PeerError("a rank ended or stalled before it had the shared memory")
            with contextlib.suppress(TimeoutError), listener.accept()[0] as connection:
                if addresses.is_own_user(connection):
                    socket.send_fds(connection, [b"."], [descriptor])
                    left -= 1


def fetch(control: Control, owner: int, seconds: float) -> int:
    try:
        with addresses.connect(os.fsdecode(control.lookup(f"shm {owner}", seconds)), seconds, None) as connection:
            (descriptor,) = socket.recv_fds(connection, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]
    except (OSError, RuntimeError, ValueError) as error:
        raise control.failure or PeerError(
            f"rank {control.rank} cannot get shared memory from rank {owner}: {error}"
        ) from None
    return descriptor


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))

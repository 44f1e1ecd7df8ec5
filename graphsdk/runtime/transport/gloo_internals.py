"""Every use of gloo that torch does not document, so that a new torch release needs changes in this file alone.

torch's documented calls, such as `init_process_group`, set up one default group for the whole process. That group
is left to the user's program, so the transport creates a `ProcessGroupGloo` of its own and calls it directly.
"""

import contextlib
import datetime
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed

from graphsdk.errors import ConfigError
from graphsdk.runtime.transport import addresses
from graphsdk.runtime.transport.control import Control

if TYPE_CHECKING:  # Only the private module tells the type checker about this public class.
    from torch._C._distributed_c10d import Store as Store
else:
    from torch.distributed import Store

_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_SHORTEST_TIMEOUT = datetime.timedelta(milliseconds=1)


class ControlStore(Store):
    """The store for gloo's set-up keys. It uses the control channels, so it opens no port and leaves no file."""

    def __init__(self, control: Control, seconds: float) -> None:
        super().__init__()
        self._control = control
        self._seconds = seconds

    def set(self, key: str, value: Any) -> None:
        self._control.publish(key, value)

    def get(self, key: str) -> bytes:
        return self._control.lookup(key, self._seconds)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)


class GlooGroup:
    """A gloo process group that listens on one given address and on no other.

    Attributes:
        send: Starts to send a list of one tensor to a rank, under a tag. It returns an object with a `wait` method.
        receive: Starts to receive in the same way.
    """

    def __init__(self, store: Store, *, rank: int, world_size: int, host: str, seconds: float) -> None:
        """Connect to all the other ranks, waiting for at most `seconds`. `host` is the IP address to listen on."""
        group_class: Any = getattr(torch.distributed, "ProcessGroupGloo", None)
        # The documented `isend` and `irecv` need the default group, so there is nothing to fall back to.
        if not (hasattr(group_class, "send") and hasattr(group_class, "recv")):
            raise _unsupported_torch("has no gloo process group with send and recv")

        timeout = datetime.timedelta(seconds=seconds)
        options = _private_options(group_class, host, timeout)
        if options is not None:
            group = group_class(store, rank, world_size, options)
        else:
            with _interface_of(host), _batch_scheduling():
                group = group_class(store, rank, world_size, timeout)
        self.send = group.send
        self.receive = group.recv

    def abort_transfers(self, peer: int, unused_tag: int) -> None:
        """Make all pending transfers fail. Another thread calls this to end a wait for `peer`.

        gloo has no call for this, but it closes all its connections when one transfer times out. So this waits,
        very briefly, for a message that nobody sends.
        """
        with contextlib.suppress(RuntimeError):
            self.receive([torch.empty(1)], peer, unused_tag).wait(_SHORTEST_TIMEOUT)


def _private_options(group_class: Any, host: str, timeout: datetime.timedelta) -> Any:
    """Return options that make gloo listen on `host`, or None if this torch lacks the private class or its fields.

    They are the only way to give gloo an address. By default it listens on whatever the machine's name resolves to,
    which other machines may be able to reach even when all ranks are on this one.
    """
    try:
        options = group_class._Options()
        options._timeout = timeout
        options._threads = 1  # These threads run gloo's own collectives, which graphsdk does not use.
        with _batch_scheduling():
            options._devices = [group_class.create_device(hostname=host)]
    except (AttributeError, TypeError):
        return None
    return options


@contextlib.contextmanager
def _interface_of(host: str) -> Iterator[None]:
    """Make the groups that are created inside listen on `host`, through the variable that torch documents.

    The variable names an interface, and gloo takes that interface's first address. On Linux that is its primary
    IPv4 address. In every other case gloo might listen on an address that the user did not choose, so it is an error.
    """
    interfaces = addresses.interface_addresses() if sys.platform == "linux" else {}
    # torch ignores a value of one character, and splits the value at commas.
    names = [name for name, address in interfaces.items() if address == host and len(name) > 1 and "," not in name]
    if not names:
        raise _unsupported_torch(f"lacks the gloo options that graphsdk needs to listen on {host} alone")
    previous = os.environ.get(_INTERFACE_VARIABLE)
    os.environ[_INTERFACE_VARIABLE] = names[0]
    try:
        yield
    finally:
        if previous is None:
            del os.environ[_INTERFACE_VARIABLE]
        else:
            os.environ[_INTERFACE_VARIABLE] = previous


@contextlib.contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Give the threads that start inside the policy SCHED_BATCH, so that they do not preempt others when they wake.

    gloo's I/O thread otherwise interrupts the sender while that holds a lock, and then spins on the lock. This only
    affects speed, so nothing is done where the system does not allow it.
    """
    try:
        policy = os.sched_getscheduler(0)
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    except (AttributeError, OSError):
        yield
        return
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, policy, os.sched_param(0))


def _unsupported_torch(problem: str) -> ConfigError:
    return ConfigError(
        f"torch {torch.__version__} {problem}; install the release that graphsdk was tested with: "
        "pip install 'torch==2.13.*'"
    )

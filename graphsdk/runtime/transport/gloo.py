"""Ranks as processes, joined by gloo's point-to-point transfers."""

import contextlib
import datetime
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch._C._distributed_c10d import ProcessGroupGloo, Store

from graphsdk.errors import PeerError, name_ranks
from graphsdk.runtime.transport.base import Lane, Transfers, Transport
from graphsdk.runtime.transport.control import Control
from graphsdk.runtime.transport.rendezvous import meet
from graphsdk.runtime.transport.watchdog import Wait, Watchdog
from graphsdk.topology.place import Place, Timeouts

_FOR_EVER = datetime.timedelta(days=3650)  # The watchdog keeps the time, because it can say who is missing.
_UNUSED_TAG = len(Lane)


class _Store(Store):
    """gloo's set-up keys go over the control channels, so no port is opened and no file is left."""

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


@contextlib.contextmanager
def _polite_threads() -> Iterator[None]:
    """Threads started inside do not preempt others when they wake.

    gloo's I/O thread otherwise interrupts the sender while that holds a lock, and then spins on it.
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


class GlooTransport(Transport):
    def __init__(self, place: Place, timeouts: Timeouts, name: str = "gloo") -> None:
        super().__init__(place.rank, place.table.world_size)
        channels, host = meet(place, timeouts.connect, name)
        self._group: Any = None
        self._watchdog = Watchdog(self, channels, timeouts.execute, self._abort)
        control, seconds = self._watchdog.control, min(max(timeouts.connect, 5), _FOR_EVER.total_seconds())
        try:
            # A group of our own leaves torch.distributed's default one to the user.
            gloo: Any = ProcessGroupGloo
            options = gloo._Options()
            with _polite_threads():
                options._devices = [gloo.create_device(hostname=host)]
            options._threads, options._timeout = 1, datetime.timedelta(seconds=seconds)
            self._store = _Store(control, seconds)
            self._group = gloo(self._store, self.rank, self.world_size, options)
        except BaseException as error:
            cause = control.failure or (f"{name_ranks(control.gone)} ended" if control.gone else error)
            self.close(news := f"rank {self.rank} could not connect to the others: {cause}")
            if isinstance(error, RuntimeError):
                raise PeerError(news) from None
            raise

    def _exchange(self, sends: Transfers, receives: Transfers, lane: Lane) -> None:
        self._finish(self._start(sends, receives, lane))

    def _start(self, sends: Transfers, receives: Transfers, lane: Lane) -> list[tuple[Wait, Any]]:
        watchdog, tag, now = self._watchdog, int(lane), time.monotonic()
        if watchdog.control.failure:
            raise watchdog.control.failure
        waits = [watchdog.post(peer, 2 * tag + 1, now) for peer, _ in receives]
        watchdog.exchange = waits = waits + [watchdog.post(peer, 2 * tag, now) for peer, _ in sends]
        started = []
        for wait, (peer, tensor) in zip(waits, (*receives, *sends), strict=True):
            try:
                started.append((wait, (self._group.recv if wait.stream % 2 else self._group.send)([tensor], peer, tag)))
            except RuntimeError:
                raise watchdog.explain_break(peer) from None
        return started

    def _finish(self, started: list[tuple[Wait, Any]]) -> None:
        watchdog = self._watchdog
        try:
            for wait, work in started:
                watchdog.wait = wait
                work.wait(_FOR_EVER)
        except RuntimeError:
            raise watchdog.explain_break(wait.peer) from None
        finally:
            watchdog.wait, watchdog.exchange = None, []

    def _abort(self, peer: int) -> None:
        # gloo has no call for this, but one transfer that times out fails all the others.
        with contextlib.suppress(RuntimeError):
            self._group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))

    def close(self, failure: str | None = None) -> None:
        try:
            if failure is None:
                self._watchdog.drain()
            else:
                self._watchdog.control.fail(PeerError(failure), failure)
        finally:
            self._watchdog.stop()
            self._watchdog.control.close()
            self._group = None

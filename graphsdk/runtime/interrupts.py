"""Deferring Ctrl-C and similar signals while variables are being overwritten."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# Ctrl-C, and the signals with which schedulers and timers end a training loop. Their handlers often raise too.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2)
# How long a signal waits for a run that may be slow or stalled.
RUN_GRACE_SECONDS = 10.0


class DeferredSignals:
    """Defers the Python handlers of signals that arrive inside this `with` block until the block ends.

    With `grace_seconds`, a signal waits no longer than that, and a second one does not wait at all.

    A signal mask is not enough: another thread can receive the signal, and Python then still runs the handler in the
    main thread.
    """

    def __init__(self, grace_seconds: float | None = None) -> None:
        self._grace_seconds = grace_seconds
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._pending: dict[int, FrameType | None] = {}
        self._timer: threading.Timer | None = None
        self._is_deferring = False

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # Handlers run only there.
            return
        self._is_deferring = True
        try:
            for number in _SIGNALS:
                handler = signal.getsignal(number)
                if callable(handler):
                    self._handlers[number] = handler
                    signal.signal(number, self._defer)
        except BaseException:  # A signal arrived whose handler was not yet replaced, and that handler raised.
            self.__exit__()
            raise

    def _defer(self, number: int, frame: FrameType | None) -> None:
        # With a timer, this is either a second signal or the timer's repeat of the first.
        if not self._is_deferring or self._timer is not None:
            self._pending.pop(number, None)
            self._handlers[number](number, frame)
            return
        self._pending[number] = frame
        if self._grace_seconds is not None:
            self._timer = threading.Timer(self._grace_seconds, signal.pthread_kill, [threading.get_ident(), number])
            self._timer.daemon = True
            self._timer.start()

    def __exit__(self, *_: object) -> None:
        try:
            # The handler of Ctrl-C is restored last, so that it cannot interrupt this loop.
            for number, handler in reversed(self._handlers.items()):
                signal.signal(number, handler)
        finally:
            self._is_deferring = False
            if self._timer is not None:
                self._timer.cancel()
        for number, frame in self._pending.items():
            self._handlers[number](number, frame)

"""Putting off Ctrl-C while variables are being overwritten."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# Ctrl-C, and the signals with which schedulers and timers end a training loop. Their handlers often raise too.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2)


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """Python's handlers of signals that arrive inside the block run after it.

    A signal mask would not do: another thread can take the signal, and the handler then still runs in this one.
    """
    if threading.current_thread() is not threading.main_thread():  # Handlers run only there.
        yield
        return
    handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
    pending: list[tuple[int, FrameType | None]] = []
    is_deferring = True

    def defer(number: int, frame: FrameType | None) -> None:
        if is_deferring:
            pending.append((number, frame))
        else:  # Another handler raised before this one could be put back.
            handlers[number](number, frame)

    try:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, defer)
        yield
    finally:
        try:
            for replaced, original in reversed(handlers.items()):  # Ctrl-C last, so that it cannot cut this short.
                signal.signal(replaced, original)
        finally:
            is_deferring = False
        for arrived, frame in pending:
            handlers[arrived](arrived, frame)

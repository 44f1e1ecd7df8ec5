"""The `graphsdk` logger. Ascend's environment variables configure it, and each line shows the rank."""

import logging
import os
import sys

from graphsdk.errors import ConfigError

_LEVELS = {"0": logging.DEBUG, "1": logging.INFO, "2": logging.WARNING, "3": logging.ERROR, "4": 100}

logger = logging.getLogger("graphsdk")
logger.addHandler(logging.NullHandler())


class _RankTag(logging.Filter):
    """Adds the attribute `rank` to each record."""

    rank: int | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        record.rank = current_rank() or 0
        return True


class _TerminalHandler(logging.Handler):
    """Writes to standard error or output. It looks the stream up each time, since tests and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stdout if os.environ.get("ASCEND_SLOG_PRINT_TO_STDOUT") == "1" else sys.stderr
        tag = f"[{record.levelname}] [rank {getattr(record, 'rank', 0)}] "
        stream.write("".join(f"{tag}{line}\n" for line in record.getMessage().splitlines()))
        stream.flush()


_tag = _RankTag()
_terminal = _TerminalHandler()
logger.addFilter(_tag)


def current_rank() -> int | None:
    """Return the rank of the last Session in this process, or else RANK_ID, or else None."""
    if _tag.rank is not None:
        return _tag.rank
    text = os.environ.get("RANK_ID", "").strip()
    return int(text) if text.isdecimal() else None


def set_rank(rank: int | None) -> None:
    """Set the rank that log lines show."""
    _tag.rank = rank


def configure() -> None:
    """Apply the logging variables of the environment. If none is set, logging is left to the application."""
    level = os.environ.get("ASCEND_GLOBAL_LOG_LEVEL", "").strip()
    if not level and os.environ.get("ASCEND_SLOG_PRINT_TO_STDOUT") != "1":
        if _terminal in logger.handlers:
            logger.removeHandler(_terminal)
            logger.setLevel(logging.NOTSET)
        return
    if level and level not in _LEVELS:
        raise ConfigError(
            f"ASCEND_GLOBAL_LOG_LEVEL is {level!r}; use 0 (debug), 1 (info), 2 (warning), 3 (error) or 4 (off)"
        )
    logger.setLevel(_LEVELS[level or "3"])
    logger.addHandler(_terminal)

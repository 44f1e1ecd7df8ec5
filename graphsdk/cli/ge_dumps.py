"""What the commands `check` and `info` do with GE's own dumps."""

import argparse
import os
from collections.abc import Sequence

from graphsdk.checker.outcome import CheckOutcome
from graphsdk.errors import ConfigError
from graphsdk.formats.ge.files import is_dump


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that apply only to GE's dumps."""


def are_dumps(paths: Sequence[str]) -> bool:
    """Return whether the paths are GE's dumps or folders of them. A mix with other files is refused."""
    dumps = [path for path in paths if os.path.isdir(path) or is_dump(path)]
    others = [path for path in paths if path not in dumps]
    if dumps and others:
        raise ConfigError(f"{dumps[0]} is from GE, but {others[0]} is not; pass only GE's dumps, or none")
    return bool(dumps)


def refuse_flags(arguments: argparse.Namespace) -> None:
    """Refuse the flags of `add_flags`, for input that is no dump."""


def check(arguments: argparse.Namespace) -> CheckOutcome:
    raise ConfigError("GE's dumps cannot be checked yet; `graphsdk info` lists their collectives")

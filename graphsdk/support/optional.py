"""Packages that come with an extra, imported on first use."""

import importlib
from types import ModuleType

from graphsdk.errors import ConfigError


def optional_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ConfigError(
            f"this needs the package {name.partition('.')[0]}; install graphsdk's extra, as in pip install '.[models]'"
        ) from None

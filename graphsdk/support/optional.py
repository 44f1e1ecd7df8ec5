"""Importing the packages of the extra `models` when they are first needed."""

import importlib
from types import ModuleType

from graphsdk.errors import ConfigError


def optional_module(name: str) -> ModuleType:
    """Import a module, or raise a ConfigError that says how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        package = name.partition(".")[0]
        raise ConfigError(
            f"this needs the package {package}; install graphsdk with its extra, as in pip install '.[models]'"
        ) from None

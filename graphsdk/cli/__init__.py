"""The `graphsdk` command."""

from graphsdk.cli.main import main

__all__ = ["main"]

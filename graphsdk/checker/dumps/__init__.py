"""Checking the communication in GE's own dumps, where only what is certain counts as an error."""

from graphsdk.checker.dumps.check import check_dumps

__all__ = ["check_dumps"]

"""Finding hangs and wrong sums before a run, from the graphs alone."""

from graphsdk.checker.check import check
from graphsdk.checker.findings import CheckWarning, Finding

__all__ = ["CheckWarning", "Finding", "check"]

"""Finding hangs and wrong sums before a run, from the graphs alone."""

from graphsdk.analysis.check import check
from graphsdk.analysis.findings import CheckWarning, Finding

__all__ = ["CheckWarning", "Finding", "check"]

"""Finding hangs and wrong numbers before a run, from the graphs alone."""

from graphsdk.checker.check import check
from graphsdk.checker.findings import CheckWarning, Finding
from graphsdk.checker.ignoring import ignore_findings
from graphsdk.checker.inferred import infer_layouts

__all__ = ["CheckWarning", "Finding", "check", "ignore_findings", "infer_layouts"]

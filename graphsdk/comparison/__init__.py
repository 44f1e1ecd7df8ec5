"""Running a single-device graph beside its multi-rank version, and finding where the two part."""

from graphsdk.comparison.search import Comparison, compare

__all__ = ["Comparison", "compare"]

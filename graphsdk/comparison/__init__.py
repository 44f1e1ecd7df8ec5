"""Running a single-device graph beside its multi-rank version, and finding where their values begin to differ."""

from graphsdk.comparison.outputs import Comparison, compare

__all__ = ["Comparison", "compare"]

"""Converting a graph from floats to integers. docs/fixed-point.md describes the arithmetic."""

from graphsdk.transforms.fixed_point.driver import fixed_point

__all__ = ["fixed_point"]

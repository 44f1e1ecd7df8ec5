"""From floats to integers. docs/fixed-point.md has the arithmetic."""

from graphsdk.transforms.fixed_point.rules import fixed_point

__all__ = ["fixed_point"]

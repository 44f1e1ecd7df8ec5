"""Rank tables, and one process's place in the world that they describe."""

from graphsdk.topology.dialects import choose_table, inspect_table, read_table
from graphsdk.topology.reader import CHIPS
from graphsdk.topology.table import RankTable

__all__ = ["CHIPS", "RankTable", "choose_table", "inspect_table", "read_table"]

"""Estimating a job's memory, traffic and time from its graphs, and searching for its best split."""

from graphsdk.planning.entry import estimate
from graphsdk.planning.estimates import Estimate, RankEstimate

__all__ = ["Estimate", "RankEstimate", "estimate"]

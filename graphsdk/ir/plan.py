"""What `shard` decided. `plan_text.py` shows it.

A plan holds only what the graphs cannot tell. Types, sizes and placements are read from the graphs when the plan is
shown, so they stay true after a transform such as `quantize`.
"""

import dataclasses
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from graphsdk.ir.node import Node

MICROBATCH_MARK = "/microbatch"  # It follows a node's name in the names of its copies for the micro-batches.


class Cause(enum.Enum):
    """The reasons for which `shard` adds a collective, each with the words that a plan prints."""

    PARTIAL_RESULTS = "joins the parts of {node}"
    OWN_PARTS = "joins the parts of {node}, of which each rank needs only a slice"
    OUTPUT = "gathers {node}: it is an output"
    HINT = "gathers {node}: a hint asks for it"
    NEEDED_WHOLE = "gathers {node}: {reader} needs it whole"
    NO_RULE = "gathers {node}: {reader} has no rule for splitting"
    EXPERT_COUNTS = "tells each rank how many rows its experts get in {node}"
    TO_EXPERTS = "takes the rows of {node} to their experts"
    FROM_EXPERTS = "brings the rows of {node} back from their experts"
    BETWEEN_STAGES = "passes {node} {reader}"
    IN_SLICES = "gathers {node}, which came from the other stage in slices"
    OVER_STAGES = "adds up the stages' terms of {node}"


class Reason(NamedTuple):
    """Why one collective is there."""

    cause: Cause
    node: str  # the name of the node whose value it joins or gathers
    reader: str = ""  # the operator that needs the value whole, or the stages that it passes between

    def __str__(self) -> str:
        return self.cause.value.format(node=self.node, reader=self.reader)


@dataclasses.dataclass(frozen=True)
class ShardPlan:
    """The decisions of `shard`.

    Attributes:
        mesh: The size of each axis. The last axis is on neighbouring ranks.
        variable_dims: For each named variable, the dimension that each axis splits, or None if it splits none.
        weight_sources: For each weight of a rank, the name of the weight that it was taken from. The names differ
            where a rank holds one constant in two layouts.
        reasons: For the first rank of each stage of the pipeline, why each collective is there, by its node's name.
        keywords: The keywords that chose the schemes, or None if `nproc` or `mesh` was given in their place.
        chunk_variables: For each chunk of the pipeline, the named variables that it is the first to read.
    """

    mesh: Mapping[str, int]
    variable_dims: Mapping[str, Mapping[str, int | None]]
    weight_sources: Mapping[str, str]
    reasons: Sequence[Mapping[str, Reason]]
    keywords: Mapping[str, Any] | None = None
    chunk_variables: Sequence[Sequence[str]] = ()


def rule_for_sizes(keywords: Mapping[str, Any]) -> str:
    """Return what these keywords of `shard` ask of named sizes in the feeds, or nothing."""
    parts = {name: keywords[name] for name in ("microbatches", "dp", "ep") if name in keywords}
    rules = []
    if parts:
        factors = " times ".join(f"{name}={count}" for name, count in parts.items())
        rules.append(f"a named batch size must divide by {factors}")
    if keywords.get("sequence_parallel") and "tp" in keywords:
        rules.append(f"with sequence_parallel, a named length must divide by tp={keywords['tp']}")
    return "; ".join(rules)


def holds_weight(node: Node) -> bool:
    """Return whether the node is a variable or a constant, other than a short list of integers such as a shape."""
    return (node.is_constant or node.is_variable) and node.type.known is None


def weight_bytes(nodes: Iterable[Node]) -> int:
    """Return the size of the constants and variables among these nodes."""
    return sum(node.type.nbytes for node in nodes if holds_weight(node))

"""Making graphs: from a user's calls, and by replaying another graph.

Users get `GraphBuilder`, `TensorHolder` and the two scopes. The other names here are the interface for those who write
operators' rules and transforms, which docs/extending.md describes. Nothing outside this package reads a builder's or a
tensor's private attributes.
"""

from graphsdk.builder.builder import GraphBuilder, draft_of
from graphsdk.builder.draft import GraphDraft
from graphsdk.builder.replay import Replay, remove_dead_nodes, rewrite, specialize
from graphsdk.builder.scopes import attr_scope, control_dependency_scope, fresh_scope, with_provenance
from graphsdk.builder.tensor import TensorHolder, node_of, type_of, value_of

__all__ = [
    "GraphBuilder",
    "GraphDraft",
    "Replay",
    "TensorHolder",
    "attr_scope",
    "control_dependency_scope",
    "draft_of",
    "fresh_scope",
    "node_of",
    "remove_dead_nodes",
    "rewrite",
    "specialize",
    "type_of",
    "value_of",
    "with_provenance",
]

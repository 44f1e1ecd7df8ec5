"""Making graphs: from a user's calls, and by replaying another graph."""

from graphsdk.builder.builder import GraphBuilder
from graphsdk.builder.replay import Replay, specialize
from graphsdk.builder.scopes import attr_scope, control_dependency_scope
from graphsdk.builder.tensor import TensorHolder

__all__ = ["GraphBuilder", "Replay", "TensorHolder", "attr_scope", "control_dependency_scope", "specialize"]

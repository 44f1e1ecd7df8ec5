"""Build, view, check and run tensor-parallel graphs with NPU collectives, on CPUs."""

from graphsdk import ops
from graphsdk.analysis import CheckWarning, Finding, check
from graphsdk.builder import GraphBuilder, TensorHolder, attr_scope, control_dependency_scope
from graphsdk.dtypes import DataType
from graphsdk.errors import CheckError, ConfigError, FeedError, FileError, GraphError, GraphSDKError, RunError
from graphsdk.executor import Executor
from graphsdk.graph import Graph
from graphsdk.io import load
from graphsdk.profile import Profile
from graphsdk.session import Session
from graphsdk.simulation import simulate
from graphsdk.version import __version__

__all__ = [
    "CheckError",
    "CheckWarning",
    "ConfigError",
    "DataType",
    "Executor",
    "FeedError",
    "FileError",
    "Finding",
    "Graph",
    "GraphBuilder",
    "GraphError",
    "GraphSDKError",
    "Profile",
    "RunError",
    "Session",
    "TensorHolder",
    "__version__",
    "attr_scope",
    "check",
    "control_dependency_scope",
    "load",
    "ops",
    "simulate",
]

"""Turning a single-device graph into one graph for each rank. docs/architecture.md explains how."""

from graphsdk.transforms.shard.entry import shard

__all__ = ["shard"]

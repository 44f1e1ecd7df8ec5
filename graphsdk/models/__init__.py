"""Graphs of language models, from a Hugging Face name or folder. docs/models.md describes them."""

from graphsdk.models.catalog import build_graph

__all__ = ["build_graph"]

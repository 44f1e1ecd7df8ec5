"""Pretrained models, from a Hugging Face name, a folder or a GGUF file. docs/models.md describes them."""

from graphsdk.models.catalog import build_graph
from graphsdk.models.embedding import embed

__all__ = ["build_graph", "embed"]

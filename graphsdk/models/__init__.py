"""Pretrained models, from a Hugging Face name, a folder or a GGUF file. docs/models.md describes them."""

from graphsdk.models.catalog import build_graph
from graphsdk.models.embedding import embed
from graphsdk.models.generation import Generation, GenerationPiece, generate

__all__ = ["Generation", "GenerationPiece", "build_graph", "embed", "generate"]

"""Training: the update as part of the graph, and checkpoints. See docs/training.md."""

from graphsdk.training.checkpoints import load_checkpoint, save_checkpoint
from graphsdk.training.optimizers import SGD, Adam, AdamW
from graphsdk.training.state import read_variables
from graphsdk.training.step import LossScale, Step, minimize

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "LossScale",
    "Step",
    "load_checkpoint",
    "minimize",
    "read_variables",
    "save_checkpoint",
]

"""Exporting graphs as a folder of plain PyTorch that runs under torchrun.

`formats.torch.writer` writes the model's source, and `formats.torch.standalone` is the runtime that is copied
beside it. This package adds the weights, the sample and the README, and writes the folder.
"""

from graphsdk.exporting.export import export_torch
from graphsdk.exporting.readme import notes_on

__all__ = ["export_torch", "notes_on"]

"""Reading the inputs of `graphsdk run` from .npz files, and writing its results as .npz files."""

import os
from collections.abc import Mapping
from pathlib import Path

from graphsdk.errors import FileError
from graphsdk.formats.torch.standalone.npz_files import SAVED_BFLOAT16, read_npz, write_npz
from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import Array
from graphsdk.support.files import staging


def read_feed(path: str) -> dict[str, Array]:
    """Return the arrays of an .npz file by name, or raise a FileError that says what is wrong with it."""
    arrays = read_npz(path)
    return {name: own.view(dtypes.BF16.numpy) if own.dtype == SAVED_BFLOAT16 else own for name, own in arrays.items()}


def write_results(folder: Path, results: Mapping[int, Mapping[str, Array]]) -> list[Path]:
    """Write rank<r>.npz for every rank and return the paths. If one cannot be written, none is."""
    targets = [folder / f"rank{rank}.npz" for rank in results]
    with staging(folder, f"the results into {folder}") as stage:
        for target, arrays in zip(targets, results.values(), strict=True):
            if target.is_dir():
                raise FileError(f"cannot write {target}: it is a folder")
            with stage.open() as file:
                write_npz(file, arrays)
        for temporary, target in zip(stage.temporaries, targets, strict=True):
            os.replace(temporary, target)
    return targets

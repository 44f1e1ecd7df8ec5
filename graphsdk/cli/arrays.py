"""Feeds and results as .npz files."""

import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from graphsdk import dtypes
from graphsdk.dtypes import Array
from graphsdk.errors import FileError
from graphsdk.files import staging


def read_feed(path: str) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = {}
            for name in archive.namelist():
                with archive.open(name) as file:
                    arrays[name.removesuffix(".npy")] = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise FileError(f"cannot read the input {path}: {error.strerror or error}") from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        tokenize.TokenError,
        ValueError,
        EOFError,
        RuntimeError,
        MemoryError,
    ) as error:
        raise FileError(
            f"{path} is not a whole .npz file of numbers ({error}); write it with np.savez(path, x=array), "
            "with one keyword for each input"
        ) from None
    # np.savez keeps the bytes of bfloat16 but not its name.
    return {name: a.view(dtypes.BF16.numpy) if a.dtype == np.dtype("V2") else a for name, a in arrays.items()}


def write_results(folder: Path, results: Mapping[int, Mapping[str, Array]]) -> list[Path]:
    """rank<r>.npz for every rank, or for none."""
    targets = [folder / f"rank{rank}.npz" for rank in results]
    with staging(folder, f"the results into {folder}") as stage:
        for target, arrays in zip(targets, results.values(), strict=True):
            if target.is_dir():
                raise FileError(f"cannot write {target}: it is a folder")
            # Not np.savez, which would take an output named "file" for its own argument.
            with stage.open() as file, zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(
                            member, array.astype(np.float32) if array.dtype.kind == "V" else array
                        )
        for temporary, target in zip(stage.temporaries, targets, strict=True):
            os.replace(temporary, target)
    return targets

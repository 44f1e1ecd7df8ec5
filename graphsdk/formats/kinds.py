"""Telling the kinds of model files apart, by their names and their first bytes."""

import codecs
import os

from graphsdk.errors import FileError
from graphsdk.support.files import PathLike, as_path

_TORCH_SUFFIXES = (".pt", ".pt2", ".pth", ".ckpt", ".pkl", ".pickle", ".torchscript")
# torch.save writes a zip archive or a pickle.
_TORCH_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_ONNX_START = b"\x08"  # the tag of a model's first field, ir_version


def _first_bytes(path: PathLike) -> bytes:
    """Return the start of a regular file. A pipe is left alone, because what is read from it is gone."""
    if not os.path.isfile(as_path(path)):
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(32)
    except OSError:
        return b""  # Whoever reads the file next says why that fails.


def is_graph_text(path: PathLike) -> bool:
    """Whether the file starts as `Graph.save` starts it, which takes any name."""
    return _first_bytes(path).removeprefix(codecs.BOM_UTF8).startswith(b"ir_version:")


def is_onnx_file(path: PathLike) -> bool:
    """Whether the file is meant to be a binary ONNX model. It may still be damaged."""
    if as_path(path).suffix.lower() == ".onnx":
        return not is_graph_text(path)
    return _first_bytes(path).startswith(_ONNX_START)


def refuse_torch_file(path: PathLike) -> None:
    """Raise a FileError for a file by torch, or any other pickle."""
    suffix = as_path(path).suffix.lower()
    if suffix == ".npz":  # numpy's archives are zip files, like torch's.
        return
    has_torch_name = suffix in _TORCH_SUFFIXES and not is_graph_text(path)
    if has_torch_name or _first_bytes(path).startswith(_TORCH_STARTS):
        raise FileError(
            f"{path} looks like a torch file, a pickle or a zip archive, and not an ONNX model or a graph. graphsdk "
            "opens no such file, because loading one can run any code. If you trust it, load it with torch and pass "
            "the module to graphsdk.from_torch"
        )

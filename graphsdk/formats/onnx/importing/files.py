"""Reading an ONNX file, and telling the user what a file is if it is something else."""

from typing import Any

import onnx
from google.protobuf.message import DecodeError

from graphsdk.errors import FileError
from graphsdk.formats.kinds import is_graph_text, refuse_torch_file
from graphsdk.formats.onnx.importing.problems import InvalidModel, refusing_invalid_model, require_valid
from graphsdk.support.files import PathLike, read_bytes

_MAX_MODEL_BYTES = 2**31 - 1  # protobuf's limit
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model itself with `git lfs pull`",
    b"GGUF": "a GGUF file, which graphsdk.models reads",
    b"<": "a web page or other markup; download the model again, from the link to the raw file",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
}


def read_onnx(path: PathLike) -> onnx.ModelProto:
    """Return the model in a file. Its external data is not read."""
    refuse_torch_file(path)
    if is_graph_text(path):
        raise FileError(f"{path} is text, and not a binary ONNX model. Use graphsdk.load for a graph that was saved")
    data = read_bytes(path, "ONNX model", _MAX_MODEL_BYTES)
    for start, what in _OTHER_FILES.items():
        if data.startswith(start):
            raise FileError(f"{path} is not an ONNX model, but {what}")
    with refusing_invalid_model(path):
        require_valid(data, "it is empty")
        try:
            model = onnx.ModelProto.FromString(data)
        except (DecodeError, UnicodeError):
            raise InvalidModel("it is cut short, damaged, or another kind of file") from None
        check_outline(model)
    return model


def check_outline(model: onnx.ModelProto) -> None:
    """Check what protobuf does not: many runs of bytes are a valid message, and so is the start of one."""
    require_valid(model.graph.output, "it holds no graph with an output")
    require_valid(model.opset_import, "it names no opset, so it may be cut short")
    _check_texts(model)


def _check_texts(message: Any) -> None:
    """Check that all names in a model are text. protobuf hands over a string that is not UTF-8 as bytes."""
    if isinstance(message, onnx.TensorProto):  # Listing its fields would copy its data.
        texts = [message.name, *(entry.value for entry in message.external_data)]
    else:
        texts = []
        for field, value in message.ListFields():
            items = value if field.is_repeated else [value]
            if field.type == field.TYPE_MESSAGE:
                for item in items:
                    _check_texts(item)
            elif field.type == field.TYPE_STRING and field.name != "doc_string":
                texts += items
    for text in texts:
        if not isinstance(text, str) or "\0" in text:
            raise InvalidModel(f"the name {text!r:.60} is not text")

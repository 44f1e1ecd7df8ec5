"""Writing graphs as ONNX pbtxt. Nothing here knows a particular operator."""

from graphsdk.formats.pbtxt.dumps import dump_stage, dump_to_file, save, save_all

__all__ = ["dump_stage", "dump_to_file", "save", "save_all"]

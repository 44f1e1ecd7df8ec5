"""graphsdk's graph files, which are ONNX models in protobuf's text form (pbtxt) with GE's operators.

This module exports what writes them, and does not import onnx. `graphsdk.formats.load` reads them.
"""

from graphsdk.formats.pbtxt.dumps import dump_stage, dump_to_file, save, save_all

__all__ = ["dump_stage", "dump_to_file", "save", "save_all"]

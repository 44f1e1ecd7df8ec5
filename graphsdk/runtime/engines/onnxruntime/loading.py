"""Turning a model into an onnxruntime session, and telling a missing kernel from any other failure."""

import os
import re
from typing import Any

import onnx
import onnxruntime

from graphsdk.ir import Weight, dtypes
from graphsdk.ir.weights.base import raw_bytes
from graphsdk.support.log import logger

MAX_INLINE_BYTES = 1024  # A larger weight is handed over in memory, past protobuf and its limit of 2 GiB.
_FATAL_ONLY = 4  # a level of onnxruntime's log
# The rewrites by onnxruntime's optimiser that change results.
_UNSOUND_REWRITES = [
    "NoopElimination",  # It drops x + 1e-60 and x * (1 + 1e-10) in double.
    "DivMulFusion",  # It turns (1 / x) * y into y / x.
    "MatMulScaleFusion",  # It moves a factor across a product, and rounds it to fp32.
    "SkipLayerNormFusion",  # In onnxruntime 1.28, these two lose the variance where the mean is large.
    "EmbedLayerNormFusion",
]
# onnxruntime's exception classes are private, but each message starts with its status code.
_NOT_IMPLEMENTED = re.compile(r"\[ONNXRuntimeError\] : \d+ : NOT_IMPLEMENTED :")

# If onnxruntime was imported before graphsdk, it has not seen the variable. This stops what can still be stopped.
if os.environ.get("ORT_DISABLE_TELEMETRY") != "0":
    onnxruntime.disable_telemetry_events()


class LoadError(Exception):
    """onnxruntime refuses a model. Its own exceptions have no base class in common."""

    @property
    def is_missing_kernel(self) -> bool:
        """Whether the model is valid, but this build of onnxruntime has no kernel for one of its nodes' dtypes."""
        return _NOT_IMPLEMENTED.match(str(self)) is not None


class SessionLoader:
    """Loads one model. Its `write_tensor` must have filled in the model's weights."""

    def __init__(self) -> None:
        self._weights_in_memory: dict[str, Any] = {}

    def write_tensor(self, proto: onnx.TensorProto, weight: Weight) -> None:
        proto.dims.extend(weight.shape)
        proto.data_type = dtypes.onnx_number(weight.dtype)
        if weight.nbytes <= MAX_INLINE_BYTES:
            proto.raw_data = bytes(raw_bytes(weight.read()))
            return
        proto.data_location = onnx.TensorProto.EXTERNAL
        proto.external_data.add(key="location", value="memory")
        tensor = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(weight.read(), proto.data_type)
        self._weights_in_memory[proto.name] = tensor

    def load(self, model: onnx.ModelProto, *, thread_count: int) -> Any:
        """Return an InferenceSession. If onnxruntime's optimiser breaks the model, the session runs it as written."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = thread_count
        # A graph has many sessions. Each would otherwise keep its peak memory, and keep its threads busy after a run.
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if self._weights_in_memory:
            options.add_external_initializers(list(self._weights_in_memory), list(self._weights_in_memory.values()))

        serialized = model.SerializeToString()
        levels = onnxruntime.GraphOptimizationLevel
        for level in (levels.ORT_ENABLE_ALL, levels.ORT_DISABLE_ALL):
            options.graph_optimization_level = level
            try:
                return onnxruntime.InferenceSession(
                    serialized,
                    options,
                    ["CPUExecutionProvider"],
                    disabled_optimizers=_UNSOUND_REWRITES,
                    enable_fallback=False,
                )
            except Exception as error:
                problem = str(error)
                logger.debug("onnxruntime refuses a model at %s: %s", level.name, problem)
        raise LoadError(problem)

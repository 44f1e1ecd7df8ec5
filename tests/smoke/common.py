"""What the smoke tests share. scripts/smoke.py runs each in an empty folder, with neither pytest nor a reference."""

import contextlib
import importlib.util
import io
from unittest import mock

import onnx

from graphsdk.cli import main

_MODULE_OF_EXTRA = {"fast": "onnxruntime", "models": "huggingface_hub", "samples": "matplotlib"}


def assert_extras(*extras):
    installed = [name for name, module in _MODULE_OF_EXTRA.items() if importlib.util.find_spec(module)]
    assert installed == list(extras), f"the installed extras are {installed}"


def command(*arguments, status=0):
    """Run a graphsdk command, and give its standard output, or its standard error if it is meant to fail."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        actual = main(list(map(str, arguments)))
    assert actual == status, f"graphsdk {arguments} ended with {actual}:\n{out.getvalue()}{err.getvalue()}"
    return err.getvalue() if status else out.getvalue()


@contextlib.contextmanager
def onnxruntime_operators():
    """The operators that onnxruntime loads meanwhile. Results cannot tell, since what it refuses runs on torch."""
    import onnxruntime

    operators = set()

    class RecordingSession(onnxruntime.InferenceSession):
        def __init__(self, model, *arguments, **options):
            super().__init__(model, *arguments, **options)
            operators.update(node.op_type for node in onnx.load_from_string(model).graph.node)

    with mock.patch.object(onnxruntime, "InferenceSession", RecordingSession):
        yield operators

"""How many of ONNX's own node tests graphsdk passes, beside onnxruntime.

    python benchmarks/onnx_conformance.py [--engine onnxruntime] [--list refused] [PATTERN]

Only the cases whose inputs and outputs are all ordinary tensors count. A case is refused if the import fails with an
error that names one of its operators. It is wrong if a result misses the case's own tolerance, and it has crashed if
anything else goes wrong, in the run too.
"""

import argparse
import collections
import os
import re
import warnings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx

import graphsdk as gs
from graphsdk.ir import dtypes

OUTCOMES = ("passed", "refused", "wrong", "crashed")


def ordinary_cases():
    """Return the node tests whose inputs and outputs are tensors of graphsdk's dtypes."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some cases overflow on purpose.
        cases = collect_testcases()
    return [case for case in cases if all(map(is_ordinary, [*case.model.graph.input, *case.model.graph.output]))]


def is_ordinary(info):
    return info.type.tensor_type.elem_type in dtypes.BY_ONNX


def operators_in(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from operators_in(attribute.g)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def difference(case, run):
    """Say how the results of `run` differ from the case's, or return None if they agree."""
    names = [info.name for info in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        results = run(dict(zip(names, map(as_array, inputs), strict=False)))
        for result, expected in zip(results, map(as_array, outputs), strict=True):
            if (result.dtype, result.shape) != (expected.dtype, expected.shape):
                return f"got {result.dtype}{result.shape}, expected {expected.dtype}{expected.shape}"
            dtype = dtypes.from_numpy(expected.dtype)
            if dtype in dtypes.FLOATS:
                # ONNX's own runner allows two steps of bfloat16, whose steps are wider than the cases' tolerance.
                rtol = max(case.rtol, 2**-6) if dtype is dtypes.BF16 else case.rtol
                agrees = np.isclose(result.astype(float), expected.astype(float), rtol, case.atol, equal_nan=True)
            else:
                agrees = result == expected
            if not agrees.all():
                return f"got {result[~agrees][:3]}, expected {expected[~agrees][:3]}"
    return None


def judge_graphsdk(case, engine="torch"):
    """Return one of OUTCOMES, and the reason for it."""
    try:
        try:
            graph = gs.import_onnx(case.model)
        except gs.GraphError as error:
            names_operator = any(re.search(rf"\b{name}\b", str(error)) for name in operators_in(case.model.graph))
            return "refused" if names_operator else "crashed", " ".join(str(error).splitlines()[1:-1:2])
        with gs.Session(engine=engine) as session:
            problem = difference(case, lambda feeds: session.run(graph, feeds))
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"
    return ("wrong", problem) if problem else ("passed", "")


def judge_onnxruntime(case):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
    except Exception as error:
        return "refused", str(error)
    try:
        problem = difference(case, lambda feeds: session.run(None, feeds))
    except Exception as error:
        return "crashed", str(error)
    return ("wrong", problem) if problem else ("passed", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="", help="judge only the cases whose names match this")
    parser.add_argument("--engine", default="torch", help="graphsdk's engine (default: %(default)s)")
    parser.add_argument("--list", choices=OUTCOMES, help="also list graphsdk's cases with this outcome")
    arguments = parser.parse_args()

    cases = [case for case in ordinary_cases() if re.search(arguments.pattern, case.name)]
    ours = {case.name: judge_graphsdk(case, arguments.engine) for case in cases}
    theirs = {case.name: judge_onnxruntime(case) for case in cases}
    for name, (outcome, reason) in ours.items():
        if outcome in (arguments.list, "wrong", "crashed"):
            print(f"{outcome}: {name}: {reason}")
    print(f"{len(cases)} node tests of onnx {onnx.__version__}")
    print(f"{'':12}" + "".join(f"{outcome:>9}" for outcome in OUTCOMES))
    for name, results in (("graphsdk", ours), ("onnxruntime", theirs)):
        counts = collections.Counter(outcome for outcome, _ in results.values())
        print(f"{name:12}" + "".join(f"{counts[outcome]:9}" for outcome in OUTCOMES))


if __name__ == "__main__":
    main()

"""Every operator on extreme values, empty inputs and long inputs: on both engines, and as an exported model.

The references compute in float64, or in Python's integers. Each exception here is one that docs/engines.md lists.
"""

import math

import ml_dtypes
import numpy as np
import pytest
from op_case import NO_EXPORT_IN_DOUBLE
from support import TARGETS, TOLERANCE, compiled_for, graph_of, widened
from sweep_cases import SWEPT

import graphsdk as gs
from graphsdk.ir import REGISTRY, Effect
from graphsdk.ops import fixed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about the references' NaN and infinities
each_case = pytest.mark.parametrize("case", SWEPT, ids=lambda case: case.name)
each_target = pytest.mark.parametrize("target", TARGETS)

LONG = 400_000
# These are held to relative accuracy, on every combination of extreme values.
ELEMENTWISE = {name for name, op in REGISTRY.items() if op.traits.elementwise}
KEEP_SIGNED_ZEROS = {"Add", "Sub", "Mul", "Div", "RealDiv", "Neg", "Abs", "Sqrt", "Select", "SelectV2", "Cast"}
# Their steps square or multiply the inputs, and must not overflow in fp32 where float64 does not.
WITH_PRODUCTS = ("Norm", "Attention", "MatMul", "Routing", "ApplyAdam", "DynamicQuant", "RotaryMul", "Conv", "BNInfer")
# A weight that is not finite may meet a zero of padding there, or be multiplied with x and with the mean separately.
WITH_FINITE_WEIGHTS = ("Conv", "BNInfer", "GroupNorm")
ADDED_AS_IN_BLAS = ("MatMul", "Matmul", "Attention", "Conv")
INTEGER_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "RealDiv", "Pow", "Neg", "Abs", "Round", "ReduceSum"}
NOT_EXPORTED = {"DropoutMask", "DropoutMaskRows", "CachedAttention"}


GRAPHS = {case.name: graph_of(case.function, case.arrays(0, case.dtypes[0])) for case in SWEPT}


def operator_of(case):
    return GRAPHS[case.name].outputs[0].node.op.name


def dtypes_of(case, target):
    if target != "export":
        return case.dtypes
    if operator_of(case) in NOT_EXPORTED:
        with pytest.raises(gs.GraphError, match="cannot export"):
            gs.export_onnx(GRAPHS[case.name], "model.onnx")
        return []
    lacking = [np.uint64, np.float64] if case.name in NO_EXPORT_IN_DOUBLE else [np.uint64]
    return [dtype for dtype in case.dtypes if dtype not in lacking]


def is_float(dtype):
    return np.dtype(dtype).name in TOLERANCE


def extremes(dtype, with_tails=False):
    """The limits of a dtype. The tails are where exponentials and their like saturate, overflow or underflow."""
    if np.dtype(dtype) == bool:
        return np.array([False, True])
    if not is_float(dtype):
        limits = np.iinfo(dtype)
        values = [limits.min, limits.min + 1, -15, -7, -2, -1, 0, 1, 2, 3, 25, limits.max - 1, limits.max]
        values += [2**24 + 1, 2**31, 2**32 + 5, 2**53 + 1, -(2**53) - 1, 2**60 + 15]
        return np.array([value for value in values if limits.min <= value <= limits.max], dtype)
    limits = ml_dtypes.finfo(dtype)
    sizes = [0, float(limits.smallest_subnormal), float(limits.tiny), 1e4, 1e15, float(limits.max), math.inf]
    sizes = np.array(sizes + [1e-30, 1e-4, 0.5, 1, 2, 2.5, math.pi, 6, 9, 17, 50, 87, 700] * with_tails)
    return np.concatenate([sizes, -sizes, [math.nan]]).astype(dtype)


def expected(case, arrays):
    if operator_of(case) in INTEGER_ARITHMETIC and arrays[0].dtype.kind in "iu":
        arrays = [array.astype(object) for array in arrays]
    results = case.reference(*map(widened, arrays))
    return results if isinstance(results, tuple | list) else [results]


def in_dtype(exact, dtype):
    """Floats round, and may overflow. Integers wrap around."""
    exact = np.asarray(exact)
    if exact.dtype == object and dtype.kind in "iu":
        exact = np.array(exact % 2**64, np.uint64)
    return exact.astype(dtype)


def check(results, references, floor=1.0, scale=1, note=""):
    """Errors count relative to the expected value plus `floor`. With no floor, only an underflow may be flushed."""
    for got, exact in zip(results, references, strict=True):
        want = in_dtype(exact, got.dtype)
        assert got.shape == want.shape, note
        if is_float(got.dtype):
            tolerance = TOLERANCE[got.dtype.name] * scale
            limits = ml_dtypes.finfo(got.dtype)
            underflow = float(limits.smallest_subnormal if got.dtype == np.float16 else limits.tiny * 128)
            atol = tolerance * floor + underflow
            is_right = np.isclose(widened(got), widened(want), rtol=tolerance, atol=atol, equal_nan=True)
        else:
            is_right = got == want
        if not is_right.all():
            pytest.fail(f"{note}: got {got[~is_right][:4]} for {want[~is_right][:4]}")


def test_no_operator_is_missing():
    covered = {node.op.name for graph in GRAPHS.values() for node in graph.nodes}
    # Collectives and fixed point have one kernel for both engines and no export. Their own tests have their extremes.
    elsewhere = {name for name, op in REGISTRY.items() if op.effect is Effect.COMMUNICATION or name in vars(fixed)}
    computing_nothing = {"Variable", "Assign", "Opaque"}
    assert set(REGISTRY) - covered - elsewhere == computing_nothing


def all_combinations(case, dtype):
    """Flat inputs that pair each extreme value with each, but for those that the operator is not defined on."""
    name = operator_of(case)
    arrays = [
        grid.ravel() for grid in np.meshgrid(*(extremes(a.dtype, with_tails=True) for a in case.arrays(0, dtype)))
    ]
    is_defined = np.ones(len(arrays[0]), bool)
    if name in ("Div", "RealDiv", "FloorDiv", "FloorMod", "Mod") and not is_float(dtype):
        is_defined = arrays[1] != 0
    elif name == "Pow" and not is_float(dtype):
        is_defined = arrays[1] >= 0
    elif case.name == "Cast to int" and is_float(dtype):
        is_defined = abs(widened(arrays[0])) < 2**31
    return [array[is_defined] for array in arrays]


@pytest.mark.slow
@pytest.mark.parametrize("case", [c for c in SWEPT if operator_of(c) in ELEMENTWISE], ids=lambda case: case.name)
@each_target
def test_every_combination_of_extreme_values(case, target):
    for dtype in dtypes_of(case, target):
        arrays = all_combinations(case, dtype)
        with compiled_for(target, case.function, arrays) as run:
            (got,), (want,) = run(*arrays), expected(case, arrays)
        is_exported_double = target == "export" and dtype is np.float64
        is_absolute = case.name == "GeluV2" or (case.name in ("Sin", "Cos") and is_exported_double)
        check([got], [want], floor=float(is_absolute), note=str(dtype))
        if operator_of(case) in KEEP_SIGNED_ZEROS and is_float(got.dtype) and is_float(dtype):
            assert (np.signbit(widened(got)) == np.signbit(want))[want == 0].all(), dtype


def is_promised(name, value):
    """Whether an operator's result is defined with this float among its inputs."""
    size = abs(float(value))
    if any(part in name for part in WITH_PRODUCTS) and 1e15 < size < math.inf:
        return False
    if name == "MoeGatingTopKSoftmax":  # The weights that underflow to 0 tie.
        return not 80 < float(value) < math.inf
    if name == "DynamicQuant":  # The scale of such a row underflows.
        return not 0 < size < 1e-30
    return not (name.startswith(("ApplyAdam", "LinearRecurrence")) and size == math.inf)


def with_extremes(case, dtype):
    """The case's inputs, with each extreme value in turn placed in each of them."""
    rng, name = np.random.default_rng(0), operator_of(case)
    arrays = case.arrays(0, dtype)
    for at, (spec, array) in enumerate(zip(case.inputs, arrays, strict=True)):
        is_index = callable(spec) and array.dtype.kind == "i" and (at == 1 or array.dtype != dtype)
        if is_index:
            continue
        for value in extremes(array.dtype):
            if is_float(array.dtype) and not is_promised(name, value):
                continue
            if at > 0 and not np.isfinite(value) and any(part in name for part in WITH_FINITE_WEIGHTS):
                continue
            # Several large floats could cancel, or overflow, in an order that is the engine's choice.
            for count in [1] if is_float(array.dtype) and np.isfinite(value) else [1, array.size // 2]:
                changed = array.copy()
                changed.flat[rng.integers(array.size, size=count)] = value
                yield f"{np.dtype(dtype)}: {value} in input {at}", [*arrays[:at], changed, *arrays[at + 1 :]]


@pytest.mark.slow
@pytest.mark.parametrize("case", [c for c in SWEPT if operator_of(c) not in ELEMENTWISE], ids=lambda case: case.name)
@each_target
def test_extreme_values_among_ordinary_ones(case, target):
    for dtype in dtypes_of(case, target):
        with compiled_for(target, case.function, case.arrays(0, dtype)) as run:
            for note, arrays in with_extremes(case, dtype):
                check(run(*arrays), expected(case, arrays), note=note)


def resized(arrays, old, new):
    """The arrays with each dimension of one size emptied, or repeated to be longer."""
    results = []
    for array in arrays:
        for axis in [axis for axis, size in enumerate(array.shape) if size == old]:
            array = array.take(np.arange(new) % old, axis)
        results.append(array)
    return results


def long_size(arrays, old):
    """As long as keeps each array within LONG elements, and a multiple of the old size."""
    return old * (LONG // max(array.size for array in arrays if old in array.shape))


def valid_resizings(case, dtype, is_long):
    """Each way to empty or lengthen the inputs that graphsdk's own checks accept, with the size that it replaces."""
    arrays = case.arrays(0, dtype)
    for old in sorted({size for array in arrays for size in array.shape} - {1}):
        if is_long and any(array.shape.count(old) > 1 for array in arrays):
            continue
        changed = resized(arrays, old, long_size(arrays, old) if is_long else 0)
        try:
            graph = graph_of(case.function, changed)
            if any(value.type.is_static and math.prod(value.type.sizes) > 10 * LONG for value in graph.outputs):
                continue
            gs.simulate(graph, {f"x{at}": array for at, array in enumerate(changed)})
        except gs.GraphSDKError as error:
            assert "Error:" not in str(error)  # a refusal of graphsdk's, not a failure in torch
            continue
        yield old, changed


def empty_size_named(_, array):
    return [size or "n" for size in array.shape]


@pytest.mark.slow
@each_case
@each_target
@pytest.mark.parametrize("is_named", [False, True], ids=["static", "named"])
def test_empty_inputs(case, target, is_named):
    dtypes = dtypes_of(case, target)
    if target == "export" and is_named and case.name in ("Squeeze", "Fill by a fed shape"):
        return  # The rank of the result would depend on the feed.
    for dtype in dtypes[:1] + [dtype for dtype in dtypes[1:] if dtype is np.int32]:
        for old, arrays in valid_resizings(case, dtype, is_long=False):
            shape_of = empty_size_named if is_named else lambda _, array: array.shape
            if target == "export" and is_named and case.name.startswith("Grouped") and not len(arrays[1]):
                continue  # The export refuses a named number of experts.
            with compiled_for(target, case.function, arrays, shape_of) as run:
                check(run(*arrays), expected(case, arrays), note=f"{np.dtype(dtype)}: size {old} is 0")


@pytest.mark.slow
@each_case
@each_target
def test_long_inputs(case, target):
    """They repeat a few values, so that rounding errors add up and do not cancel."""
    for dtype in dtypes_of(case, target)[:1]:
        for old, arrays in valid_resizings(case, dtype, is_long=True):
            with compiled_for(target, case.function, arrays) as run:
                results, references = run(*arrays), expected(case, arrays)
            if any(part in operator_of(case) for part in ADDED_AS_IN_BLAS):
                check(results, references, floor=abs(references[0]).max(), scale=25, note=f"size {old} is long")
            else:
                check(results, references, note=f"size {old} is long")

"""Making tensors, copying and converting them, reading their sizes and values, and asserting facts about those."""

from typing import Any

from graphsdk import ops
from graphsdk.errors import RuleError
from graphsdk.formats.torch.memory import with_gradient_of
from graphsdk.formats.torch.rules.call import TorchCall, is_number, rule, write_back
from graphsdk.formats.torch.sizes import Number, Size, floor_div
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype


# These rules need few of their arguments, because the type of the result says the rest.
@rule("zeros", "zeros_like", "new_zeros", "zero")
@rule("empty.memory_format", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
def _zeros(call: TorchCall, *shape: Any) -> Tensor:
    return call.full(0)


@rule("ones", "ones_like", "new_ones")
def _ones(call: TorchCall, *shape: Any) -> Tensor:
    return call.full(1)


@rule("full", "full_like", "new_full", "scalar_tensor", "fill.Scalar", "fill.Tensor")
def _full(call: TorchCall, *shape_and_value: Any) -> Tensor:
    return call.full(shape_and_value[-1])


@rule("arange.start_step")
def _arange(call: TorchCall, start: Number, end: Number, step: Number) -> Tensor:
    numbers = call.count_up_to(call.sizes()[0])
    if call.dtype in dtypes.FLOATS and not all(isinstance(bound, int) for bound in (start, step)):
        numbers = as_dtype(numbers, dtypes.FP64)
    if not is_number(step, 1):
        numbers = numbers * call.cast(step, numbers.data_type)
    return numbers if is_number(start, 0) else numbers + call.cast(start, numbers.data_type)


@rule("arange.start")
def _arange_from(call: TorchCall, start: Number, end: Number) -> Tensor:
    return _arange(call, start, end, 1)


@rule("arange")
def _arange_to(call: TorchCall, end: Number) -> Tensor:
    return _arange(call, 0, end, 1)


@rule("linspace", "linspace.Tensor_Tensor", "linspace.Tensor_Scalar", "linspace.Scalar_Tensor")
def _linspace(call: TorchCall, start: Number, end: Number, steps: Size) -> Tensor:
    """Count from the nearer end, as torch does, so that both are exact. For integers, the ends are cut first."""
    dtype = dtypes.FP32 if call.dtype in (dtypes.FP32, *dtypes.HALVES) else dtypes.FP64
    first, last = (ops.StopGradient(as_dtype(call.cast(bound), dtype)) for bound in (start, end))
    numbers, gaps = as_dtype(call.count_up_to(steps), dtype), call.cast(steps - 1, dtype)
    step = (last - first) / ops.Maximum(gaps, 1)
    is_early = numbers < ops.Maximum(call.cast(floor_div(steps, 2), dtype), 1)
    return ops.SelectV2(is_early, first + step * numbers, last - step * (gaps - numbers))


@rule("rand", "rand_like", "randn", "randn_like", "randint", "randint.low", "randint_like", "randperm", "multinomial")
@rule(
    "bernoulli", "bernoulli.p", "uniform", "normal_functional", "exponential", "poisson", "normal_", "bernoulli_.float"
)
@rule("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor", "normal.float_float")
def _random(call: TorchCall, *arguments: Any) -> Tensor:
    raise RuleError("torch's random numbers cannot be reproduced; draw them outside, and pass them as an input")


@rule("alias", "clone", "contiguous", "lift_fresh", "lift_fresh_copy", "resolve_conj", "resolve_neg")
@rule("_to_copy", "to.dtype", "to.device", "to.dtype_layout", "to.other", "type_as", "prims.convert_element_type")
def _same_values(call: TorchCall, x: Tensor, *dtype_source: Tensor) -> Tensor:
    return x


@rule("detach")
def _detach(call: TorchCall, x: Tensor) -> Tensor:
    return ops.StopGradient(x) if x.data_type in dtypes.FLOATS else x


@write_back("alias", "contiguous", "lift_fresh", "resolve_conj", "resolve_neg")
@write_back("to.dtype", "to.device", "to.dtype_layout", "to.other", "type_as")
def _replace_whole(call: TorchCall, base: Tensor, view: Tensor, *arguments: Any) -> Tensor:
    return view


@write_back("detach")
def _replace_unseen(call: TorchCall, base: Tensor, view: Tensor) -> Tensor:
    return with_gradient_of(base, view) if base.data_type in dtypes.FLOATS else view


@rule("copy")
def _copy(call: TorchCall, x: Tensor, source: Number) -> Tensor:
    return call.broadcast(call.cast(source), call.sizes())


@rule("item", "_local_scalar_dense")
def _item(call: TorchCall, x: Tensor) -> Tensor:
    scalar = call.reshape(x, [])
    if x.data_type is dtypes.BOOL:
        return scalar
    return as_dtype(scalar, dtypes.FP64 if x.data_type in dtypes.FLOATS else dtypes.INT64)


@rule("sym_size.int", "sym_numel", "sym_stride.int", "sym_storage_offset", "sym_is_contiguous")
@rule("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
def _known_from_tracing(call: TorchCall, *arguments: Any) -> None:
    """Add nothing. torch has the result as an expression, and states a range again with _assert_scalar."""


@rule("_assert_scalar", "_assert_async.msg")
def _assert(call: TorchCall, condition: Number, message: str) -> None:
    if not is_number(condition, True):
        call.assumptions.require(call.reshape(call.cast(condition, dtypes.BOOL), []), message)


@rule("_assert_async")
def _assert_true(call: TorchCall, condition: Tensor) -> None:
    _assert(call, condition, "an assertion of the model failed")

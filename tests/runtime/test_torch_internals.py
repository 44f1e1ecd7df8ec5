"""Each private interface of torch has a fallback that gives the same results."""

import ctypes
import types

import numpy as np
import pytest
import torch
from support import assert_close, compute
from sweep_cases import SWEPT

from graphsdk import ops
from graphsdk.ir import dtypes
from graphsdk.runtime.engines import processor, torch_internals
from graphsdk.runtime.engines.kernels import linalg
from graphsdk.runtime.engines.memory import return_free_memory

CASES = {case.name: case for case in SWEPT}


class Without:
    """A module as it would be without one dotted name. torch's public functions still see the real one."""

    def __init__(self, module, path, refusals):
        self._module = module
        self._first, _, self._rest = path.partition(".")
        self._refusals = refusals

    def __getattr__(self, name):
        if name != self._first:
            return getattr(self._module, name)
        if self._rest:
            return Without(getattr(self._module, name), self._rest, self._refusals)
        self._refusals.append(name)
        raise AttributeError(name)


def forget_processor():
    processor.slow_matmul_dtypes.cache_clear()
    processor.prefers_onednn.cache_clear()


@pytest.fixture
def hide(monkeypatch):
    """Hide a name of torch from torch_internals. The test fails if that name is never asked for."""
    refusals = []

    def hide_name(path):
        monkeypatch.setattr(torch_internals, "torch", Without(torch, path, refusals))
        forget_processor()

    yield hide_name
    forget_processor()
    assert refusals, "the fallback was not reached"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("path", "case_name"),
    [
        ("_C._InferenceMode", "SumOfSquares"),
        ("_softmax_backward_data", "AttentionGrad"),
        ("ops.aten.gelu_backward", "GeluGrad none"),
        ("ops.aten.sigmoid_backward", "GeluGrad tanh"),
        ("_fused_adamw_", "ApplyAdam"),
        ("_fused_adamw_", "ApplyAdamW"),
    ],
)
def test_kernels_give_the_same_results_without_a_private_name(hide, path, case_name, dtype):
    case = CASES[case_name]
    arrays = case.arrays(0, dtype)
    usual = compute(case.function, *arrays)
    hide(path)
    for got, want in zip(compute(case.function, *arrays), usual, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(("path", "form"), [("gelu_backward", "none"), ("sigmoid_backward", "tanh")])
def test_the_gradient_of_gelu_stays_finite_far_from_zero(hide, path, form):
    hide(f"ops.aten.{path}")
    x = np.array([-np.inf, -3e38, -1e4, 0, 1e4, 3e38, np.inf], np.float32)
    (slope,) = compute(CASES[f"GeluGrad {form}"].function, np.ones_like(x), x)
    assert_close(slope, np.array([0, 0, 0, 0.5, 1, 1, 1]))


def test_products_without_onednn(hide, monkeypatch):
    monkeypatch.setattr(linalg, "prefers_onednn", torch.backends.mkldnn.is_available)
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.standard_normal(shape, np.float32) for shape in [(64, 32), (32, 64), (64,)])
    (usual,) = compute(ops.MatMul, x, weight, bias)
    monkeypatch.setattr(linalg, "prefers_onednn", lambda: True)
    hide("ops.mkldnn._linear_pointwise")
    (got,) = compute(ops.MatMul, x, weight, bias)
    assert_close(got, usual)
    assert_close(got, np.float64(x) @ weight + bias)


def test_an_unknown_processor_multiplies_half_types_in_fp32(hide):
    x = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float16)
    (usual,) = compute(ops.MatMul, x, x)
    hide("cpu.get_capabilities")
    assert processor.slow_matmul_dtypes() == dtypes.HALVES
    assert not processor.prefers_onednn()
    assert_close(compute(ops.MatMul, x, x)[0], np.float64(usual))


def test_memory_is_returned_only_where_the_c_library_can(monkeypatch):
    calls = []
    for library in (types.SimpleNamespace(), types.SimpleNamespace(malloc_trim=calls.append)):
        with monkeypatch.context() as patch:
            patch.setattr(ctypes, "CDLL", lambda _, library=library: library)
            return_free_memory()
    assert calls == [0]

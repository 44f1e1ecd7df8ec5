"""The planner's arithmetic on strides and offsets, against numpy and against brute force."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from graphsdk.ir import dtypes
from graphsdk.runtime.engines.native.arena import place_by_liveness
from graphsdk.runtime.engines.native.views import Buffer, View, merge_dims


def elements_of(view):
    """The place of each element in the buffer."""
    view.check_bounds()
    return view.offset + sum(i * stride for i, stride in zip(np.indices(view.shape), view.strides, strict=True))


@st.composite
def views(draw):
    """A view with the array of its elements' places, after the same random steps on both."""
    shape = draw(arrays.array_shapes(min_dims=1, max_dims=4, max_side=6))
    want = np.arange(np.prod(shape)).reshape(shape)
    view = View.of_array(want)
    order = draw(st.permutations(range(want.ndim)))
    view, want = view.permuted(order), want.transpose(order)
    key = draw(arrays.basic_indices(want.shape, allow_newaxis=True).filter(lambda key: np.size(want[key])))
    return view.indexed(key if isinstance(key, tuple) else (key,)), np.asarray(want[key])


@given(views())
def test_a_view_has_numpys_elements(pair):
    view, want = pair
    np.testing.assert_array_equal(elements_of(view), want)
    assert view.is_contiguous == want.flags.c_contiguous
    np.testing.assert_array_equal(elements_of(merge_dims([view])[0]).ravel(), want.ravel())


@given(views(), st.data())
def test_a_view_is_reshaped_without_a_copy_where_numpy_does_so(pair, data):
    view, want = pair
    first = data.draw(st.sampled_from([size for size in range(1, want.size + 1) if want.size % size == 0]))
    shape = (first, 1, want.size // first)
    reshaped = view.reshaped(shape)
    assert (reshaped is not None) == (want.size == 1 or np.shares_memory(want.reshape(shape), want))
    if reshaped:
        np.testing.assert_array_equal(elements_of(reshaped), want.reshape(shape))


@pytest.mark.parametrize(("strides", "offset"), [((3, 1), 1), ((4, 1), 0), ((-3, 1), 2)])
def test_a_view_that_leaves_its_buffer_never_reaches_the_core(strides, offset):
    with pytest.raises(AssertionError, match="leaves its 24 bytes"):
        View(Buffer(24), dtypes.FP32, (2, 3), strides, offset).check_bounds()


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(0, 20), st.integers(0, 5)), max_size=30))
def test_buffers_that_live_at_the_same_time_do_not_overlap(specs):
    lifetimes = {Buffer(size): (first, first + span) for size, first, span in sorted(specs, key=lambda spec: spec[1])}
    offsets, size = place_by_liveness(lifetimes)
    assert all(offsets[buffer] % 64 == 0 and offsets[buffer] + buffer.nbytes <= size for buffer in lifetimes)
    for a, b in itertools.combinations(lifetimes, 2):
        if lifetimes[b][0] <= lifetimes[a][1]:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]


def test_a_chain_needs_the_memory_of_two_links():
    assert place_by_liveness({Buffer(640): (step, step + 1) for step in range(100)})[1] == 1280

"""The caches and shortcuts that make large models quick to split must change no answer."""

import gc
import itertools
import weakref

import numpy as np
import pytest

import graphsdk as gs
from graphsdk import ops
from graphsdk.analysis.labels import labels_of
from graphsdk.transforms.shard.schemes.layers import ForwardPass
from graphsdk.transforms.shard.schemes.phases import Phases


def chain_of_products(widths):
    b = gs.GraphBuilder("chain")
    x = b.create_input(0, shape=[1, widths[0]])
    for shape in itertools.pairwise(widths):
        x = x @ b.create_const(np.ones(shape, np.float32))
    return b.build_and_reset([x])


@pytest.mark.parametrize("seed", range(10))
def test_the_cuts_are_the_best_of_all(seed):
    graph = chain_of_products(np.random.default_rng(seed).integers(2, 5, 12).tolist())
    forward = ForwardPass(graph, Phases(graph))

    def cost(gaps):
        bounds = itertools.pairwise([0, *(gap.work_before for gap in gaps), forward._total_work])
        work = sum((stop - start) ** 2 for start, stop in bounds)
        return work, sum(gap.crossing_bytes for gap in gaps), [gap.position for gap in reversed(gaps)]

    for chunk_count in range(1, 8):
        best = min(itertools.combinations(forward._gaps, chunk_count - 1), key=cost)
        assert forward._best_partition(forward._gaps, chunk_count)[1] == [gap.position for gap in best]


def test_nodes_that_differ_only_in_an_attribute_have_their_own_labels():
    b = gs.GraphBuilder("softmax")
    x = b.create_input(0, shape=[4, 4])
    graph = b.build_and_reset([ops.SoftmaxV2(x, axes=[axis]) for axis in (0, 1)])
    assert [[label.outputs[0] for label in labels_of(value.node)] for value in graph.outputs] == [[1], [0]]


def test_the_caches_keep_no_weight_alive():
    graph = chain_of_products([8, 16, 8])
    weights = [weakref.ref(node.attrs["value"]) for node in graph.nodes if node.is_constant]
    gs.shard(graph, nproc=2)
    del graph
    gc.collect()
    assert [weight() for weight in weights] == [None, None]

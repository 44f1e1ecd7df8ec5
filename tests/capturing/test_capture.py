"""`gs.capture`. test_against_gloo.py compares the values of its graphs with those of gloo."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import DATA

import graphsdk as gs


def summed(x):
    total = x.clone()
    dist.all_reduce(total)
    return total


def own_data():
    return torch.arange(6.0).reshape(2, 3) + 10 * dist.get_rank()


def capture(function, **options):
    return gs.capture(lambda: (function, (own_data(),)), nproc=2, **{"timeout": 60} | options)


def saved_and_loaded(captured):
    return list(map(gs.load, gs.Program(captured.graphs).save("saved")))


def mlp(part=slice(None)):
    torch.manual_seed(0)
    up, down = torch.randn(3, 8)[:, part], torch.randn(8, 3)[part]
    return lambda x: (x @ up).tanh() @ down


def build_split_mlp():
    partial = mlp(slice(4 * dist.get_rank(), 4 * dist.get_rank() + 4))
    return lambda x: summed(partial(x)), (torch.ones(2, 3),)


def test_captured_graphs_run_compare_profile_and_save(world):
    captured = gs.capture(build_split_mlp, nproc=2, timeout=60)
    assert (captured.findings, captured.baked_in, captured.opaque, gs.check(captured.graphs)) == ([], [], [], [])
    x = np.float32(np.random.default_rng(0).normal(size=(2, 3)))
    for (result,) in world(2).run(saved_and_loaded(captured), {"x": x}):
        np.testing.assert_allclose(result, mlp()(torch.from_numpy(x)), atol=1e-5)
    reference = gs.capture(lambda: (mlp(), (torch.ones(2, 3),)), nproc=1, timeout=60).graphs[0]
    assert gs.compare(reference, captured.graphs, {"x": x})
    world(2).run(captured.graphs, captured.feeds, profile=(profile := gs.Profile()))
    assert "HcomAllReduce" in str(profile)


def test_nodes_have_the_users_lines_and_the_names_of_a_module():
    def build():
        return torch.nn.Sequential(torch.nn.Linear(3, 2)), (own_data(),)

    names = {node.name for node in gs.capture(build, nproc=2, timeout=60).graphs[0].nodes}
    assert names >= {"input", "0.weight", "0.bias"}
    (collective,) = [node for node in capture(summed).graphs[1].nodes if node.traits.collective]
    assert str(collective.source) == f"{__file__}:{summed.__code__.co_firstlineno + 2}"


def test_what_is_baked_in_is_named():
    def function(x):
        scale = 2 if summed(x).sum() > 0 else 3
        return x * scale + torch.rand(3)

    baked_in = capture(function).baked_in
    first = function.__code__.co_firstlineno
    assert baked_in == [f"item() at {__file__}:{first + 1}", f"random numbers at {__file__}:{first + 2}"]


def test_after_a_hang_the_graphs_are_whole_and_show_it_too():
    def function(x):
        return summed(x).sin() if dist.get_rank() else x.sin()

    with pytest.warns(gs.CheckWarning, match="missing-collective"):
        captured = capture(function)
    assert [finding.code for finding in gs.check(captured.graphs)] == ["missing-collective"]
    assert all("Sin" in {node.op.name for node in graph.nodes} for graph in captured.graphs)


def test_a_graph_with_an_opaque_node_is_saved_and_checked_but_not_run():
    captured = capture(lambda x: summed(torch.linalg.pinv(x)))
    assert captured.opaque[0].startswith("linalg_pinv")
    graphs = saved_and_loaded(captured)
    assert [str(node.type) for node in graphs[0].opaque_nodes] == ["float32[3, 2]"]
    assert gs.check(graphs) == []
    with pytest.raises(gs.GraphError, match=r"cannot run .* does not know the operator linalg_pinv"):
        gs.simulate(graphs, captured.feeds)
    with pytest.raises(gs.GraphError, match="does not know the operator linalg_pinv"):
        gs.export_onnx(graphs[0], "model.onnx")


def test_shapes_only_gives_graphs_without_weights():
    def build():
        layer = torch.nn.Linear(1 << 20, 1 << 20)
        return lambda x: summed(layer(x)), (torch.ones(2, 1 << 20),)

    captured = gs.capture(build, nproc=2, shapes_only=True, timeout=60)
    assert (captured.feeds, gs.check(captured.graphs)) == ([{}, {}], [])
    assert sorted(node.type.shape for node in captured.graphs[0].missing_weights) == [(1 << 20,), (1 << 20, 1 << 20)]
    with pytest.raises(gs.RunError, match=r"needs a tensor's values at .*test_capture.py"):
        capture(lambda x: x * x.sum().item(), shapes_only=True)


def test_errors():
    with pytest.raises(gs.RunError, match=r"(?s)rank 1 failed: .*ZeroDivisionError"):
        capture(lambda x: summed(x * (1 / (1 - dist.get_rank()))))
    with pytest.raises(gs.RunError, match="build must return a function and a tuple of its arguments"):
        gs.capture(lambda: summed, nproc=2, timeout=60)
    with pytest.raises(gs.ConfigError, match="build must be a function"):
        gs.capture("train.py", nproc=2)
    with pytest.raises(gs.ConfigError, match="nproc"):
        gs.capture(build_split_mlp, nproc=0)


@pytest.mark.slow
def test_a_function_that_does_not_return():
    def function(x):
        while True:
            pass

    with pytest.raises(gs.RunError, match=r"ranks 0, 1 did not finish within 5 s, .*test_capture.py"):
        capture(function, timeout=5)


def test_this_process_is_left_as_it_was():
    capture(summed)
    assert not dist.is_initialized()
    assert not torch.cuda.is_available()


def test_a_stored_graph_with_an_opaque_node_opens():
    graph = gs.load(DATA / "format_1_opaque" / "rank0.pbtxt")
    (node,) = graph.opaque_nodes
    assert (node.attrs["op_type"], str(node.type)) == ("linalg_pinv.atol_rtol_tensor", "float32[3, 2]")
    assert gs.check(graph, nproc=2) == []

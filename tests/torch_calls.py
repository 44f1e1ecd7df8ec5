"""Importing small functions of torch tensors, and comparing their graphs with eager torch."""

import torch
from torch.utils import _pytree as pytree

import graphsdk as gs
from graphsdk import ops
from graphsdk.formats.torch.tensors import array_of, tensor_of

TOLERANCE = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Function(torch.nn.Module):
    """A module whose forward is `function(self, x)`, with these submodules, parameters and buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            is_buffer = type(member) is torch.Tensor
            self.register_buffer(name, member) if is_buffer else setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def graph_of(module, inputs, dynamic_shapes=None, *, decomposed=False):
    """With `decomposed`, torch first rewrites the program in core ATen, with no write in place."""
    if not decomposed:
        return gs.from_torch(module, (), inputs, dynamic_shapes)
    sizes = torch.export.ShapesCollection()
    for name, names in (dynamic_shapes or {}).items():
        sizes[inputs[name]] = [torch.export.Dim.DYNAMIC if own else None for own in names]
    with torch.enable_grad():
        program = torch.export.export(module, (), inputs, dynamic_shapes=sizes if dynamic_shapes else None)
    return gs.from_torch(program.run_decompositions())


def feeds_of(inputs):
    return {name: array_of(tensor) for name, tensor in inputs.items()}


def assert_same(arrays, result, scale=1):
    """Compare a graph's outputs with what a module returned, in dtype, shape and values."""
    leaves = [(path, leaf) for path, leaf in pytree.tree_leaves_with_path(result) if leaf is not None]
    for array, (path, leaf) in zip(arrays, leaves, strict=True):
        expected = torch.as_tensor(leaf).detach()
        tolerance = TOLERANCE.get(expected.dtype, 0) * scale
        torch.testing.assert_close(
            tensor_of(array),
            expected,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, path=path: f"{pytree.keystr(path)}: {text}",
        )


def assert_runs_as(graph, module, *calls):
    """Run the graph and the module on each set of inputs in turn. Both keep their state from one to the next."""
    with gs.Session() as session:
        for inputs in calls:
            outputs = session.run(graph, feeds_of(inputs))
            assert_same(outputs, module(**inputs))


def assert_gradients_match(graph, module, inputs, ignored=()):
    """Compare the gradients of a random sum of all finite float32 results, with respect to each float32 input."""
    leaves = {
        name: x.clone().requires_grad_(x.dtype is torch.float32 and name not in ignored) for name, x in inputs.items()
    }
    results = [torch.as_tensor(leaf) for leaf in pytree.tree_leaves(module(**leaves))]
    generator = torch.Generator().manual_seed(0)
    weights = {
        position: torch.randn(result.shape, generator=generator)
        for position, result in enumerate(results)
        if result.dtype is torch.float32 and result.isfinite().all()
    }
    sum((results[position] * weight).sum() for position, weight in weights.items()).backward()
    expected = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}

    b = gs.GraphBuilder()
    constants = {name: b.create_const(array) for name, array in feeds_of(inputs).items()}
    outputs = b.inline(graph, constants)
    terms = [ops.Reshape(outputs[position] * weight.numpy(), [-1]) for position, weight in weights.items()]
    gradients = gs.grad(ops.ConcatV2(terms, 0), [constants[name] for name in expected])
    assert_same(gs.simulate(b.build_and_reset(gradients), {})[0], expected, scale=10)

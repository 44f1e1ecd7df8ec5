"""Importing torch modules. torch is loaded only when one of these functions is called.

`exporting` has torch.export trace the module. `program` turns the result into a graph, with `inputs` and `weights`.
`translation` goes through its nodes, and each operator is translated by its rule in `rules` or else by torch's own
decomposition.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from graphsdk.ir import Graph
from graphsdk.ir.dtypes import Array

__all__ = ["call_module", "from_torch", "import_for_feeds"]


def from_torch(
    module: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> Graph:
    """Turn a torch module into a graph, by tracing one call of it with torch.export.

    The graph's weights share the memory of the module's parameters, and have their names. A buffer that the call
    changes becomes a variable. A module on the meta device gives a graph that can be split, checked and saved, but not
    run.

    Args:
        module: A `torch.nn.Module`, usually in eval mode. It can also be an ExportedProgram, with no other argument.
        args: The positional arguments of an example call, as a tuple.
        kwargs: Its keyword arguments. In both, whatever is not a tensor is fixed in the graph.
        dynamic_shapes: The sizes that may vary, for each argument by name or by position, as in
            `{"input_ids": ["batch", "seq"]}` or `({0: "batch"},)`. A `torch.export.Dim` can stand in place of a name.
            The example's size must be at least 2 there. All other sizes are fixed.

    Returns:
        A graph whose inputs are the tensors of `args` and then of `kwargs`, under the names of forward's parameters.
        Its outputs are the tensors that the module returns.

    Raises:
        GraphError: torch cannot trace the module, or it uses what graphsdk does not support. One error lists all that
            is unsupported, with the modules and lines.
    """
    from graphsdk.formats.torch import autograd_functions, exporting, program

    exported = exporting.export(module, args, kwargs, dynamic_shapes)
    graph = program.to_graph(exported)
    autograd_functions.warn_of_dropped_backwards(exported.program.graph_module)
    return graph


def call_module(module: Any, feeds: Mapping[str, Array]) -> list[Array]:
    """Run a module eagerly on a graph's feeds, and return its tensors in the order of an imported graph's outputs."""
    from graphsdk.formats.torch import eager

    return eager.call(module, feeds)


def import_for_feeds(module: Any, feeds: Mapping[str, Array]) -> Graph:
    """Return the graph of the call that `call_module` makes. Its inputs have the names of the feeds."""
    from graphsdk.formats.torch import eager, program

    return program.to_graph(eager.export_call(module, feeds))

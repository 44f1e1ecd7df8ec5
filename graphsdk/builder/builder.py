"""GraphBuilder, with which users make a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphsdk.builder.attributes import to_int, to_name
from graphsdk.builder.declarations import Declaring, LayoutArgument
from graphsdk.builder.draft import GraphDraft, Replicated, check_no_gap, refusing
from graphsdk.builder.inline import Inliner, Inputs, Replacement
from graphsdk.builder.tensor import TensorHolder, value_of
from graphsdk.errors import RuleError
from graphsdk.ir import REGISTRY, Graph, Value, dims
from graphsdk.ir.dtypes import DataType
from graphsdk.support import log


class GraphBuilder:
    """Collects nodes into a Graph.

    It makes the inputs, constants and variables. The functions of `graphsdk.ops` add their nodes to the builder that
    their operands came from.

    Args:
        name: The name of the graph, which its dumps and messages carry.
    """

    def __init__(self, name: str = "graph") -> None:
        with refusing("GraphBuilder"):
            self.name = to_name(name)
        self._start_new_graph()

    def _start_new_graph(self) -> None:
        self._draft = GraphDraft(self.name)
        self._outputs: dict[int, tuple[Value, str | None]] = {}

    def create_input(
        self,
        index: int,
        *,
        name: str | None = None,
        data_type: DataType = DataType.DT_FLOAT,
        shape: Sequence[dims.Dim] | None = None,
        replicated: Replicated = False,
        layout: LayoutArgument = None,
    ) -> TensorHolder:
        """Add an input of the graph, which is a Data node.

        Args:
            index: Its position among the inputs. They are numbered from 0 with no gap.
            name: The key under which it is fed. The default is `input_<index>`.
            data_type: The type of its elements.
            shape: For each dimension a size, a name such as "batch", or -1 for unknown. With None, the feed decides
                even the number of dimensions.
            replicated: A promise to the checker and to `grad` that ranks are fed the same value: True for all ranks,
                or the name of a group, or a list of names.
            layout: How the ranks' values make up the whole one, for the checker: the dimension that is split,
                "replicated" or "partial". On a mesh it is a dict by group, such as {"dp": 0, "tp": "replicated"}.
                "replicated" includes the promise of `replicated=`. A graph that contradicts the layout is an error.

        Returns:
            The input's tensor.
        """
        with refusing("create_input"):
            declared = Declaring(self._draft, layout, replicated)
            attrs = {"index": index, "dtype": data_type, "shape": shape, **self._draft.replication(declared.replicated)}
            name = f"input_{index}" if name is None else name
            return declared.add(lambda: self._draft.add(REGISTRY["Data"], (), attrs, name=name)[0])

    def create_const(
        self, value: Any, *, name: str | None = None, data_type: DataType | None = None, layout: LayoutArgument = None
    ) -> TensorHolder:
        """Add a constant, which is a Const node.

        Args:
            value: An array, a torch tensor, a number, a list, or a weight from `load_safetensors`. It is copied.
            name: The node's name. The default is `Const_<number>`.
            data_type: The type to convert the value to. By default an array keeps its own, Python floats become
                float32, and Python ints become int64.
            layout: How the ranks' constants make up the whole one, as in `create_input`.

        Returns:
            The constant's tensor.
        """
        with refusing("create_const"):
            return Declaring(self._draft, layout).add(lambda: self._draft.constant(value, data_type, name=name))

    def create_variable(
        self,
        value: Any,
        *,
        name: str | None = None,
        data_type: DataType | None = None,
        replicated: Replicated = False,
        layout: LayoutArgument = None,
    ) -> TensorHolder:
        """Add state that a Session or an Executor keeps between runs. `ops.Assign` updates it.

        Args:
            value: Its first value, in any form that `create_const` takes.
            name: The name by which the graphs of one session share it, and checkpoints store it. A variable with no
                name belongs to its graph alone.
            data_type: The type to convert the value to, as in `create_const`.
            replicated: The ranks that hold the same value, as in `create_input`. Its gradient is summed over them.
            layout: How the ranks' variables make up the whole one, as in `create_input`.

        Returns:
            The variable's tensor.
        """
        with refusing("create_variable"):
            declared = Declaring(self._draft, layout, replicated)
            return declared.add(
                lambda: self._draft.variable(value, data_type, name=name, replicated=declared.replicated)
            )

    def create_group(self, name: str, ranks: Sequence[int] | Sequence[Sequence[int]]) -> str:
        """Declare a group of ranks for collectives.

        Args:
            name: The name that collectives take as their `group`.
            ranks: The ranks in it. With several lists, such as [[0, 1], [2, 3]], each rank uses the one that holds it.

        Returns:
            The name.
        """
        with refusing(f"create_group({name!r:.40})"):
            self._draft.declare_group(name, ranks)
        return name

    def inline(
        self,
        graph: Graph,
        inputs: Inputs,
        trainable: bool | Sequence[str] = False,
        *,
        replace: Mapping[str, Replacement] | None = None,
        prefix: str = "",
        replicated: Replicated = False,
    ) -> list[TensorHolder]:
        """Add the nodes of a finished graph, so that it can be extended, differentiated or fine-tuned.

        Nodes keep their source lines, and their names where those are free. Weights are not copied, and those in a
        file stay there. If one graph is inlined twice, both calls share its weights and its named variables.

        Args:
            graph: Any Graph, such as one from `load` or `models.build_graph`.
            inputs: For each of its inputs a tensor of this builder, an array or a number, as a list or as a dict by
                name. Named dimensions need not have the graph's names.
            trainable: The constants that become variables of the same names, which `variables` then holds. True picks
                the weights: the float constants with at least one dimension, other than masks and rotary tables. A
                list picks constants by name, and a `*` in a name stands for any text in the names of weights.
            replace: For some constants by name, a tensor that the graph reads instead. In place of a tensor you can
                give a function that gets the weight and returns the tensor, such as `lambda w: w + down @ up`.
            prefix: Text to put before the name of every node and variable, which keeps two models apart.
            replicated: The ranks that hold the same values of the new variables, as in `create_variable`.

        Returns:
            A list with a tensor for each of the graph's outputs.

        Raises:
            GraphError: An input or a name does not fit the graph, or a variable or a group clashes with one of this
                builder. The builder is then as it was before the call.
        """
        with refusing("inline"), self._draft.undoing_on_error():
            if not isinstance(graph, Graph):
                raise RuleError(f"graph must be a Graph, from build_and_reset or graphsdk.load; got {graph!r:.60}")
            if not isinstance(prefix, str):
                raise RuleError(f"prefix must be a string; got {prefix!r:.60}")
            inliner = Inliner(
                self._draft,
                graph,
                trainable=trainable,
                replace={} if replace is None else replace,
                prefix=prefix and to_name(prefix),
                replicated=replicated,
            )
            return inliner.run(inputs)

    @property
    def variables(self) -> dict[str, TensorHolder]:
        """The variables so far by name, including those from `inline`. One with no name is under its node's name."""
        return {name: self._draft.tensor(node.outputs[0]) for name, node in self._draft.variables().items()}

    def set_graph_output(
        self, tensor: TensorHolder, index: int, *, name: str | None = None, layout: LayoutArgument = None
    ) -> None:
        """Make a tensor an output of the graph.

        Args:
            tensor: A tensor of this builder.
            index: Its position among the results of a run. Outputs are numbered from 0 with no gap.
            name: Its name in saved results and exported models. The default is `output_<index>`.
            layout: How the ranks' outputs make up the whole one, as in `create_input`. It adds an Identity node.
        """
        with refusing("set_graph_output"):
            value = value_of(self._draft.check_own(tensor))
            if not isinstance(index, int | np.integer) or index < 0:
                raise RuleError(f"the index must be an integer from 0 up; got {index!r:.60}")
            if index in self._outputs:
                raise RuleError(f"output {index} is already {self._outputs[index][0].name}; use another index")
            name = None if name is None else to_name(name)
            if layout is not None:
                declared = Declaring(self._draft, layout)
                value = value_of(declared.add(lambda: self._draft.add(REGISTRY["Identity"], [tensor], {})[0]))
            self._outputs[to_int(index)] = (value, name)

    def build_and_reset(self, outputs: Sequence[TensorHolder] | TensorHolder | None = None) -> Graph:
        """Finish the graph, and empty the builder so that it can make another.

        Args:
            outputs: The graph's outputs in order, in place of calls of `set_graph_output`.

        Returns:
            The graph. The tensors that it was made from cannot be used any more.
        """
        with refusing("build_and_reset"):
            by_index = self._outputs if outputs is None else self._numbered(outputs)
            check_no_gap("output", by_index)
            ordered = [by_index[index] for index in range(len(by_index))]
            self._draft.name = self.name
            graph = self._draft.to_graph([value for value, _ in ordered], [name for _, name in ordered])
            if not graph.outputs and not graph.effect:
                raise RuleError("the graph has no output; pass a list of tensors, or call set_graph_output")
        log.configure()
        log.logger.info("built graph %s: %d nodes", graph.name, len(graph.nodes))
        self._draft.close()
        self._start_new_graph()
        return graph

    def _numbered(self, outputs: Sequence[TensorHolder] | TensorHolder) -> dict[int, tuple[Value, str | None]]:
        if self._outputs:
            raise RuleError("outputs were already set; use set_graph_output or the list, not both")
        listed = outputs if isinstance(outputs, list | tuple) else [outputs]
        return {index: (value_of(self._draft.check_own(tensor)), None) for index, tensor in enumerate(listed)}


def draft_of(owner: GraphBuilder | TensorHolder) -> GraphDraft:
    """Return the graph under construction that a builder adds to, or that a tensor belongs to."""
    return owner._draft

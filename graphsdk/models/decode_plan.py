"""Building the graph that `generate` runs, for all prompts as one batch or for one at a time."""

import dataclasses

from graphsdk.ir.dtypes import BLOCKS, BLOCKS_BY_NAME
from graphsdk.ir.graph import Graph
from graphsdk.models.catalog import build_from, check_capacity
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decode_loop import DecodeTask
from graphsdk.runtime.engines.native.engine import knows_operators_of
from graphsdk.runtime.engines.native.weights import stored_form


def plan_decoding(checkpoint: Checkpoint, task: DecodeTask, engine: str) -> tuple[DecodeTask, Graph, bool]:
    """Return the task as the ranks will do it, the graph for that, and whether all of it should run natively."""
    if task.prompts:
        check_capacity(checkpoint, task.capacity)
    graph = _build_for(checkpoint, task)
    is_all_native = engine == "native" and knows_operators_of(graph)
    if len(task.prompts) > 1 and not is_all_native and _rounds_activations(graph, task.weight_type, engine):
        task = dataclasses.replace(task, one_at_a_time=True)
        graph = _build_for(checkpoint, task)
    return task, graph, is_all_native


def _build_for(checkpoint: Checkpoint, task: DecodeTask) -> Graph:
    """Return the graph for one device. Building it downloads the weights."""
    return build_from(checkpoint, task.capacity if task.prompts else 1, last_only=True, batch_size=task.row_count)


def _rounds_activations(model: Graph, weight_type: str, engine: str) -> bool:
    """Whether products round their inputs to int8, as all but torch's do with weights in a block format.

    That rounding magnifies the last bits in which a batch differs from a single prompt, until the tokens differ. Only
    the native engine's own kernels give a row the same bits in every batch.
    """
    if engine == "torch":
        return False
    weights = [node.attrs["value"] for node in model.nodes if node.is_constant]
    if engine == "native":  # It also keeps some formats packed that are no DataType.
        has_blocks = any(weight.shape and stored_form(weight).is_in_blocks for weight in weights)
    else:
        has_blocks = any(weight.dtype in BLOCKS for weight in weights)
    return has_blocks or weight_type in BLOCKS_BY_NAME

"""The graph of the job that `graphsdk plan` is asked about: a model's run, or a training step around a graph."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from graphsdk import ops, training
from graphsdk.builder import GraphBuilder, TensorHolder, fresh_scope
from graphsdk.errors import ConfigError, GraphError
from graphsdk.ir import Graph, dtypes
from graphsdk.models import catalog
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.precision import precision_of
from graphsdk.ops.rules.tensors import at_least_fp32, sum_all
from graphsdk.planning.sizes import named_sizes, with_sizes

Attention = Literal["fused", "stored"]
DEFAULT_LENGTH = 2048


class Workload(NamedTuple):
    """A single-device graph whose sizes are all fixed."""

    forward: Graph
    is_trained: bool  # The job is a step that lowers the graph's first float output.
    description: str = ""
    keywords: Mapping[str, Any] = MappingProxyType({})  # the defaults that it has for those of `shard`

    def graph(self) -> Graph:
        return training_step(self.forward) if self.is_trained else self.forward


class ModelRun(NamedTuple):
    """What is asked of a model. None stands for the default."""

    batch: int
    length: int | None = None
    dtype: str | None = None
    is_trained: bool = False
    is_decoding: bool = False  # One new token follows `length - 1` others. Otherwise all `length` tokens are new.
    attention: Attention | None = None


def job_of_model(checkpoint: Checkpoint, run: ModelRun) -> Workload:
    """Build the job from a model's settings alone."""
    limit = catalog.context_length(checkpoint)
    length = run.length or min(limit, DEFAULT_LENGTH)
    if length > limit:
        raise ConfigError(f"--length is {length}, but {checkpoint.name} takes at most {limit} tokens")
    dtype = run.dtype or catalog.stored_dtype(checkpoint)
    precision = precision_of(dtype)
    tokens = f"{run.batch} x {length} tokens in {precision.blocks or precision.floats}"
    if run.attention and (catalog.is_encoder(checkpoint) or not run.is_trained):
        raise ConfigError("--attention is for training a language model; leave it out, or add --train")
    if run.is_decoding and (catalog.is_encoder(checkpoint) or run.is_trained):
        raise ConfigError("--decode is for a language model that generates text; leave it out, or leave out --train")
    sizes = {"batch": run.batch, "length": 1 if run.is_decoding else length}
    if catalog.is_encoder(checkpoint):
        graph = catalog.build_from(checkpoint, dtype=dtype)
        description = f"{'a step of AdamW on' if run.is_trained else 'encoding'} {tokens}"
    elif run.is_trained:
        # GPT-2 drops out some of its scores, which its usual implementations therefore store.
        attention = run.attention or ("stored" if checkpoint.config["model_type"] == "gpt2" else "fused")
        graph = _with_loss(
            catalog.build_from(
                checkpoint, length, kv_cache=False, dtype=dtype, training=True, stores_scores=attention == "stored"
            )
        )
        description = f"a step of AdamW on {tokens}, with {attention} attention"
    else:
        graph = catalog.build_from(checkpoint, length, last_only=True, batch_size=run.batch, dtype=dtype)
        description = f"{'decoding the last' if run.is_decoding else 'the prefill'} of {tokens}"
    used_sizes = {name: sizes[name] for name in named_sizes([graph])}
    keywords = {"fp16_sums": precision.floats is dtypes.FP16}  # That is how a model runs on a cluster.
    return Workload(with_sizes(graph, used_sizes), run.is_trained, description, keywords)


def _with_loss(model: Graph) -> Graph:
    """Return the graph that gives a language model's cross-entropy."""
    builder = GraphBuilder(model.name)
    inputs = _inputs_like(builder, model)
    (logits,) = builder.inline(model, inputs)
    targets = builder.create_input(len(inputs), name="targets", data_type=dtypes.INT64, shape=inputs[0].shape)
    return builder.build_and_reset([ops.CrossEntropyLoss(logits, targets)])


def training_step(forward: Graph) -> Graph:
    """Return a step of AdamW with clipping, which lowers the sum of the graph's first float output.

    Half weights get fp32 master weights, and fp16 ones a loss scale too.
    """
    if not all(node.provenance.is_forward for node in forward.nodes):
        raise ConfigError(f"the graph {forward.name!r} has a backward pass already; leave out --train")
    builder = GraphBuilder(forward.name)
    with fresh_scope():
        outputs = builder.inline(forward, _inputs_like(builder, forward), trainable=True)
        result = next((own for own in outputs if own.data_type in dtypes.FLOATS), None)
        if result is None:
            raise GraphError(f"the graph {forward.name!r} cannot be trained, because it has no float output")
        loss = result if result.shape == () else sum_all(at_least_fp32(result))
        weight_types = {variable.data_type for variable in builder.variables.values()}
        training.minimize(
            loss,
            training.AdamW(1e-4),
            clip_norm=1.0,
            loss_scale=training.LossScale() if dtypes.FP16 in weight_types else None,
            master_weights=not weight_types.isdisjoint(dtypes.HALVES),
        )
    return builder.build_and_reset([loss])


def _inputs_like(builder: GraphBuilder, graph: Graph) -> list[TensorHolder]:
    return [
        builder.create_input(index, name=node.name, data_type=node.type.dtype, shape=node.type.shape)
        for index, node in enumerate(graph.inputs)
    ]

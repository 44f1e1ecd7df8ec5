"""Each family's mixture of experts: its settings, and the block that takes the place of a layer's MLP."""

from collections.abc import Callable
from typing import NamedTuple

from graphsdk.models import value_rules
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decoder import Tensor
from graphsdk.models.llama.experts import ExpertChoice, expert_matrices, routed_experts
from graphsdk.models.llama.layers import Layers, width_of
from graphsdk.models.llama.routers import GroupedRouter, SoftmaxRouter
from graphsdk.models.settings import Settings
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32


class Mixture(NamedTuple):
    """The checked settings of a model's experts."""

    expert_count: int
    inner_width: int  # of each expert
    router: SoftmaxRouter | GroupedRouter
    is_in_layer: Callable[[int], bool]  # The other layers have a plain MLP.
    shared_count: int = 0  # the experts that every token goes through, which are stored as one wide MLP

    def apply(self, layers: Layers, x: Tensor, layer: str) -> Tensor:
        """Add the mixture of the layer with this name. x and the result are [batch, length, width]."""
        model = layers.model
        name = f"{layer}.mlp"
        if model.checkpoint.find(f"{layer}.block_sparse_moe.gate.weight"):  # as Mixtral was first published
            name = f"{layer}.block_sparse_moe"

        def route(tokens: Tensor) -> ExpertChoice:
            logits = layers.linear(tokens, f"{name}.gate", self.expert_count)
            experts, weights = self.router.choose(model, f"{name}.gate", at_least_fp32(logits))
            return ExpertChoice(experts, as_dtype(weights, model.dtype))

        matrices = expert_matrices(
            model, f"{name}.experts", count=self.expert_count, width=width_of(x), inner_width=self.inner_width
        )
        routed = routed_experts(x, route, matrices, layers.activate)
        if self.shared_count:
            return routed + layers.gated_mlp(x, f"{name}.shared_experts", self.shared_count * self.inner_width)
        return routed


def read_mixture(checkpoint: Checkpoint) -> Mixture | None:
    """Read and check the settings of the model's experts. Return None if it has none."""
    read = _READERS.get(checkpoint.config["model_type"])
    return read(checkpoint.settings) if read else None


def _read_mixtral(config: Settings) -> Mixture:
    config.refuse(norm_topk_prob=True)
    count = config.get(_key_in_effect(config, "num_local_experts", alias="num_experts"), int)
    router = SoftmaxRouter(_choices(config, count), normalizes=True)
    return Mixture(count, config.get("intermediate_size", int), router, is_in_layer=lambda _: True)


def _read_qwen3_moe(config: Settings) -> Mixture:
    count = config.count(_key_in_effect(config, "num_experts", alias="num_local_experts"))
    step = config.get("decoder_sparse_step", int, 1)
    dense_layers = config.get("mlp_only_layers", list, [])
    if not all(map(value_rules.COUNT.accepts, dense_layers)):
        raise config.invalid("mlp_only_layers", "a list of layers, counted from 0")

    def is_in_layer(index: int) -> bool:
        return count > 0 and index % step == step - 1 and index not in dense_layers

    choices = _choices(config, count) if count else config.count("num_experts_per_tok")
    router = SoftmaxRouter(choices, normalizes=config.get("norm_topk_prob", bool, False))
    return Mixture(count, config.get("moe_intermediate_size", int), router, is_in_layer)


def _read_deepseek_v3(config: Settings) -> Mixture:
    # DeepSeek's own code reads these, and transformers computes as if they had these values.
    config.refuse(moe_layer_freq=1, scoring_func="sigmoid", topk_method="noaux_tc")
    count = config.get(_key_in_effect(config, "n_routed_experts", alias="num_local_experts"), int)
    groups = config.get("n_group", int)
    kept_groups = config.get("topk_group", int)
    if count % groups or count < 2 * groups:
        raise config.invalid("n_group", f"a number that divides the {count} experts into equal groups of 2 or more")
    if kept_groups > groups:
        raise config.invalid("topk_group", f"at most n_group, which is {groups}")
    group_size = count // groups
    router = GroupedRouter(
        choices=_choices(config, kept_groups * group_size),
        normalizes=config.get("norm_topk_prob", bool, False),
        groups=groups,
        group_size=group_size,
        kept_groups=kept_groups,
        scale=float(config.get("routed_scaling_factor", float)),
    )
    first_layer = config.count("first_k_dense_replace")
    return Mixture(
        count,
        config.get("moe_intermediate_size", int),
        router,
        is_in_layer=lambda index: index >= first_layer,
        shared_count=config.count("n_shared_experts"),
    )


_READERS = {"mixtral": _read_mixtral, "qwen3_moe": _read_qwen3_moe, "deepseek_v3": _read_deepseek_v3}


def _key_in_effect(config: Settings, key: str, *, alias: str) -> str:
    """Return which of a setting's two names to read. If a file has both, transformers takes the alias."""
    config.raw(key)  # Mark it as read, since it may be only a default.
    return key if config.raw(alias) is None else alias


def _choices(config: Settings, candidates: int) -> int:
    choices: int = config.get("num_experts_per_tok", int)
    if choices > candidates:
        raise config.invalid("num_experts_per_tok", f"at most the {candidates} experts that a token can choose from")
    return choices

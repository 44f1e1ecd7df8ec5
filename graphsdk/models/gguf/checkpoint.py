"""The checkpoint of a model in a GGUF file."""

import warnings
from typing import Any

import numpy as np

from graphsdk.errors import ModelError
from graphsdk.formats.gguf.files import read_gguf
from graphsdk.ir import ArrayWeight, MissingWeight, Weight, dtypes
from graphsdk.models.checkpoint import Checkpoint, SentenceSettings
from graphsdk.models.gguf import architecture, extensions, layout, sentences, token_rules, vocabulary_keys
from graphsdk.models.gguf.end_tokens import end_tokens_of
from graphsdk.models.gguf.vocabulary import tokenizer_of
from graphsdk.models.llama.rotary import ROPE_FACTORS
from graphsdk.models.sampling import TokenRules
from graphsdk.models.settings import GGUF_PLACE, Settings, name_some
from graphsdk.support.files import PathLike

# These keys say where a file came from and how it was made. Their advice on sampling is left to the caller's options.
_HARMLESS_PREFIXES = ("general.", "quantize.")
_CLASSIFIER_PREFIX = "cls."


class GgufCheckpoint(Checkpoint):
    """A model in a GGUF file. Each key and tensor is followed, known to be harmless, or reported by name."""

    def __init__(self, model: PathLike, *, weights: bool = True) -> None:
        super().__init__(model, GGUF_PLACE)
        self.has_weights = weights
        self._missing: dict[str, Weight] = {}
        self.file = read_gguf(self.path)
        self._metadata = Settings(self.file.fields, self.name, GGUF_PLACE)  # under GGUF's keys, unlike `settings`
        self.config, unknown_keys = architecture.read_config(self._metadata, self.file)
        self._is_bert = self.config["model_type"] == "bert"
        self._vocabulary = vocabulary_keys.read_vocabulary(self._metadata)
        extensions.check_extensions(self._metadata)
        self._sentence_settings = SentenceSettings()
        if self._is_bert:
            self._sentence_settings = sentences.read_settings(self._metadata)
        self._check_token_count()
        self._check_rope_factors()
        self._warn_of_unknown_keys(unknown_keys)

    def _check_token_count(self) -> None:
        count = len(self._vocabulary.get("tokens", ()))
        rows = self.config["vocab_size"]
        if layout.EMBEDDING in self.file.tensors and count > rows:
            raise ModelError(
                f"{self.name}: {vocabulary_keys.PREFIX}tokens has {count} tokens, "
                f"but the model's vocab_size is {rows}; get the file again"
            )

    def _check_rope_factors(self) -> None:
        factors = self.file.tensors.get(ROPE_FACTORS)
        if factors is None or factors.shape != (layout.head_size(self.config) // 2,):
            return  # A wrong shape is reported when the graph asks for the tensor.
        values = factors.read()
        if factors.dtype in dtypes.BLOCKS or not (np.isfinite(values) & (values > 0)).all():
            raise ModelError(f"{self.name}: {ROPE_FACTORS} must hold floats above 0; get the file again")

    def _warn_of_unknown_keys(self, unknown_architecture_keys: list[str]) -> None:
        accounted_for = (*_HARMLESS_PREFIXES, f"{self.config['model_type']}.", extensions.PREFIX)
        others = [key for key in self.file.fields if not key.startswith(accounted_for)]
        unknown = unknown_architecture_keys + [key for key in others if not vocabulary_keys.is_known_key(key)]
        if unknown:
            warnings.warn(
                f"{self.name} has keys that graphsdk does not know and does not follow: {name_some(unknown)}. "
                "If the model depends on them, the results are wrong",
                stacklevel=2,
            )

    def find(self, name: str) -> Weight | None:
        stored_name = layout.tensor_name(self.config, name)
        if stored_name is None or stored_name not in self.file.tensors:
            return None
        return layout.reordered(self.config, stored_name, self.file.tensors[stored_name], to_file=False)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Weight:
        weight = self._stored_tensor(name, shape)
        if self.has_weights or name == ROPE_FACTORS:  # The factors are settings, which the graph is built from.
            return weight
        return self._missing.setdefault(name, MissingWeight(weight.dtype, shape))

    def _stored_tensor(self, name: str, shape: tuple[int, ...]) -> Weight:
        """Return a checked tensor as the base class does, but name it in errors as the file does."""
        stored_name = layout.tensor_name(self.config, name) or name
        stored = self.file.tensors.get(stored_name)
        if stored is None and not self._is_bert and layout.LINEAR_BIAS.fullmatch(stored_name):
            # In llama.cpp each bias is optional. This view of zeros takes no memory, even if the shape is huge.
            return ArrayWeight(np.broadcast_to(np.float32(0), shape))
        if stored is None:
            raise ModelError(f"{self.name} lacks the tensor {stored_name}; get the file again")
        if stored.shape != shape:
            raise ModelError(
                f"{self.name}: the tensor {stored_name} has the shape {list(stored.shape)}, "
                f"but its metadata calls for {list(shape)}; get the file again"
            )
        return super().tensor(name, shape)

    def check_all_used(self) -> None:
        used = {layout.tensor_name(self.config, name) for name in self.used}
        unused = [name for name in self.file.tensors if name not in used]
        if self._is_bert and unused and all(name.startswith(_CLASSIFIER_PREFIX) for name in unused):
            warnings.warn(
                f"{self.name} has a classifier, which its embeddings do not use: {name_some(unused)}", stacklevel=2
            )
        elif unused:
            raise ModelError(
                f"{self.name} has tensors that graphsdk's {self.config['model_type']} model has no place for, "
                f"and it would give wrong results without them: {name_some(unused)}"
            )

    def sentence_settings(self) -> SentenceSettings:
        return self._sentence_settings

    def token_rules(self) -> TokenRules:
        return token_rules.read_rules(self._metadata, self.config["max_position_embeddings"])

    def tokenizer(self) -> Any:
        return tokenizer_of(self.name, self.file.fields)

    def end_tokens(self) -> list[int]:
        """Return the end tokens of the folder that the file was made from, then the others at which llama.cpp stops."""
        listed = self.file.fields.get(extensions.END_TOKENS, [])
        return list(dict.fromkeys([*listed, *end_tokens_of(self._vocabulary)]))

    def special_tokens(self) -> dict[str, Any]:
        others = self._metadata.with_prefix(extensions.SPECIAL_TOKENS)
        return vocabulary_keys.special_tokens_of(self._vocabulary) | others

    def chat_template(self) -> str | None:
        return self.file.fields.get(vocabulary_keys.CHAT_TEMPLATE)

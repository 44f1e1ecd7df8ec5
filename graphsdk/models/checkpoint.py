"""A pretrained model's settings, tensors and tokenizer, under Hugging Face's names whatever holds them."""

import abc
import dataclasses
import json
from pathlib import Path
from typing import Any, Literal

from graphsdk import dims, dtypes
from graphsdk.builder import GraphBuilder, TensorHolder
from graphsdk.errors import ConfigError, ModelError
from graphsdk.files import PathLike
from graphsdk.ir import Weight
from graphsdk.optional import optional_module

_REQUIRED: Any = object()


Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclasses.dataclass(frozen=True)
class DenseLayer:
    """A layer that is applied to the pooled vector: activation(x @ weight.T + bias)."""

    name: str
    weight: Weight  # [outputs, inputs]
    bias: Weight | None
    activation: str  # the name of a class in torch.nn, such as Tanh or Identity


@dataclasses.dataclass(frozen=True)
class SentenceSettings:
    """How a text becomes one vector. The defaults are for a model that does not say."""

    pooling: tuple[Pooling, ...] = ("mean",)  # The results of several modes are concatenated.
    max_length: int | None = None  # in tokens, special ones included; None stands for all the model's positions
    normalize: bool = True  # whether the vector is scaled to length 1 in the end
    lower_case: bool = False  # whether a text is put in lower case before the tokenizer's own steps
    prompt: str = ""  # put before every text
    include_prompt: bool = True  # whether the prompt's tokens count in the pooling
    dense: tuple[DenseLayer, ...] = ()


def tokenizers_module() -> Any:
    tokenizers = optional_module("tokenizers")
    if not tokenizers.__version__.startswith("0."):
        raise ConfigError(f"tokenizers {tokenizers.__version__} is not supported; pip install 'tokenizers<1'")
    return tokenizers


def parse_tokenizer(data: bytes, origin: object) -> Any:
    parse = tokenizers_module().Tokenizer.from_str
    try:
        tokenizer = parse(data.decode("utf-8-sig"))
    except Exception as error:  # tokenizers raises plain Exception
        raise ModelError(f"{origin} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Checkpoint(abc.ABC):
    def __init__(self, model: PathLike, config_place: str) -> None:
        self.name, self.path = str(model), Path(model).expanduser()
        self.config: dict[str, Any] = {}
        self.used: dict[str, Weight] = {}  # the tensors that a graph has asked for, in order
        self._config_place = config_place

    @abc.abstractmethod
    def find(self, name: str) -> Weight | None: ...

    @abc.abstractmethod
    def tokenizer(self) -> Any: ...

    @abc.abstractmethod
    def end_tokens(self) -> list[int]: ...

    @abc.abstractmethod
    def special_tokens(self) -> dict[str, Any]:
        """Their texts, under keys such as eos_token."""

    @abc.abstractmethod
    def chat_template(self) -> str | None: ...

    def sentence_settings(self) -> SentenceSettings:
        """What an encoder's files say about making sentence embeddings."""
        return SentenceSettings()

    def tensor_names(self) -> list[str]:
        """The stored tensors that a graph must account for, under the names that `find` takes."""
        return []

    def check_all_used(self) -> None:
        """Refuse stored tensors that the graph just built has no place for: the model would compute with them."""
        unused = [name for name in self.tensor_names() if name not in self.used]
        if unused:
            others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise ModelError(
                f"{self.name} has the tensor {unused[0]}{others}, which the model that {self._config_place} "
                "describes does not use; get the checkpoint again, with its own settings"
            )

    def setting(self, key: str, kind: type, default: Any = _REQUIRED, within: dict[str, Any] | None = None) -> Any:
        """A number above 0, a bool or a string."""
        value = (self.config if within is None else within).get(key)
        if value is None and default is not _REQUIRED:
            return default
        if type(value) not in ((int, float) if kind is float else (kind,)) or (kind in (int, float) and not value > 0):  # type: ignore[operator]
            wanted = {int: "a whole number above 0", float: "a number above 0", bool: "true or false"}.get(
                kind, "a string"
            )
            raise ModelError(
                f"{self.name}: {key} in {self._config_place} must be {wanted}; it is {json.dumps(value)[:60]}"
            )
        return value

    def unsupported(self, key: str, value: Any, supported: str) -> ModelError:
        return ModelError(
            f"{self.name}: {key} = {value!r:.80} in {self._config_place} is not implemented; graphsdk has {supported}"
        )

    def refuse(self, **usual: Any) -> None:
        """Settings that would change the numbers, and are implemented only with these values."""
        for key, value in usual.items():
            if (self.config.get(key) or value) != value:
                raise self.unsupported(key, self.config[key], f"only {json.dumps(value)}")

    def tensor(self, name: str, shape: tuple[int, ...]) -> Weight:
        if (weight := self.find(name)) is None:
            raise ModelError(f"{self.name} lacks the tensor {name}; get the checkpoint again, with its own settings")
        if weight.shape != shape or dtypes.unpacked(weight.dtype) not in dtypes.FLOATS:
            raise ModelError(
                f"{self.name}: the tensor {name} is {weight.type}, "
                f"but {self._config_place} calls for {dims.show(shape)}"
            )
        return self.used.setdefault(name, weight)

    def constant(self, builder: GraphBuilder, name: str, *shape: int) -> TensorHolder:
        """In fp32, unless it is a matrix in a block format."""
        weight = self.tensor(name, shape)
        is_packed = weight.dtype in dtypes.BLOCKS and len(shape) == 2
        return builder.create_const(weight, name=name, data_type=None if is_packed else dtypes.FP32)

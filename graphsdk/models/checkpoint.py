"""The interface to a pretrained model's settings, tensors and tokenizer, whether they are in a folder or in GGUF."""

import abc
import dataclasses
from pathlib import Path
from typing import Any, Literal

from graphsdk.errors import ConfigError, ModelError
from graphsdk.ir import Weight, dims, dtypes
from graphsdk.models.sampling import TokenRules
from graphsdk.models.settings import REQUIRED, Settings, name_some
from graphsdk.support.files import PathLike
from graphsdk.support.optional import optional_module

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
    truncate_left: bool = False  # whether a text that is too long loses its start, and not its end
    truncate_dim: int | None = None  # how many of the vector's first dimensions are kept, after all other steps


def tokenizers_module() -> Any:
    """Import the tokenizers library, and refuse its releases from 1.0 on, which have another API."""
    tokenizers = optional_module("tokenizers")
    if not tokenizers.__version__.startswith("0."):
        raise ConfigError(f"tokenizers {tokenizers.__version__} is not supported; pip install 'tokenizers<1'")
    return tokenizers


def parse_tokenizer(data: bytes, origin: object) -> Any:
    """Return the Tokenizer that the contents of a tokenizer.json describe, with truncation and padding turned off."""
    parse = tokenizers_module().Tokenizer.from_str
    try:
        tokenizer = parse(data.decode("utf-8-sig"))
    except Exception as error:  # tokenizers raises plain Exception
        raise ModelError(f"{origin} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Checkpoint(abc.ABC):
    """A pretrained model's files. Settings and tensors go by Hugging Face's names, whatever the format."""

    has_weights = True  # Without them, `tensor` gives missing weights.

    def __init__(self, model: PathLike, config_place: str) -> None:
        """Start with no settings. `config_place` is what messages call the place of the settings."""
        self.name = str(model)
        self.path = Path(model).expanduser()
        self.commit: str | None = None  # the commit that was downloaded, for a model from Hugging Face
        self.settings = Settings({}, self.name, config_place)
        self.used: dict[str, Weight] = {}  # the tensors that a graph has asked for, in order
        self._skipped_prefixes: tuple[str, ...] = ()

    @property
    def config(self) -> dict[str, Any]:
        """The settings, unchecked, under the keys of config.json."""
        return self.settings.values

    @config.setter
    def config(self, values: dict[str, Any]) -> None:
        self.settings = Settings(values, self.name, self.settings.place)

    @abc.abstractmethod
    def find(self, name: str) -> Weight | None:
        """Return the tensor with this name, or None. It is not checked, and does not count as used."""

    @abc.abstractmethod
    def tokenizer(self) -> Any:
        """Return a new Tokenizer of the tokenizers library."""

    @abc.abstractmethod
    def end_tokens(self) -> list[int]:
        """Return the ids of the tokens at which generation stops."""

    @abc.abstractmethod
    def special_tokens(self) -> dict[str, Any]:
        """Return the texts of the special tokens, under keys such as eos_token."""

    @abc.abstractmethod
    def chat_template(self) -> str | None:
        """Return the Jinja template that turns a conversation into a prompt, or None if there is none."""

    def token_rules(self) -> TokenRules:
        """Return what a language model's files say about choosing tokens."""
        return TokenRules()

    def sentence_settings(self) -> SentenceSettings:
        """Return what an encoder's files say about making sentence embeddings."""
        return SentenceSettings()

    def tensor_names(self) -> list[str]:
        """Return the names, as `find` takes them, of the stored tensors that a graph is expected to use."""
        return []

    def skip(self, prefix: str) -> None:
        """Record that the tensors whose names start like this do not affect the results, so none counts as unused."""
        self._skipped_prefixes += (prefix,)

    def unused_tensors(self) -> list[str]:
        unused = (name for name in self.tensor_names() if name not in self.used)
        return [name for name in unused if not name.startswith(self._skipped_prefixes)]

    def check_all_used(self) -> None:
        """Refuse stored tensors that the graph has not used, because the original model would compute with them."""
        if unused := self.unused_tensors():
            raise ModelError(
                f"{self.name} has the tensor {name_some(unused, 1)}, which the model that {self.settings.place} "
                "describes does not use; get the checkpoint again, with its own settings"
            )

    def setting(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """Return a checked setting, as `Settings.get` does."""
        return self.settings.get(key, kind, default)

    def unsupported(self, key: str, value: Any, supported: str) -> ModelError:
        """Return the error for a setting that graphsdk cannot follow, as `Settings.unsupported` does."""
        return self.settings.unsupported(key, value, supported)

    def refuse(self, **usual: Any) -> None:
        """Refuse settings that do not have these values, as `Settings.refuse` does."""
        self.settings.refuse(**usual)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Weight:
        """Return a tensor, which must hold floats of this shape, and record that it is used."""
        weight = self.find(name)
        if weight is None:
            raise ModelError(f"{self.name} lacks the tensor {name}; get the checkpoint again, with its own settings")
        if weight.shape != shape or dtypes.unpacked(weight.dtype) not in dtypes.FLOATS:
            raise ModelError(
                f"{self.name}: the tensor {name} is {weight.type}, "
                f"but {self.settings.place} calls for {dims.show(shape)}"
            )
        return self.used.setdefault(name, weight)

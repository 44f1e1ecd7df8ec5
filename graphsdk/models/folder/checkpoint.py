"""The checkpoint of a model in a folder, or on Hugging Face's hub."""

import dataclasses
import functools
import warnings
from typing import Any

from graphsdk.ir import Weight
from graphsdk.models.checkpoint import Checkpoint, SentenceSettings
from graphsdk.models.folder import generation, sentences, weights
from graphsdk.models.folder.config import harmless_keys, read_config
from graphsdk.models.folder.files import open_files
from graphsdk.models.folder.tokenizer import FolderTokenizer
from graphsdk.models.sampling import TokenRules
from graphsdk.models.settings import name_some
from graphsdk.support.files import PathLike


class FolderCheckpoint(Checkpoint):
    """A model in the layout of transformers.

    Weights are downloaded only when they are first needed, so a model that is not supported is refused before that.
    """

    def __init__(self, model: PathLike, revision: str | None = None) -> None:
        super().__init__(model, "config.json")
        self._root = open_files(model, revision)
        self.path = self._root.root
        self.commit = self._root.commit
        self._modules = sentences.read_modules(self._root)
        self._files = sentences.transformer_files(self._root, self._modules)
        self.settings = read_config(self._files)

    @functools.cached_property
    def _tensors(self) -> dict[str, Weight]:
        return weights.read_tensors(self._files, self.settings)

    @functools.cached_property
    def _tokenizer(self) -> FolderTokenizer:
        return FolderTokenizer(self._files, self.settings)

    @functools.cached_property
    def _sentence_settings(self) -> SentenceSettings:
        found = sentences.read_sentence_settings(self._root, self._modules, self.setting("hidden_size", int))
        return dataclasses.replace(found, truncate_left=self._tokenizer.truncates_left())

    def find(self, name: str) -> Weight | None:
        return self._tensors.get(name)

    def tensor_names(self) -> list[str]:
        return [name for name, weight in self._tensors.items() if weight.nbytes and not weights.is_harmless(name)]

    def check_all_used(self) -> None:
        """Warn of unused keys and tensors. They are no error, since transformers ignores them too."""
        self.settings.warn_of_unread(harmless_keys(self.config["model_type"]))
        if unused := self.unused_tensors():
            warnings.warn(
                f"{self.name}: the model that {self.settings.place} describes does not use the stored "
                f"{name_some(unused)}; if the weights and the settings do not belong together, the results are wrong",
                stacklevel=2,
            )

    def tokenizer(self) -> Any:
        return self._tokenizer.build()

    def special_tokens(self) -> dict[str, Any]:
        return self._tokenizer.special_tokens()

    def chat_template(self) -> str | None:
        return self._tokenizer.chat_template()

    def end_tokens(self) -> list[int]:
        return generation.end_tokens(self._files, self.settings)

    def token_rules(self) -> TokenRules:
        return generation.token_rules(self._files, self.settings)

    def sentence_settings(self) -> SentenceSettings:
        return self._sentence_settings

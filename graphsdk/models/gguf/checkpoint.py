"""A GGUF file as a checkpoint."""

from typing import Any

from graphsdk.files import PathLike
from graphsdk.io.gguf import read_gguf
from graphsdk.ir import Weight
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.gguf import layout, vocabulary
from graphsdk.models.gguf.vocabulary import PREFIX


class GgufCheckpoint(Checkpoint):
    def __init__(self, model: PathLike) -> None:
        super().__init__(model, "its metadata")
        self.file = read_gguf(self.path)
        self.config = layout.config_of(self.name, self.file)

    def find(self, name: str) -> Weight | None:
        if (own := layout.tensor_name(self.config, name)) not in self.file.tensors:
            return None
        return layout.reordered(self.config, own, self.file.tensors[own], to_file=False)

    def tokenizer(self) -> Any:
        return vocabulary.tokenizer_of(self.name, self.file.fields)

    def end_tokens(self) -> list[int]:
        return [token for key in vocabulary.END_KEYS if isinstance(token := self.file.fields.get(PREFIX + key), int)]

    def special_tokens(self) -> dict[str, Any]:
        tokens = self.file.fields.get(f"{PREFIX}tokens", ())
        numbers = {own: self.file.fields.get(f"{PREFIX}{key}_token_id") for own, key in vocabulary.SPECIAL_KEYS.items()}
        return {f"{own}_token": tokens[at] for own, at in numbers.items() if isinstance(at, int) and at < len(tokens)}

    def chat_template(self) -> str | None:
        return template if isinstance(template := self.file.fields.get(vocabulary.CHAT_TEMPLATE), str) else None

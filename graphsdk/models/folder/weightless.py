"""The checkpoint of a model of which only config.json is read."""

from pathlib import Path
from typing import Any

from graphsdk.errors import ModelError
from graphsdk.ir import MissingWeight, Weight, dtypes
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.folder.config import CONFIG_FILE, harmless_keys, with_defaults
from graphsdk.models.folder.files import ModelFiles, open_files
from graphsdk.support.files import PathLike

# No missing tensor stops a mistyped number of layers here, and the graph would grow until the memory is full.
_MOST_LAYERS = 4096
_TELLING_BYTES = 64


class WeightlessCheckpoint(Checkpoint):
    """A model's settings. It stores no tensor, and gives a missing weight for each one that a graph asks for."""

    has_weights = False

    def __init__(self, model: PathLike, revision: str | None = None) -> None:
        """`model` is a JSON file of any name, a folder or a name on Hugging Face."""
        super().__init__(model, CONFIG_FILE)
        if self.path.is_file():
            files, file_name = ModelFiles(self.name, self.path.parent), self.path.name
        else:
            files, file_name = open_files(model, revision, only=CONFIG_FILE), CONFIG_FILE
            self.path = files.root
            self.commit = files.commit
        self.settings = with_defaults(files.settings(file_name, required=True))
        layers_key = "n_layer" if self.config.get("model_type") == "gpt2" else "num_hidden_layers"
        if self.setting(layers_key, int, 0) > _MOST_LAYERS:
            raise self.settings.invalid(layers_key, f"at most {_MOST_LAYERS}")

    def find(self, name: str) -> Weight | None:
        return None

    def tensor(self, name: str, shape: tuple[int, ...]) -> Weight:
        return self.used.setdefault(name, MissingWeight(dtypes.FP32, shape))

    def check_all_used(self) -> None:
        self.settings.warn_of_unread(harmless_keys(self.config["model_type"]))

    def tokenizer(self) -> Any:
        raise ModelError(f"{self.name} was opened without its weights, so it has no tokenizer")

    def end_tokens(self) -> list[int]:
        return []

    def special_tokens(self) -> dict[str, Any]:
        return {}

    def chat_template(self) -> str | None:
        return None


def is_config_file(path: Path) -> bool:
    """Return whether a path names a JSON file, by its suffix or by how the file starts."""
    if not path.is_file():
        return path.suffix.lower() == ".json" and not path.exists()
    try:
        with path.open("rb") as file:
            start = file.read(_TELLING_BYTES)
    except OSError:
        start = b""  # The file's reader reports that.
    return not start.startswith(b"GGUF") and (path.suffix.lower() == ".json" or start.lstrip().startswith(b"{"))

"""A model in Hugging Face's layout: in a folder, or on the hub."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from graphsdk.errors import ConfigError, FileError, ModelError
from graphsdk.files import PathLike, read_bytes
from graphsdk.io import load_safetensors
from graphsdk.ir import Weight
from graphsdk.models.checkpoint import Checkpoint, parse_tokenizer
from graphsdk.optional import optional_module

_MAX_JSON_BYTES = 64 << 20
_MAX_TOKENIZER_BYTES = 256 << 20
_SMALL_FILES = ["*config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors.index.json"]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_bytes(path, "model file", _MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise FileError(f"{path} must hold a JSON object")
    return content


class FolderCheckpoint(Checkpoint):
    """Weights are downloaded only when they are first needed, so a model that cannot be built costs nothing."""

    def __init__(self, model: PathLike, revision: str | None = None) -> None:
        super().__init__(model, "config.json")
        self._revision = revision
        self._is_remote = not self.path.is_dir()
        if self._is_remote:
            if (
                self.path.exists()
                or self.path.suffix == ".gguf"
                or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", self.name)
            ):
                raise ModelError(
                    f"{self.name!r} is neither a model's folder, a GGUF file "
                    "nor a Hugging Face name such as openai-community/gpt2"
                )
            with optional_module("huggingface_hub.utils").disable_progress_bars():
                self._download(_SMALL_FILES)
        self.config = read_json(self.path / "config.json")

    def _download(self, patterns: list[str]) -> None:
        try:
            download = optional_module("huggingface_hub").snapshot_download
            self.path = Path(download(self.name, revision=self._revision, allow_patterns=patterns))
        except ConfigError:
            raise
        except Exception as error:  # The hub raises its HTTP library's errors too, and that library varies.
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404):
                cause = f"no folder has that name, and Hugging Face answers {status}; check the name, or log in"
            else:
                detail = str(error).strip().partition("\n")[0][:200]
                cause = (
                    f"it is not in the cache, and the download failed; check the network, or name a folder ({detail})"
                )
            raise ModelError(f"cannot get {self.name}: {cause}") from None

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.path / name) if (self.path / name).exists() else {}

    @functools.cached_property
    def _tensors(self) -> dict[str, Weight]:
        listed = self.optional_json("model.safetensors.index.json").get("weight_map") or {"": "model.safetensors"}
        files = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else [""]
        if any(not name or Path(name).name != name for name in files):
            raise ModelError(f"{self.name}: the weight_map of its index must name files in the model's own folder")
        if self._is_remote and not all((self.path / name).is_file() for name in files):
            self._download(files)
        if missing := [name for name in files if not (self.path / name).is_file()]:
            raise ModelError(
                f"{self.name} has no {missing[0]}; graphsdk reads weights from safetensors files, never from pickles"
            )
        return {key: weight for name in files for key, weight in load_safetensors(self.path / name).items()}

    def find(self, name: str) -> Weight | None:
        return self._tensors.get(name)

    def tokenizer(self) -> Any:
        path = self.path / "tokenizer.json"
        return parse_tokenizer(read_bytes(path, "tokenizer", _MAX_TOKENIZER_BYTES), path)

    def end_tokens(self) -> list[int]:
        ends = self.optional_json("generation_config.json").get("eos_token_id", self.config.get("eos_token_id"))
        return [token for token in (ends if isinstance(ends, list) else [ends]) if isinstance(token, int)]

    def special_tokens(self) -> dict[str, Any]:
        return {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self.optional_json("tokenizer_config.json").items()
            if key.endswith("_token")
        }

    def chat_template(self) -> str | None:
        if (file := self.path / "chat_template.jinja").exists():
            return read_bytes(file, "chat template", 1 << 20).decode(errors="replace")
        template = self.optional_json("tokenizer_config.json").get("chat_template")
        if isinstance(template, list):
            named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
            template = next(named, {}).get("template")
        return template if isinstance(template, str) else None

"""A model's files: where they are, its settings, and its tensors."""

import functools
import importlib
import json
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from graphsdk import dims, dtypes
from graphsdk.errors import ConfigError, FileError, ModelError
from graphsdk.files import PathLike, read_bytes
from graphsdk.io import load_safetensors
from graphsdk.ir import Weight

_MAX_JSON_BYTES = 64 << 20
_REQUIRED: Any = object()
_SMALL_FILES = ["*config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors.index.json"]


def optional_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ConfigError(
            f"this needs the package {name.partition('.')[0]}; install graphsdk's extra, as in pip install '.[models]'"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_bytes(path, "model file", _MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise FileError(f"{path} must hold a JSON object")
    return content


class Checkpoint:
    """Weights are downloaded only when they are first needed, so a model that cannot be built costs nothing."""

    def __init__(self, model: PathLike) -> None:
        self.name = str(model)
        self.folder = Path(model).expanduser()
        self._is_remote = not self.folder.is_dir()
        if self._is_remote:
            if self.folder.exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", self.name):
                raise ModelError(
                    f"{self.name!r} is neither a model's folder nor a Hugging Face name such as openai-community/gpt2"
                )
            with optional_module("huggingface_hub.utils").disable_progress_bars():
                self._download(_SMALL_FILES)
        self.config = read_json(self.folder / "config.json")

    def _download(self, patterns: list[str]) -> None:
        try:
            self.folder = Path(optional_module("huggingface_hub").snapshot_download(self.name, allow_patterns=patterns))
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
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    def setting(self, key: str, kind: type, default: Any = _REQUIRED, within: dict[str, Any] | None = None) -> Any:
        """A number above 0, a bool or a string from config.json."""
        value = (self.config if within is None else within).get(key)
        if value is None and default is not _REQUIRED:
            return default
        if type(value) not in ((int, float) if kind is float else (kind,)) or (kind in (int, float) and not value > 0):  # type: ignore[operator]
            wanted = {int: "a whole number above 0", float: "a number above 0", bool: "true or false"}.get(
                kind, "a string"
            )
            raise ModelError(f"{self.name}: {key} in config.json must be {wanted}; it is {json.dumps(value)[:60]}")
        return value

    def unsupported(self, key: str, value: Any, supported: str) -> ModelError:
        return ModelError(
            f"{self.name}: {key} = {value!r:.80} in config.json is not implemented; graphsdk has {supported}"
        )

    def refuse(self, **usual: Any) -> None:
        """Settings that would change the numbers, and are implemented only with these values."""
        for key, value in usual.items():
            if (self.config.get(key) or value) != value:
                raise self.unsupported(key, self.config[key], f"only {json.dumps(value)}")

    @functools.cached_property
    def tensors(self) -> dict[str, Weight]:
        listed = self.optional_json("model.safetensors.index.json").get("weight_map") or {"": "model.safetensors"}
        files = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else [""]
        if any(not name or Path(name).name != name for name in files):
            raise ModelError(f"{self.name}: the weight_map of its index must name files in the model's own folder")
        if self._is_remote and not all((self.folder / name).is_file() for name in files):
            self._download(files)
        if missing := [name for name in files if not (self.folder / name).is_file()]:
            raise ModelError(
                f"{self.name} has no {missing[0]}; graphsdk reads weights from safetensors files, never from pickles"
            )
        return {key: weight for name in files for key, weight in load_safetensors(self.folder / name).items()}

    def tensor(self, name: str, shape: tuple[int, ...]) -> Weight:
        if name not in self.tensors:
            raise ModelError(f"{self.name} lacks the tensor {name}; get the checkpoint again, with its own config.json")
        weight = self.tensors[name]
        if weight.shape != shape or weight.dtype not in dtypes.FLOATS:
            raise ModelError(
                f"{self.name}: the tensor {name} is {weight.type}, but config.json calls for {dims.show(shape)}"
            )
        return weight

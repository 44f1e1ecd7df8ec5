"""Access to a model's files by name, whether they are in a folder or have yet to be downloaded."""

import dataclasses
import glob
import json
import os
import re
import warnings
from pathlib import Path, PurePosixPath
from typing import Any

from graphsdk.errors import ConfigError, FileError, ModelError
from graphsdk.models.folder import hub
from graphsdk.models.settings import Settings
from graphsdk.support.files import PathLike, decode_text, read_bytes
from graphsdk.support.optional import optional_module

_MAX_TEXT_BYTES = 64 << 20
_ESSENTIAL_FILES = ("*config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors.index.json")
_SMALL_FILES = (
    *_ESSENTIAL_FILES,
    "added_tokens.json",
    "additional_chat_templates/default.jinja",
    "chat_template.json",
    "config_sentence_transformers.json",
    "modules.json",
    "special_tokens_map.json",
)


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """One directory of a model. For a model on the hub, the small files are downloaded first, and others by `fetch`."""

    model: str  # as the user named it
    root: Path
    commit: str | None = None  # All downloads come from this commit, even if the branch moves meanwhile.
    directory: PurePosixPath = dataclasses.field(default_factory=PurePosixPath)  # within the root

    def path(self, name: str) -> Path:
        return self.root / self.directory / name

    def place(self, name: str) -> str:
        """Return a file's path relative to the model's root, as messages and the hub name it."""
        return str(self.directory / name)

    def has(self, name: str) -> bool:
        """Return whether a file exists. A broken link counts, so that reading it fails instead of being skipped."""
        return os.path.lexists(self.path(name))

    def fetch(self, *names: str) -> None:
        """Download those of these files that the hub has, unless all are here."""
        if not all(map(self.has, names)):
            self._download([glob.escape(self.place(name)) for name in names])

    def subdirectory(self, name: str) -> "ModelFiles":
        """Return a directory within this one. Its files whose names end in config.json are downloaded already."""
        return dataclasses.replace(self, directory=self.directory / name)

    def fetch_small_files(self) -> None:
        """Download the settings and the tokenizer of this directory."""
        self._download([f"{glob.escape(str(self.directory))}/{pattern}" for pattern in _SMALL_FILES])

    def _download(self, patterns: list[str]) -> None:
        if self.commit is not None:
            # huggingface_hub complains if no file matches, so a pattern that always matches is added.
            hub.download(self.model, self.commit, [*patterns, "*config.json"])

    def text(self, name: str) -> str:
        try:
            return decode_text(read_bytes(self.path(name), "model file", _MAX_TEXT_BYTES))
        except UnicodeDecodeError:
            raise FileError(f"{self.path(name)} is not UTF-8; save it as UTF-8, or get it again") from None

    def json(self, name: str) -> Any:
        try:
            return json.loads(self.text(name))
        except (ValueError, RecursionError) as error:
            raise FileError(f"{self.path(name)} is not JSON: {error}") from None

    def settings(self, name: str, *, required: bool = False) -> Settings:
        """Return the settings in a JSON file. They are empty if the file is absent and not required."""
        values = self.json(name) if required or self.has(name) else {}
        if not isinstance(values, dict):
            raise FileError(f"{self.path(name)} must hold a JSON object")
        return Settings(values, self.model, self.place(name))


def is_within_folder(name: object) -> bool:
    """Return whether a path that one of a model's files gives stays within the model's folder."""
    if not isinstance(name, str) or not name.isprintable() or "\\" in name:
        return False
    return not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts


def open_files(model: PathLike, revision: str | None, *, only: str | None = None) -> ModelFiles:
    """Open a model's folder, or download the small files, or `only` one, of the model of this name on Hugging Face."""
    name = str(model)
    path = Path(model).expanduser()
    if path.is_dir():
        return ModelFiles(name, path)
    is_hub_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and path.suffix != ".gguf"
    if path.exists() or not is_hub_name:
        raise ModelError(
            f"{name!r} is neither a model's folder, a GGUF file nor a Hugging Face name such as openai-community/gpt2"
        )
    if revision is not None and not (isinstance(revision, str) and revision.strip()):
        raise ConfigError(f"the revision must be the name of a branch, a tag or a commit; got {revision!r:.60}")
    with optional_module("huggingface_hub.utils").disable_progress_bars():
        snapshot = _download_small_files(name, revision) if only is None else hub.download(name, revision, [only])
    return ModelFiles(name, snapshot, commit=snapshot.name)


def _download_small_files(name: str, revision: str | None) -> Path:
    try:
        return hub.download(name, revision, _SMALL_FILES)
    except ModelError as error:
        # A cache that another program filled may lack some of the files, and must stay usable without a network.
        try:
            snapshot = hub.download(name, revision, _ESSENTIAL_FILES, from_cache=True)
        except ModelError:
            raise error from None
    warnings.warn(
        f"{name}: the cache lacks some of its settings files, and the download failed. The results may differ "
        "without them; run once with a network",
        stacklevel=2,
    )
    return snapshot

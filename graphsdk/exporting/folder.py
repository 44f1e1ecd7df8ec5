"""Writing the folder of an export whole or not at all, without losing a file of the user's."""

import contextlib
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from graphsdk.errors import FileError
from graphsdk.formats.torch.standalone.manifest import MANIFEST_NAME, Manifest, read_manifest, to_json
from graphsdk.support.files import Staging, staging
from graphsdk.support.text import name_some

# An earlier export's list of files is not trusted to name anything else for removal.
_OWN_FILE = re.compile(r"(sample/|export_runtime/)?[\w.]+\.(py|json|safetensors|npz|md|toml)", re.ASCII)


class ExportFolder:
    """Takes the files of an export under temporary names, until `finish` puts them all in place."""

    def __init__(self, stage: Staging) -> None:
        self._stage = stage
        self._earlier = _earlier_files(stage.directory)
        self._temporaries: dict[str, str] = {}
        self._checksums: dict[str, int | None] = {}

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """Open a new file at this path within the folder."""
        path = self._stage.directory / name
        if name not in self._earlier and os.path.lexists(path):
            raise FileError(f"{path} exists and is not of an earlier export; move it, or export to another folder")
        if path.is_dir() or (os.path.lexists(path.parent) and not path.parent.is_dir()):
            raise FileError(f"cannot write {path}, because a folder or a file is in its way; export to another folder")
        with self._stage.open() as file:
            yield file
        self._temporaries[name] = file.name
        self._checksums[name] = None

    def write_text(self, name: str, text: str) -> None:
        data = text.encode()
        with self.open(name) as file:
            file.write(data)
        self._checksums[name] = zlib.crc32(data)

    def finish(self, manifest: Manifest) -> None:
        """Add the manifest, put all files in place, and remove those that only the earlier export had."""
        manifest.files = dict(self._checksums)
        self.write_text(MANIFEST_NAME, to_json(manifest))
        directory = self._stage.directory
        for name in self._temporaries:
            (directory / name).parent.mkdir(exist_ok=True)
        for name, temporary in self._temporaries.items():
            os.replace(temporary, directory / name)
        for name in self._earlier - self._temporaries.keys():
            (directory / name).unlink(missing_ok=True)


@contextlib.contextmanager
def writing_export(directory: Path) -> Iterator[ExportFolder]:
    """Provide the folder. If the export fails, a folder that was made for it is removed again."""
    is_new = not os.path.lexists(directory)
    if not is_new and not directory.is_dir():
        raise FileError(f"{directory} is a file; name a folder for the export")
    try:
        with staging(directory, f"the export into {directory}") as stage:
            yield ExportFolder(stage)
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):
                directory.rmdir()
        raise


def _earlier_files(directory: Path) -> set[str]:
    """Return the files of the export that is in the folder, after checking that none has been edited."""
    if not os.path.lexists(directory / MANIFEST_NAME):
        return set()
    try:
        listed = read_manifest(directory).files
    except FileError:
        raise FileError(
            f"{directory / MANIFEST_NAME} is not of an export that this graphsdk can replace; export to another folder"
        ) from None
    present = {name: crc for name, crc in listed.items() if _OWN_FILE.fullmatch(name) and (directory / name).is_file()}
    edited = [
        name for name, crc in present.items() if crc is not None and crc != zlib.crc32((directory / name).read_bytes())
    ]
    if edited:
        raise FileError(
            f"a new export would undo your changes to {name_some(edited)} in {directory}; "
            "export to another folder, or move those files away"
        )
    return {*present, MANIFEST_NAME}

"""The files that every export has: run.py, and the package that it and the model import."""

import re
from pathlib import Path

from graphsdk import errors
from graphsdk.formats.torch import standalone
from graphsdk.formats.torch.writer import LINE_LENGTH, RUNTIME_PACKAGE

_SCRIPT = "run.py"
_OWN_IMPORTS = re.compile(rf"(?:^from {RUNTIME_PACKAGE}\b.*\n)+", re.MULTILINE)


def runtime_files() -> dict[str, str]:
    """Return the text of each file by its path within the export."""
    sources = [*sorted(Path(standalone.__file__).parent.glob("*.py")), Path(errors.__file__)]
    files = {
        path.name if path.name == _SCRIPT else f"{RUNTIME_PACKAGE}/{path.name}": _relocated(path.read_text("utf-8"))
        for path in sources
    }
    return files | {"ruff.toml": f"line-length = {LINE_LENGTH}\n"}


def _relocated(source: str) -> str:
    """Make a module import its neighbours from the export's package, in alphabetical order."""
    source = source.replace(f"from {standalone.__name__}", f"from {RUNTIME_PACKAGE}")
    source = source.replace(f"from {errors.__name__} ", f"from {RUNTIME_PACKAGE}.errors ")
    return _OWN_IMPORTS.sub(lambda imports: "".join(sorted(imports[0].splitlines(keepends=True))), source)

"""Where dumps go, what they are called, and which stages of compilation are dumped."""

import filecmp
import functools
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from graphsdk.errors import ConfigError, FileError
from graphsdk.formats import dot
from graphsdk.formats.schema import Detail
from graphsdk.ir import Graph, Weight
from graphsdk.support import log
from graphsdk.support.files import PathLike, as_path, staging, write_atomically

FIRST_STAGE, LAST_STAGE = "PreRunBegin", "Build"
_MAX_SUFFIX_BYTES = 200

_numbers = itertools.count()


def save(graph: Graph, path: PathLike) -> Path:
    target = as_path(path)
    if target.suffix in (".onnx", ".air", ".om"):
        raise FileError(
            f"cannot save {target}: graphs are saved as text, so give the file the ending .pbtxt, or use export_onnx"
        )
    if target.suffix.lower() in (".dot", ".gv"):
        return write_atomically(target, dot.to_text(graph).encode())
    return _write(graph, Detail.FULL, target.parent, target, lambda temporary: temporary.replace(target))


def save_all(graphs: Mapping[str, Graph], directory: PathLike, replaces: str) -> list[Path]:
    """Save several graphs under these file names. None appears unless all could be written.

    The folder's other files whose names match the pattern `replaces` are then removed.
    """
    folder = as_path(directory)
    with (
        staging(folder, f"the graphs into {folder}"),
        tempfile.TemporaryDirectory(prefix=".graphsdk-", dir=folder) as draft,
    ):
        for name, graph in graphs.items():
            _write(graph, Detail.FULL, Path(draft), folder / name, functools.partial(_renamed, name))
        for path in sorted(Path(draft).iterdir(), key=lambda path: path.name in graphs):  # weights first
            path.replace(folder / path.name)
        for path in folder.iterdir():
            if re.fullmatch(replaces, path.name) and path.name not in graphs and not path.is_dir():
                path.unlink(missing_ok=True)
    return [folder / name for name in graphs]


def _renamed(name: str, temporary: Path) -> Path:
    return temporary.replace(temporary.with_name(name))


def dump_to_file(graph: Graph, suffix: str, directory: PathLike | None, detail: Detail = Detail.FULL) -> Path:
    log.configure()
    folder = _default_directory() if directory is None else as_path(directory)
    label = re.sub(r'[/\\:*?"<>|\x00-\x1f]', "_", str(suffix))
    label = label.encode(errors="replace")[:_MAX_SUFFIX_BYTES].decode(errors="ignore")
    if (rank := log.current_rank()) is not None:
        label += f"_rank{rank}"

    def publish(temporary: Path) -> Path:
        while not _claim(temporary, target := folder / f"ge_onnx_{next(_numbers):08d}_graph_0_{label}.pbtxt"):
            pass
        return target

    return _write(graph, detail, folder, f"a dump into {folder}", publish)


def is_dumped(stage: str) -> Detail | None:
    """How fully DUMP_GE_GRAPH and DUMP_GRAPH_LEVEL want this stage of compilation, if at all."""
    detail = os.environ.get("DUMP_GE_GRAPH", "").strip() or "0"
    if not detail.isdecimal():
        raise ConfigError(f"DUMP_GE_GRAPH is {detail!r}; use 1 (all), 2 (no weights), 3 (structure) or 0 (off)")
    level = os.environ.get("DUMP_GRAPH_LEVEL", "").strip() or "2"
    words = {"1": [stage], "2": [FIRST_STAGE, LAST_STAGE], "3": [LAST_STAGE], "4": [FIRST_STAGE]}
    is_chosen = any(word and word in stage for word in words.get(level, level.split("|")))
    return Detail(int(detail)) if 1 <= int(detail) <= 3 and is_chosen else None


def dump_stage(graph: Graph, stage: str) -> None:
    if detail := is_dumped(stage):
        dump_to_file(graph, stage, None, detail)


def _default_directory() -> Path:
    device = os.environ.get("DEVICE_ID", "").strip() or "0"
    if root := os.environ.get("NPU_COLLECT_PATH"):
        return Path(root, "extra-info", "graph", f"{os.getpid()}_{device}")
    if root := os.environ.get("DUMP_GRAPH_PATH"):
        return Path(root, f"pid_{os.getpid()}_deviceid_{device}")
    return Path(os.environ.get("ASCEND_WORK_PATH") or ".")


def _claim(temporary: Path, target: Path) -> bool:
    """Publish under this name unless a different file has it, even one that another process is just writing."""
    try:
        os.link(temporary, target)
    except FileExistsError:
        return target.is_file() and filecmp.cmp(temporary, target, shallow=False)
    except OSError:  # a file system without hard links
        if target.exists():
            return False
        temporary.replace(target)
    return True


def _write(graph: Graph, detail: Detail, folder: Path, what: object, publish: Callable[[Path], Path]) -> Path:
    from graphsdk.formats.pbtxt import writer  # onnx takes a second to import

    with staging(folder, what) as stage:
        values = (value for node in graph.walk() for value in node.attrs.values())
        weights = writer.WeightFile((v for v in values if isinstance(v, Weight) and detail is Detail.FULL), stage)
        with stage.open() as file:
            file.write(writer.to_text(graph, detail, weights))
        with weights.published():
            path = publish(Path(file.name))
    log.logger.info("wrote graph %s to %s", graph.name, path)
    return path

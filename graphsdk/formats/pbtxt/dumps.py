"""Where saved graphs and dumps go, what they are called, and which stages of compilation are dumped."""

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
from graphsdk.formats.pbtxt.omitted_weights import OmittedWeights
from graphsdk.formats.schema import Detail
from graphsdk.ir import Graph, Weight
from graphsdk.support import log
from graphsdk.support.files import PathLike, as_path, staging, write_atomically

FIRST_STAGE = "PreRunBegin"
LAST_STAGE = "Build"
_EVERY_STAGE = "1"
_STAGES_OF_LEVEL = {"2": [FIRST_STAGE, LAST_STAGE], "3": [LAST_STAGE], "4": [FIRST_STAGE]}  # by DUMP_GRAPH_LEVEL
_MAX_SUFFIX_BYTES = 200

_dump_numbers = itertools.count()


def save(graph: Graph, path: PathLike, *, weights: bool = True) -> Path:
    """Write a graph file, or a picture for Graphviz if the path ends in .dot or .gv."""
    target = as_path(path)
    omitted = _omitted_unless(weights)
    if target.suffix in (".onnx", ".air", ".om"):
        raise FileError(
            f"cannot save {target}: graphs are saved as text, so give the file the ending .pbtxt, or use export_onnx"
        )
    if target.suffix.lower() in (".dot", ".gv"):
        return write_atomically(target, dot.to_text(graph).encode())
    return _write(
        graph, target.parent, omitted, description=target, publish=lambda temporary: temporary.replace(target)
    )


def save_all(graphs: Mapping[str, Graph], directory: PathLike, replaces: str, *, weights: bool = True) -> list[Path]:
    """Save several graphs under these file names. None appears unless all could be written.

    The folder's other files whose names match the regular expression `replaces` are then removed.
    """
    folder = as_path(directory)
    omitted = _omitted_unless(weights)
    with (
        staging(folder, f"the graphs into {folder}"),
        tempfile.TemporaryDirectory(prefix=".graphsdk-", dir=folder) as temporary_folder,
    ):
        for name, graph in graphs.items():
            publish = functools.partial(_rename, name)
            _write(graph, Path(temporary_folder), omitted, description=folder / name, publish=publish)
        weights_first = sorted(Path(temporary_folder).iterdir(), key=lambda path: path.name in graphs)
        for path in weights_first:
            path.replace(folder / path.name)
        for path in folder.iterdir():
            if re.fullmatch(replaces, path.name) and path.name not in graphs and not path.is_dir():
                path.unlink(missing_ok=True)
    return [folder / name for name in graphs]


def _omitted_unless(weights: bool) -> OmittedWeights | None:
    if not isinstance(weights, bool):
        raise ConfigError(f"weights must be True or False; got {weights!r:.60}")
    return None if weights else OmittedWeights()


def _rename(name: str, temporary: Path) -> Path:
    return temporary.replace(temporary.with_name(name))


def dump_to_file(
    graph: Graph, suffix: str, directory: PathLike | None, detail: Detail = Detail.FULL, *, weights: bool = True
) -> Path:
    """Write a graph file with a numbered name, as GE does. It never replaces a different file."""
    log.configure()
    folder = _default_directory() if directory is None else as_path(directory)
    label = re.sub(r'[/\\:*?"<>|\x00-\x1f]', "_", str(suffix))
    label = label.encode(errors="replace")[:_MAX_SUFFIX_BYTES].decode(errors="ignore")
    rank = log.current_rank()
    if rank is not None:
        label += f"_rank{rank}"

    def publish(temporary: Path) -> Path:
        while True:
            target = folder / f"ge_onnx_{next(_dump_numbers):08d}_graph_0_{label}.pbtxt"
            if _publish_unless_taken(temporary, target):
                return target

    omitted = _omitted_unless(weights)
    return _write(graph, folder, omitted, description=f"a dump into {folder}", publish=publish, detail=detail)


def is_dumped(stage: str) -> Detail | None:
    """Return the detail in which DUMP_GE_GRAPH and DUMP_GRAPH_LEVEL want a stage of compilation, or None."""
    setting = os.environ.get("DUMP_GE_GRAPH", "").strip() or "0"
    if not setting.isdecimal():
        raise ConfigError(f"DUMP_GE_GRAPH is {setting!r}; use 1 (all), 2 (no weights), 3 (structure) or 0 (off)")
    if not Detail.FULL <= int(setting) <= Detail.STRUCTURE:
        return None
    # A level that is none of the numbers is a list of words, and chooses the stages that have one in their name.
    level = os.environ.get("DUMP_GRAPH_LEVEL", "").strip() or "2"
    words = _STAGES_OF_LEVEL.get(level, level.split("|"))
    is_chosen = level == _EVERY_STAGE or any(word and word in stage for word in words)
    return Detail(int(setting)) if is_chosen else None


def dump_stage(graph: Graph, stage: str) -> None:
    """Dump the graph at a stage of compilation, if the environment asks for that stage."""
    if detail := is_dumped(stage):
        dump_to_file(graph, stage, directory=None, detail=detail)


def _default_directory() -> Path:
    """Return the folder that GE would dump into."""
    device = os.environ.get("DEVICE_ID", "").strip() or "0"
    if root := os.environ.get("NPU_COLLECT_PATH"):
        return Path(root, "extra-info", "graph", f"{os.getpid()}_{device}")
    if root := os.environ.get("DUMP_GRAPH_PATH"):
        return Path(root, f"pid_{os.getpid()}_deviceid_{device}")
    return Path(os.environ.get("ASCEND_WORK_PATH") or ".")


def _publish_unless_taken(temporary: Path, target: Path) -> bool:
    """Give a file its final name, or return False if a different file has that name.

    A hard link does this in one step, so two processes that dump at once cannot both take the name.
    """
    try:
        os.link(temporary, target)
    except FileExistsError:
        return target.is_file() and filecmp.cmp(temporary, target, shallow=False)
    except OSError:  # The file system has no hard links.
        if target.exists():
            return False
        temporary.replace(target)
    return True


def _write(
    graph: Graph,
    folder: Path,
    omitted: OmittedWeights | None,
    *,
    description: object,
    publish: Callable[[Path], Path],
    detail: Detail = Detail.FULL,
) -> Path:
    """Write the text to a temporary file, and let `publish` give it its name. Errors call the file `description`."""
    from graphsdk.formats.pbtxt import writer  # onnx takes a second to import.

    stand_ins = {} if omitted is None else omitted.stand_ins(graph)
    weights = []  # those that may go into a weight file
    if detail is Detail.FULL and omitted is None:
        weights = [value for node in graph.walk() for value in node.attrs.values() if isinstance(value, Weight)]
    with staging(folder, description) as stage:
        weight_file = writer.WeightFile(weights, stage)
        with stage.open() as file:
            file.write(writer.to_text(graph, detail, weight_file, stand_ins))
        with weight_file.published():
            path = publish(Path(file.name))
    log.logger.info("wrote graph %s to %s", graph.name, path)
    return path

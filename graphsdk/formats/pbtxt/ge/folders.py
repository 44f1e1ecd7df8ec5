"""Finding dumps in the folders that GE leaves, and choosing the stage to read."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from graphsdk.errors import ConfigError, FileError, name_ranks, suggestion
from graphsdk.formats.pbtxt.dumps import LAST_STAGE
from graphsdk.formats.pbtxt.ge.files import DumpFile
from graphsdk.support.text import name_some

_UNDER_DUMP_GRAPH_PATH = re.compile(r"pid_\d+_deviceid_(\d+)")
_UNDER_NPU_COLLECT_PATH = re.compile(r"\d+_(\d+)")
_MAX_DEPTH = 5  # enough for a folder of servers' folders, each with extra-info/graph/<pid>_<device>


class ProcessDumps(NamedTuple):
    """The dumps of one process, in the order in which it wrote them."""

    path: Path  # their folder, or the one file that was named
    files: Sequence[DumpFile]
    device: int | None

    @property
    def last_written(self) -> int:
        return max(file.path.stat().st_mtime_ns for file in self.files)


class StageChoice(NamedTuple):
    files: dict[int, list[DumpFile]]  # by rank, one for each graph
    notes: list[str]


def find_processes(paths: Sequence[Path]) -> list[list[ProcessDumps]]:
    """Return the dumps at each path: a file, the folder of one process, or a tree of such folders.

    Files from the folder of one device count as one path, since a pattern such as */*Build.pbtxt names them singly.
    """
    found = []
    for path in paths:
        device = _device_of(path.parent)
        siblings = [other for other in dict.fromkeys(paths) if other.parent == path.parent and device is not None]
        if path.is_dir():
            found.append(_processes_under(path))
        elif len(siblings) < 2:
            found.append([ProcessDumps(path, [DumpFile.at(path)], device)])
        elif path == siblings[0]:
            found.append([ProcessDumps(path.parent, _in_order(map(DumpFile.at, siblings)), device)])
    return found


def _in_order(files: Iterable[DumpFile]) -> list[DumpFile]:
    return sorted(files, key=lambda file: file.number)


def _processes_under(path: Path) -> list[ProcessDumps]:
    processes = []
    for name, inner_names, file_names in os.walk(path, onerror=_refuse_unreadable, followlinks=True):
        folder = Path(name)
        inner_names[:] = sorted(inner_names) if len(folder.relative_to(path).parts) < _MAX_DEPTH else []
        candidates = [DumpFile.at(folder / file_name) for file_name in sorted(file_names)]
        if files := [file for file in candidates if file.stage is not None and file.path.is_file()]:
            processes.append(ProcessDumps(folder, _in_order(files), _device_of(folder)))
    if not processes:
        raise FileError(
            f"{path} is a folder with no ge_onnx_*.pbtxt in it. GE writes those if DUMP_GE_GRAPH=1 is set and "
            "DUMP_GRAPH_FORMAT is unset or includes onnx; for files with other names, name one for each rank"
        )
    return processes


def _refuse_unreadable(error: OSError) -> None:
    raise FileError(f"cannot read the folder {error.filename}: {error.strerror}")


def _device_of(folder: Path) -> int | None:
    folder = Path(os.path.abspath(folder))
    form = _UNDER_NPU_COLLECT_PATH if folder.parent.name == "graph" else _UNDER_DUMP_GRAPH_PATH
    match = form.fullmatch(folder.name)
    return int(match[1]) if match else None


def choose_stage(processes: Mapping[int, ProcessDumps], wanted: str | None) -> StageChoice:
    """Return each rank's dumps of the wanted stage, or else of the latest that all ranks have."""
    stages_of = {rank: _stages(process.files) for rank, process in processes.items()}
    every_stage = _stages(file for process in processes.values() for file in process.files)
    common = [stage for stage in every_stage if all(stage in stages for stages in stages_of.values())]
    if wanted is None and not common and all(len(process.files) == 1 for process in processes.values()):
        note = f"the files' names have different stages or suffixes: {name_some(every_stage)}"
        files = {rank: list(process.files) for rank, process in processes.items()}
        return StageChoice(files, [note] if len(every_stage) > 1 else [])
    if wanted is None and not common:
        raise FileError(
            f"no stage was dumped by all ranks, only {name_some(every_stage)} by some; name one file for each rank"
        )
    if wanted is not None and wanted not in common:
        lacking = name_ranks(rank for rank, stages in stages_of.items() if wanted not in stages)
        raise ConfigError(
            f"--stage {wanted}: there is no such dump for {lacking}{suggestion(wanted, common)}; "
            f"the stages that all ranks have are: {name_some(common) or 'none'}"
        )

    def merit(stage: str) -> tuple[int, bool, int]:
        # A rank that stopped while it compiled a graph has only the early stages of that graph.
        graph_ids = [{file.graph_id for file in own.files if file.stage == stage} for own in processes.values()]
        return sum(map(len, graph_ids)), stage == LAST_STAGE, common.index(stage)

    stage = wanted or max(common, key=merit)
    note = f"these are the dumps of the stage {stage}"
    if others := [other for other in common if other != stage]:
        note += f"; --stage can choose {name_some(others)}"
    files = {rank: [file for file in process.files if file.stage == stage] for rank, process in processes.items()}
    chosen_ids = {file.graph_id for own in files.values() for file in own}
    other_ids = sorted({file.graph_id for own in processes.values() for file in own.files} - chosen_ids)
    left_out = f"these graphs have no dump of that stage, and are left out: {name_some(list(map(str, other_ids)))}"
    return StageChoice(files, [note, left_out] if other_ids else [note])


def _stages(files: Iterable[DumpFile]) -> list[str]:
    return list(dict.fromkeys(file.stage for file in files if file.stage is not None))

"""Reading a rank table: which of HCCL's dialects it is in, and what is wrong with it."""

import dataclasses
import os
from pathlib import Path
from typing import NamedTuple

from graphsdk.errors import ConfigError, FileError
from graphsdk.support import log
from graphsdk.support.files import PathLike, read_bytes
from graphsdk.topology import document
from graphsdk.topology.fields import Field, Problems
from graphsdk.topology.legacy import CloudReader, LabReader
from graphsdk.topology.rank_list import RankListReader
from graphsdk.topology.reader import Reader
from graphsdk.topology.server_list import ServerListReader
from graphsdk.topology.table import RankTable

MAX_TABLE_BYTES = 32 << 20
_SHOWN_ERRORS = 30


class _Dialect(NamedTuple):
    list_key: str
    reader: type[Reader]
    chips: tuple[str, ...]


_DIALECTS = {
    "1.0": _Dialect("server_list", ServerListReader, ("910", "300I Duo", "A2", "A3")),
    "1.2": _Dialect("server_list", ServerListReader, ("A3",)),
    "2.0": _Dialect("rank_list", RankListReader, ("A5",)),
    "legacy cloud": _Dialect("group_list", CloudReader, ("910",)),
    "legacy lab": _Dialect("group_list", LabReader, ("910",)),
}
_NUMBERED_VERSIONS = ("1.0", "1.2", "2.0")

_OTHER_KINDS = {
    "server_group_list": "a ClusterD global table",
    "prefill_device_list": "a vllm-ascend prefill/decode table",
    "decode_device_list": "a vllm-ascend prefill/decode table",
    "peer_list": "the driver's topology file",
}


@dataclasses.dataclass
class TableReport(Problems):
    table: RankTable | None = None  # None if there are errors
    version: str | None = None
    chips: list[str] = dataclasses.field(default_factory=list)  # those whose own rules the table keeps


def inspect_table(path: PathLike, chip: str | None = None) -> TableReport:
    """Everything that is wrong with a table. With `chip`, the rules that only this chip has count too."""
    report = TableReport()
    try:
        root = document.parse(read_bytes(path, "rank table", MAX_TABLE_BYTES), report)
    except FileError as error:
        report.errors.append(str(error))
        return report
    if root is not None and _is_finished_table(root):
        report.version = _find_version(root)
        if report.version is not None:
            _read(root, report.version, chip, Path(path), report)
    # A field that is read twice has its fault recorded twice.
    report.errors = list(dict.fromkeys(report.errors))
    report.warnings = list(dict.fromkeys(report.warnings))
    return report


def read_table(path: PathLike) -> RankTable:
    report = inspect_table(path)
    if report.table is None:
        shown = report.errors[:_SHOWN_ERRORS]
        if len(report.errors) > _SHOWN_ERRORS:
            shown.append("...")
        if len(shown) == 1 and str(path) in shown[0]:
            raise ConfigError(shown[0])
        raise ConfigError("\n  ".join([f"the rank table {path} cannot be used:", *shown]))
    for warning in report.warnings:
        log.logger.warning("%s: %s", path, warning)
    for note in report.notes:
        log.logger.info("%s: %s", path, note)
    return report.table


def choose_table(path: PathLike | None, nproc: int | None) -> RankTable:
    """The world that a caller means: a table, a number of ranks, or else RANK_TABLE_FILE."""
    if path is not None and nproc is not None:
        raise ConfigError("pass a rank table or a number of ranks, not both")
    if nproc is not None:
        return RankTable.of_size(nproc)
    if path is None and not (path := os.environ.get("RANK_TABLE_FILE")):
        raise ConfigError(
            "say which ranks: pass --rank-table FILE or --nproc N (rank_table= or nproc=), or set RANK_TABLE_FILE"
        )
    return read_table(path)


def _is_finished_table(root: Field) -> bool:
    """Whether this is a table for HCCL that its writer is done with. If not, that is recorded as an error."""
    for key, kind in _OTHER_KINDS.items():
        if root[key]:
            root.error(f"this is {kind}, which HCCL does not read; use the job's HCCL rank table")
            return False
    status = root["status"]
    if status.value == "initializing":
        status.error('the scheduler is still writing the table; try again when it says "completed"')
        return False
    if status and str(status.value).strip().lower() != "completed":
        status.error(status.set_to("completed"))
        return False
    if not any(root[dialect.list_key] for dialect in _DIALECTS.values()):
        root["server_list"].error("a rank table has one (or a rank_list or group_list); is it the right file?")
        return False
    return True


def _find_version(root: Field) -> str | None:
    """The key in _DIALECTS of the table's dialect, or None after an error."""
    field, fitting = root["version"], _version_by_contents(root)
    if not field and fitting not in _NUMBERED_VERSIONS:
        root.optional("version")
        root.optional("deploy_mode")
        return fitting

    version = fitting
    if field:
        version = str(float(field.value)) if field.value in (1, 2) else str(field.value)
    remedy = field.set_to(fitting) if fitting in _NUMBERED_VERSIONS else "leave the field out"
    if version == "1.1":
        field.error('that version mixes CPU and NPU ranks; graphsdk reads "1.0", "1.2", "2.0" and the legacy tables')
        return None
    if version not in _NUMBERED_VERSIONS:
        field.error(f'graphsdk reads "1.0", "1.2", "2.0" and the legacy tables, which have no version; {remedy}')
        return None
    list_key = _DIALECTS[version].list_key
    if not root[list_key]:
        field.error(f"that version has a {list_key}, but this table has a {_DIALECTS[fitting].list_key}; {remedy}")
        return None

    if not field:
        field.warn(f"HCCL takes a table without it for a legacy one; {remedy}")
    elif version == "1.0" and root["super_pod_list"].value:
        field.warn(f"only version 1.2 has a super_pod_list; {field.set_to('1.2')}")
    elif field.value != version:
        field.warn(f"HCCL wants a string here; {field.set_to(version)}")
    return version


def _version_by_contents(root: Field) -> str:
    if root["group_list"]:
        return "legacy lab" if root["deploy_mode"] else "legacy cloud"
    if root["rank_list"]:
        return "2.0"
    return "1.2" if root["super_pod_list"].value else "1.0"


def _read(root: Field, version: str, chip: str | None, path: Path, report: TableReport) -> None:
    dialect = _DIALECTS[version]
    status = root.optional("status") if version == "2.0" else root["status"]
    if status.value != "completed" and (status or version != "2.0"):
        status.warn(status.set_to("completed"))
    if chip is not None and chip not in dialect.chips:
        versions = " or ".join(name for name, other in _DIALECTS.items() if chip in other.chips)
        report.warnings.append(f"the chip {chip} takes no table of version {version}; use one of version {versions}")

    reader = dialect.reader(root, [chip] if chip in dialect.chips else dialect.chips)
    reader.read()
    reader.check_rank_ids()
    if not report.errors:
        reader.check_layout()
        report.table = RankTable(reader.cards_by_rank(), reader.host_ips, path.absolute())
    report.chips = reader.chips_that_take_it()
    if path.is_file() and path.suffix != ".json":
        report.warnings.append("GE wants the file's name to end in .json; rename it")

"""Reading a rank table: finding out which of HCCL's formats (dialects) it is in, and what is wrong with it."""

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
    list_key: str  # the top-level key under which the cards are listed
    reader: type[Reader]
    chips: tuple[str, ...]  # the chips whose HCCL reads this dialect


_DIALECTS = {
    "1.0": _Dialect("server_list", ServerListReader, ("910", "300I Duo", "A2", "A3")),
    "1.2": _Dialect("server_list", ServerListReader, ("A3",)),
    "2.0": _Dialect("rank_list", RankListReader, ("A5",)),
    "legacy cloud": _Dialect("group_list", CloudReader, ("910",)),
    "legacy lab": _Dialect("group_list", LabReader, ("910",)),
}
_NUMBERED_VERSIONS = ("1.0", "1.2", "2.0")

# Files that are easily mistaken for a rank table, by a key that only they have.
_OTHER_KINDS = {
    "server_group_list": "a ClusterD global table",
    "prefill_device_list": "a vllm-ascend prefill/decode table",
    "decode_device_list": "a vllm-ascend prefill/decode table",
    "peer_list": "the driver's topology file",
}


@dataclasses.dataclass
class TableReport(Problems):
    """The problems of a rank table, and what could be read from it."""

    table: RankTable | None = None  # None if there are errors
    version: str | None = None
    chips: list[str] = dataclasses.field(default_factory=list)  # the chips whose own rules the table follows


def inspect_table(path: PathLike, chip: str | None = None) -> TableReport:
    """Report everything that is wrong with a table. If `chip` is given, its own rules are applied too."""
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
    """Return the table in a file and log its warnings, or raise a ConfigError that lists its errors."""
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
    """Return the table at `path`, or one of `nproc` ranks, or else the one that RANK_TABLE_FILE names."""
    if path is not None and nproc is not None:
        raise ConfigError("pass a rank table or a number of ranks, not both")
    if nproc is not None:
        return RankTable.of_size(nproc)
    if path is not None:
        return read_table(path)
    path = os.environ.get("RANK_TABLE_FILE")
    if not path:
        raise ConfigError(
            "say which ranks: pass --rank-table FILE or --nproc N (rank_table= or nproc=), or set RANK_TABLE_FILE"
        )
    return read_table(path)


def _is_finished_table(root: Field) -> bool:
    """Return whether this is a rank table for HCCL, and a completed one. If it is not, record an error."""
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
        root["server_list"].error("a rank table has this list, or a rank_list or group_list; is it the right file?")
        return False
    return True


def _find_version(root: Field) -> str | None:
    """Return the table's version as a key of _DIALECTS, or record an error and return None."""
    field = root["version"]
    inferred = _version_by_contents(root)
    if not field and inferred not in _NUMBERED_VERSIONS:
        # This is a legacy table, which has no version. Reading these two fields warns if they are null.
        root.optional("version")
        root.optional("deploy_mode")
        return inferred

    if not field:
        version = inferred
    elif field.value in (1, 2):  # The number 1 stands for "1.0".
        version = str(float(field.value))
    else:
        version = str(field.value)
    remedy = field.set_to(inferred) if inferred in _NUMBERED_VERSIONS else "leave the field out"
    if version == "1.1":
        field.error('that version mixes CPU and NPU ranks; graphsdk reads "1.0", "1.2", "2.0" and the legacy tables')
        return None
    if version not in _NUMBERED_VERSIONS:
        field.error(f'graphsdk reads "1.0", "1.2", "2.0" and the legacy tables, which have no version; {remedy}')
        return None
    list_key = _DIALECTS[version].list_key
    if not root[list_key]:
        field.error(f"that version has a {list_key}, but this table has a {_DIALECTS[inferred].list_key}; {remedy}")
        return None

    if not field:
        field.warn(f"HCCL takes a table without it for a legacy one; {remedy}")
    elif version == "1.0" and root["super_pod_list"].value:
        field.warn(f"only version 1.2 has a super_pod_list; {field.set_to('1.2')}")
    elif field.value != version:
        field.warn(f"HCCL wants a string here; {field.set_to(version)}")
    return version


def _version_by_contents(root: Field) -> str:
    """Return the version that the table's lists suggest, whatever its version field says."""
    if root["group_list"]:
        return "legacy lab" if root["deploy_mode"] else "legacy cloud"
    if root["rank_list"]:
        return "2.0"
    return "1.2" if root["super_pod_list"].value else "1.0"


def _read(root: Field, version: str, chip: str | None, path: Path, report: TableReport) -> None:
    """Check the table with its dialect's reader, and fill in the report."""
    dialect = _DIALECTS[version]
    is_status_optional = version == "2.0"
    status = root.optional("status") if is_status_optional else root["status"]
    is_rightly_absent = is_status_optional and not status
    if status.value != "completed" and not is_rightly_absent:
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

"""Running a user's script once for each rank."""

import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from graphsdk.errors import FileError, GraphSDKError, PeerError
from graphsdk.runtime.launch.job import Job, describe_error
from graphsdk.support.channel import Channel
from graphsdk.topology import RankTable
from graphsdk.topology.place import Timeouts


def launch(table: RankTable, local: bool, server_id: str | None, script: Path, arguments: Sequence[str]) -> None:
    """Return when every rank has ended well; raise the first failure otherwise."""
    if not script.is_file():
        raise FileError(f"there is no script {script}; give the path of a Python file")
    job = Job(table, local, server_id, Timeouts.choose(None), f"{__name__}:run_script", [str(script), *arguments])
    try:
        job.wait()
    finally:
        job.stop()


def run_script(launcher: Channel, script: str, *arguments: str) -> None:
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as exit:
        if exit.code not in (None, 0):  # Said now, since Python takes longer to end than the others take to complain.
            how = f"with status {exit.code}" if isinstance(exit.code, int) else f"with the message: {exit.code}"
            launcher.try_send(describe_error(exit, f"rank {os.environ['RANK_ID']} exited {how}"))
            sys.exit(1)
    except BaseException as error:
        launcher.try_send(describe_error(error, _report(error, script)))
        sys.exit(1)


def _report(error: BaseException, script: str) -> str:
    rank = f"rank {os.environ['RANK_ID']}"
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename != script:
        frames = frames.tb_next
    if not isinstance(error, GraphSDKError):  # The fault is in the user's code, so its traceback is what helps.
        summary = traceback.format_exception_only(error)[-1].strip()
        return f"{rank} failed: {summary}\n{''.join(traceback.format_exception(type(error), error, frames))}".rstrip()
    text = str(error) if isinstance(error, PeerError) or str(error).startswith(rank) else f"{rank}: {error}"
    return text if frames is None else f"{text}\n  raised in {rank} from {script}:{frames.tb_lineno}"

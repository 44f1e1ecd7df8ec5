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
    """Run the script on each rank, and return when all have ended. Raise the first failure."""
    check_is_script(script)
    timeouts = Timeouts.choose(None)
    job = Job(table, run_script, [str(script), *arguments], local=local, server_id=server_id, timeouts=timeouts)
    job.start()
    try:
        job.wait()
    finally:
        job.stop()


def check_is_script(script: Path) -> None:
    if not script.is_file():
        raise FileError(f"there is no script {script}; give the path of a Python file")


def run_as_main(script: str, arguments: Sequence[str]) -> None:
    """Run a script as `python script` would."""
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(script, run_name="__main__")


def run_script(launcher: Channel, script: str, *arguments: str) -> None:
    """Run the script in this rank, and report a failure to the launcher."""
    try:
        run_as_main(script, arguments)
    except SystemExit as exit:
        if exit.code not in (None, 0):
            # Report this now. Python takes so long to exit that the other ranks' errors would arrive first.
            how = f"with status {exit.code}" if isinstance(exit.code, int) else f"with the message: {exit.code}"
            launcher.try_send(describe_error(exit, f"rank {os.environ['RANK_ID']} exited {how}"))
            sys.exit(1)
    except BaseException as error:
        launcher.try_send(describe_error(error, _describe_failure(error, script)))
        sys.exit(1)


def _describe_failure(error: BaseException, script: str) -> str:
    """Return the text for an error that the script raised, without the frames that lead into the script."""
    rank = f"rank {os.environ['RANK_ID']}"
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename != script:
        frames = frames.tb_next
    if not isinstance(error, GraphSDKError):  # The fault is in the user's code, so its traceback is what helps.
        summary = traceback.format_exception_only(error)[-1].strip()
        details = "".join(traceback.format_exception(type(error), error, frames))
        return f"{rank} failed: {summary}\n{details}".rstrip()
    names_a_rank = isinstance(error, PeerError) or str(error).startswith(rank)
    text = str(error) if names_a_rank else f"{rank}: {error}"
    if frames is None:
        return text
    return f"{text}\n  raised in {rank} from {script}:{frames.tb_lineno}"

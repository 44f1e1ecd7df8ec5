"""Starting the recorded ranks, and what each runs first in its own process."""

import functools
import os
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphsdk.formats.torch.distributed.messages import RecordingSettings
from graphsdk.runtime.launch.job import TORCH_PRELOAD, Job
from graphsdk.runtime.launch.script import run_as_main
from graphsdk.support.channel import Channel
from graphsdk.topology import RankTable
from graphsdk.topology.place import Timeouts

# It imports torch, which the launcher does not need.
_RANK_MODULE = "graphsdk.formats.torch.distributed.rank"
_SHOW_WARNING = warnings.showwarning  # The command replaces it with its own.
Variables = Sequence[Mapping[str, str]]  # for each rank


def start_ranks(table: RankTable, entry: Callable[..., None], settings: RecordingSettings, *arguments: Any) -> Job:
    """Start all ranks of a table on this machine. Each calls one of the two entries below."""
    job_arguments = [settings, _torchrun_variables(table), *arguments]
    timeouts = Timeouts.choose(max(settings.deadline - time.monotonic(), 1))
    return Job(
        table,
        entry,
        job_arguments,
        local=True,
        server_id=None,
        timeouts=timeouts,
        forks_caller=True,
    ).start([TORCH_PRELOAD, _RANK_MODULE])


def _torchrun_variables(table: RankTable) -> Variables:
    """Return the variables that torchrun would set on each rank of a table. Nothing listens at the master's address."""
    ranks_by_server = [table.ranks_on(server) for server in table.servers]
    variables = {
        rank: {
            "RANK": rank,
            "ROLE_RANK": rank,
            "LOCAL_RANK": local_rank,
            "GROUP_RANK": server_number,
            "WORLD_SIZE": table.world_size,
            "ROLE_WORLD_SIZE": table.world_size,
            "LOCAL_WORLD_SIZE": len(ranks),
            "GROUP_WORLD_SIZE": len(ranks_by_server),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": 29500,
            "TORCHELASTIC_RUN_ID": "none",
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
        }
        for server_number, ranks in enumerate(ranks_by_server)
        for local_rank, rank in enumerate(ranks)
    }
    return [{name: str(value) for name, value in variables[rank].items()} for rank in range(table.world_size)]


def enter_script(
    launcher: Channel, settings: RecordingSettings, variables: Variables, script: str, arguments: Sequence[str]
) -> None:
    from graphsdk.formats.torch.distributed.rank import RecordedRank

    os.environ.update(variables[int(os.environ["RANK_ID"])])
    # Standard output is for the findings. Whole lines are written, so that the output of ranks does not mix.
    os.dup2(2, 1)
    sys.stdout, sys.stderr = (open(own, "w", buffering=1, errors="backslashreplace", closefd=False) for own in (1, 2))  # noqa: SIM115
    warnings.showwarning = _SHOW_WARNING
    RecordedRank(launcher, settings, is_script=True).run_script(functools.partial(run_as_main, script, arguments))


def enter_function(
    launcher: Channel, settings: RecordingSettings, variables: Variables, build: Callable[[], Any]
) -> None:
    from graphsdk.formats.torch.distributed.rank import RecordedRank

    os.environ.update(variables[int(os.environ["RANK_ID"])])
    RecordedRank(launcher, settings, is_script=False).run_build(build)

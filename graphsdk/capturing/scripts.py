"""Checking a torch.distributed script, by running it."""

import time
from collections.abc import Sequence
from pathlib import Path

from graphsdk.capturing import notes
from graphsdk.capturing.conductor import Conductor, RankGraph
from graphsdk.capturing.endings import errors_of
from graphsdk.capturing.entries import enter_script, start_ranks
from graphsdk.capturing.numbers import check_numbers
from graphsdk.checker.outcome import CheckOutcome
from graphsdk.formats.torch.distributed.messages import RecordingSettings
from graphsdk.ir.graph import Graph
from graphsdk.runtime.launch.script import check_is_script
from graphsdk.topology import RankTable

MAX_COLLECTIVES = 10_000
MAX_SECONDS = 300


def check_script(
    table: RankTable,
    script: Path,
    arguments: Sequence[str] = (),
    *,
    shapes_only: bool = False,
    wants_graphs: bool = False,
    max_collectives: int = MAX_COLLECTIVES,
    max_seconds: float = MAX_SECONDS,
) -> tuple[CheckOutcome, list[Graph]]:
    """Run a script on each rank of a table, all on this machine. Return what was found, and the graphs if wanted."""
    check_is_script(script)
    settings = RecordingSettings(shapes_only, wants_graphs, max_collectives, deadline=time.monotonic() + max_seconds)
    job = start_ranks(table, enter_script, settings, str(script), arguments)
    ranks: list[RankGraph] = []
    try:
        conductor = Conductor(job, settings, goes_on_after_hang=False)
        conductor.run()
        findings = errors_of(conductor)
        # As in `check`, numbers are looked at only once the communication fits.
        checks_numbers = not findings and conductor.has_all_ranks and table.world_size > 1
        if checks_numbers or (wants_graphs and conductor.has_all_ranks):
            ranks = conductor.graphs(with_unmatched_calls=bool(findings))
    finally:
        job.stop()
    if checks_numbers:
        findings = check_numbers(ranks)
    remarks = notes.on_progress(conductor, max_collectives, max_seconds)
    if checks_numbers:
        remarks += notes.on_graphs(ranks, shapes_only=shapes_only)
    if not findings:
        remarks.append(notes.WHAT_A_PASS_COVERS)
    return CheckOutcome(table.world_size, findings, remarks), [rank.graph for rank in ranks]

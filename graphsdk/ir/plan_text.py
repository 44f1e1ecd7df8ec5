"""How a Program shows its plan, as text and in a notebook."""

import collections
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from graphsdk.ir.plan import ShardPlan
from graphsdk.ir.plan_tables.collectives import PlannedCollective, collective_rows, collective_table
from graphsdk.ir.plan_tables.memory import memory_table
from graphsdk.ir.plan_tables.table import Table
from graphsdk.ir.plan_tables.weights import Holders, WeightRow, weight_rows, weight_table, weights_by_rank
from graphsdk.support import notebook
from graphsdk.support.text import format_table

if TYPE_CHECKING:
    from graphsdk.ir.graph import Graph

_MAX_OPEN_ROWS = 20  # In a notebook, a longer table starts closed.
_MAX_COLUMN_WIDTH = 76  # The folded names of a transformer's weights and their state fit in this.


class _StageRows(NamedTuple):
    """The rows of one stage of the pipeline, not yet folded."""

    number: int
    first_rank: int
    weights: list[WeightRow]
    collectives: list[PlannedCollective]

    def likeness(self) -> collections.Counter[Hashable]:
        """Return what is equal for stages that differ only in the numbers in their names."""
        rows: list[WeightRow | PlannedCollective] = [*self.weights, *self.collectives]
        return collections.Counter(row.likeness for row in rows)


def plan_text(plan: ShardPlan, graphs: Sequence["Graph"]) -> str:
    """Return the plan as a Program with these graphs prints it."""
    title = f"{graphs[0].name} on {len(graphs)} ranks{settings_text(plan.keywords)}"
    tables = [format_table(table.title, table.rows, max_width=_MAX_COLUMN_WIDTH) for table in _tables(plan, graphs)]
    return "\n".join([title, *tables, *_notes(graphs[0])])


def plan_html(plan: ShardPlan, graphs: Sequence["Graph"]) -> str:
    """Return the plan as a notebook shows it."""
    parts = []
    if plan.keywords:
        parts.append(notebook.paragraph(f"split{settings_text(plan.keywords)}"))
    elif len(plan.mesh) > 1:
        parts.append(notebook.paragraph("mesh: " + ", ".join(f"{axis}={size}" for axis, size in plan.mesh.items())))
    for table in _tables(plan, graphs):
        content = notebook.table(table.columns, table.rows)
        if len(table.rows) > _MAX_OPEN_ROWS:
            parts.append(notebook.collapsed(f"{table.title} ({len(table.rows)})", content))
        elif table.rows:
            parts += [notebook.heading(table.title), content]
    return "".join([*parts, *map(notebook.paragraph, _notes(graphs[0]))])


def settings_text(keywords: Mapping[str, object] | None) -> str:
    """Return the end of a title, such as ", with tp=2, dp=4". It is empty if there are no keywords."""
    settings = ", ".join(f"{name}={value!r}" for name, value in (keywords or {}).items())
    return f", with {settings}" if settings else ""


def _tables(plan: ShardPlan, graphs: Sequence["Graph"]) -> list[Table]:
    stages = []
    all_weights: dict[str, Holders] = {}
    stage_size = len(graphs) // len(plan.reasons)
    for number, reasons in enumerate(plan.reasons):
        first = number * stage_size
        weights = weights_by_rank(graphs[first : first + stage_size])
        all_weights |= weights
        stages.append(
            _StageRows(number, first, weight_rows(plan, weights, first), collective_rows(graphs[first], reasons))
        )
    tables = []
    for _, alike in itertools.groupby(stages, key=_StageRows.likeness):
        tables += _stage_tables(list(alike), is_pipeline=len(stages) > 1)
    return [*tables, memory_table(plan, graphs, all_weights)]


def _stage_tables(alike: Sequence[_StageRows], *, is_pipeline: bool) -> list[Table]:
    """Return the tables of consecutive stages that are alike: the weights of all, and the collectives of the first."""
    first = alike[0]
    if len(alike) == 1:
        of_stage = f" of stage {first.number}" if is_pipeline else ""
        weights_title = f"weights{of_stage}"
        collectives_title = f"collectives{of_stage}, with what rank {first.first_rank} brings"
    else:
        of_stages = f"of stages {first.number}-{alike[-1].number}"
        weights_title = f"weights {of_stages} together"
        collectives_title = f"collectives of each {of_stages}, with what rank {first.first_rank} brings"
    return [
        weight_table(weights_title, (row for stage in alike for row in stage.weights)),
        collective_table(collectives_title, first.collectives),
    ]


def _notes(graph: "Graph") -> list[str]:
    return [
        f"not split: what depends on the input {node.name!r}, whose rank is unknown; give it a shape"
        for node in graph.inputs
        if node.type.shape is None
    ]

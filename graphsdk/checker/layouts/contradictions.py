"""Diagnoses of a `layout=` that the graphs contradict."""

from graphsdk.analysis.layouts import evidence
from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.analysis.layouts.facts import Facts
from graphsdk.analysis.layouts.mistakes import Mistake
from graphsdk.analysis.layouts.sources import declared_layout
from graphsdk.checker.findings import REMEDIES
from graphsdk.checker.layouts.explanation import Diagnosis, why_partial, why_replicated, why_split
from graphsdk.ir.layout import REPLICATED, Layout


def diagnose_contradiction(mistake: Mistake, facts: Facts) -> Diagnosis:
    at, declared = mistake.at, mistake.other
    assert declared is not None
    claim = f"is declared to be {declared_layout(declared.node, facts.axis)} over {facts.axis.name!r}"
    if at is mistake.operand:
        message = f"{at.name!r} {claim}, but the ranks' {'values' if at.has_one_shape else 'shapes'} differ"
        lines = [f"the ranks hold {', '.join(dict.fromkeys(str(value.type) for value in at.values))}"]
    elif at is declared:
        output = at.name if at.output_index is None else facts.graphs[0].output_names[at.output_index]
        message = f"the output {output!r} {claim}, but it is {mistake.layout}"
        lines = _why(mistake.operand, mistake.layout, facts)
    else:
        message = f"{declared.name!r} {claim}, but {at.name} needs it to be {mistake.layout}"
        lines = []
        for other in (own for own in at.operands().values() if own is not mistake.operand):
            layout = REPLICATED if REPLICATED in facts.possible[other] else evidence.likeliest_split(other, facts)
            lines += _why(other, layout, facts) if layout else []
        lines = [*lines[:2], f"the declaration is that of {declared.label}"]
    return Diagnosis("layout-contradicted", message, lines, REMEDIES["layout-contradicted"], blamed=at, cause=at)


def _why(joint: JointValue, layout: Layout, facts: Facts) -> list[str]:
    if layout.is_partial:
        return why_partial(joint, facts)
    return why_split(joint, layout, facts) if layout.is_split else [why_replicated(joint, facts)]

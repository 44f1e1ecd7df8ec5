"""Findings in the words of torch.distributed. The checker's own speak of builders and Hcom operators."""

import dataclasses
import re

from graphsdk.checker import findings
from graphsdk.checker.findings import Finding
from graphsdk.errors import name_ranks
from graphsdk.formats.torch.distributed.messages import RecordedGroup
from graphsdk.ir.node import WORLD_GROUP

# Only a recording gives these. docs/scripts.md has an example of each.
OWN_REMEDIES = {
    "rank-raised": "mend that error; its traceback is on standard error",
    "read-before-wait": "call wait() on the work first",
    "write-before-wait": "call wait() on the work first, or give the collective a clone",
    "strided-view": "pass a contiguous tensor, such as x.contiguous(), and copy any result back",
    "needs-data": "check the script without --shapes-only, on a smaller model",
}
REMEDIES = OWN_REMEDIES | {
    "shape-mismatch": "give the tensor the same shape on every rank, or pad it to the largest",
    "dtype-mismatch": "convert the tensor to one dtype on every rank",
    "root-mismatch": "name the same src or dst on every rank",
    "tag-mismatch": "give the send and its receive the same tag",
    "count-mismatch": "make what each rank expects from another equal what that one sends; exchange the sizes first",
    "missing-collective": "call it on every rank of the group, or use a group without the others",
    "unmatched-send": "receive it on the destination, or remove the send",
    "unmatched-receive": "send it from the source, or remove the receive",
    "wait-cycle": (
        "call collectives in one order on every rank; in an exchange, let one side receive first, or use "
        "batch_isend_irecv"
    ),
    "group-mismatch": "call new_group for every group on every rank, in one order, whether or not the rank is in it",
    "unsummed-gradient": (
        "all-reduce its gradient over those ranks before the update, or the gradient of a later layer's input if that "
        "layer is split"
    ),
    "dropout-differs": "give the ranks that hold one value the same seed for this dropout",
    "dropout-repeats": "add the data-parallel rank to the seed, once the weights are made",
}
FOR_LOOP = "let every rank go round the loop equally often, or have the ranks agree on when to leave it"
FOR_BRANCH_OR_LOOP = (
    "take the collective out of any branch that only some ranks take, and let no rank leave the loop before the others"
)
_TERMS = {
    f"'{WORLD_GROUP}'": "the default group",
    "use HcomReduceScatter in": "use reduce_scatter_tensor in",
    "root_rank ": "rank ",
}


def name_group(group: RecordedGroup) -> str:
    return "the default group" if group.name == WORLD_GROUP else f"{group.name!r} ({name_ranks(group.ranks)})"


def in_torch_terms(found: Finding) -> Finding:
    """Return a finding with the remedy for a script, unless it has one that names the nodes to change."""
    has_general_remedy = found.remedy == findings.REMEDIES.get(found.code) or found.code.startswith("dropout")
    remedy = REMEDIES.get(found.code, found.remedy) if has_general_remedy else found.remedy
    return dataclasses.replace(
        found,
        message=_translated(found.message),
        places=list(map(_translated, found.places)),
        evidence=list(map(_translated, found.evidence)),
        remedy=_translated(remedy),
    )


def _translated(text: str) -> str:
    return re.sub("|".join(map(re.escape, _TERMS)), lambda match: _TERMS[match[0]], text)

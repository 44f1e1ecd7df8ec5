"""Silencing a warning at the nodes where it is not a mistake."""

import contextlib

from graphsdk.builder import scopes, with_provenance
from graphsdk.checker.findings import IGNORABLE, REMEDIES, LocatedFinding
from graphsdk.errors import GraphError, suggestion


def ignore_findings(*codes: str) -> contextlib.AbstractContextManager[None]:
    """Silence some of the checker's warnings at every node made inside the `with` block.

    The mark stays with the nodes when the graph is saved, inlined or transformed. Errors cannot be silenced.

    Args:
        codes: The codes of the warnings, such as "split-dimension" for a norm that is meant to be each rank's own.

    Returns:
        A context manager. Scopes can nest, and their codes add up.

    Raises:
        GraphError: No code is given, or one is not that of a warning that `check` gives.
    """
    if not codes:
        raise GraphError("ignore_findings needs the code of a warning, such as 'split-dimension'")
    for code in codes:
        if not isinstance(code, str):
            raise GraphError(f"ignore_findings takes each code as an argument of its own; got {code!r:.60}")
        if code in REMEDIES and code not in IGNORABLE:
            raise GraphError(f"ignore_findings: {code!r} is an error, which cannot be silenced; {REMEDIES[code]}")
        if code not in IGNORABLE:
            hint = suggestion(code, IGNORABLE) or "; docs/checks.md lists the codes"
            raise GraphError(f"ignore_findings: check has no warning {code!r:.60}{hint}")
    outer = scopes.current.get().provenance.ignored_findings
    return with_provenance(ignored_findings=tuple(sorted({*outer, *codes})))


def is_ignored(located: LocatedFinding) -> bool:
    code = located.finding.code
    return code in IGNORABLE and any(code in node.provenance.ignored_findings for node in located.nodes)

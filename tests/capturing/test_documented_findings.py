"""The examples in docs/scripts.md give the findings that they stand for."""

import re

import pytest
from checked_scripts import check, only_finding
from support import ROOT

from graphsdk.capturing.wording import OWN_REMEDIES

EXAMPLES = dict(
    re.findall(r"^\| `([a-z][a-z-]+)` \| .* \| `(.*)` \|$", (ROOT / "docs" / "scripts.md").read_text(), re.M)
)


@pytest.mark.parametrize("code", sorted(EXAMPLES.keys() | OWN_REMEDIES.keys()))
def test_an_example_gives_its_finding(code):
    only_finding(check(EXAMPLES[code], shapes_only=code == "needs-data"), code)

"""Writing a small torch.distributed script, and checking it."""

import textwrap
from pathlib import Path

from graphsdk.capturing import check_script
from graphsdk.topology import RankTable

IMPORTS = """\
import os, sys, time
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
"""
SET_UP = """\
dist.init_process_group({backend!r})
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)
x = torch.randn(4, 6)
"""


def write(body, backend="gloo"):
    """With no backend, the body sets torch.distributed up by itself."""
    path = Path("train.py")
    path.write_text(IMPORTS + (SET_UP.format(backend=backend) if backend else "") + textwrap.dedent(body))
    return path


def check(body, nproc=2, backend="gloo", **options):
    return check_file(write(body, backend), nproc, **options)


def check_file(path, nproc, *arguments, max_seconds=120, **options):
    return check_script(RankTable.of_size(nproc), Path(path), arguments, max_seconds=max_seconds, **options)[0]


def line_with(text, path="train.py"):
    """The place of the one line that holds a text, as a finding gives it."""
    (number,) = [number for number, line in enumerate(Path(path).read_text().splitlines(), 1) if text in line]
    return f"{Path(path).name}:{number}"


def only_finding(outcome, code):
    """The text of the finding, of which there must be one alone."""
    assert [finding.code for finding in outcome.findings] == [code], "\n".join(map(str, outcome.findings))
    return str(outcome.findings[0])


def assert_clean(outcome):
    assert not outcome.findings, "\n".join(map(str, outcome.findings))
    assert outcome.notes[0].startswith("the script ran to its end"), outcome.notes

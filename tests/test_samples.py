"""The samples, and the examples in the docs."""

import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from support import DATA, ROOT, run

import graphsdk as gs
from graphsdk.checker.findings import IGNORABLE, REMEDIES


def run_sample(*arguments):
    return run("bash", ROOT / "run_sample.sh", *arguments)


def examples(path):
    return re.findall(r"^```python\n(.*?)^```", path.read_text(), re.M | re.S)


def test_the_default_target_dumps_the_block():
    (path,) = re.findall(r"\[Success\].* (ge_onnx_\S+)\n$", run_sample().stdout)
    assert os.listdir() == [path]
    kinds = {"Data", "Const", "Cast", "PromptFlashAttention", "Reshape", "BatchMatMul", "HcomAllReduce", "AddRmsNorm"}
    assert {node.op.name for node in gs.load(path).nodes} == kinds


@pytest.mark.parametrize(
    ("flags", "devices"),
    [
        ([], [0, 1]),
        (["--rank-table", DATA / "rank_tables" / "ranks-out-of-order.json"], [1, 2, 3]),
        pytest.param(
            ["--rank-table", ROOT / "rank_tables" / "a2" / "rank_table_8p.json"], range(8), marks=pytest.mark.slow
        ),
    ],
)
def test_sample_and_run(flags, devices):
    result = run_sample("-t", "sample_and_run", *flags)
    assert result.stdout.splitlines()[-1].startswith("[Success]"), result.stderr
    assert sorted(Path().glob("*.data")) == [Path(f"output_{i}_device{d}.data") for i in range(2) for d in devices]
    path = Path(f"output_0_device{devices[0]}.data")
    assert path.read_text().startswith("tensor shape: [2, 128, 512]\ntensor data:\n")
    assert np.loadtxt(path, skiprows=2).shape == (256, 512)


def test_the_sample_notices_a_missing_all_reduce(monkeypatch, capsys):
    monkeypatch.setattr(gs.ops, "HcomAllReduce", lambda x, *_: x)
    assert runpy.run_path(str(ROOT / "samples" / "tp_block.py"))["build_and_run"](None, nproc=2) == 1
    assert "[Success]" not in capsys.readouterr().out


@pytest.mark.parametrize("target", ["pipeline", "tp_dp", "moe", "shard_layer", "lora", "fixed_gru"])
@pytest.mark.slow
def test_the_other_samples(target):
    result = run_sample("-t", target)
    assert result.stdout.splitlines()[-1].startswith("[Success]"), result.stderr
    assert "CheckWarning" not in result.stderr
    assert target != "moe" or "rank 1 got 0 rows" in result.stdout


def test_help_and_wrong_usage():
    assert "sample_and_run" in run_sample("-h").stdout
    assert [run_sample(*flags).returncode for flags in (["-t", "other"], ["-t"], ["--other"])] == [2, 2, 2]


def test_the_readme_starts_with_the_all_reduce_sample():
    assert examples(ROOT / "README.md")[0] == (ROOT / "samples" / "all_reduce.py").read_text()


PAGES = [path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if examples(path)]


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "checks.md"], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_examples_of_a_page_run_in_order(page):
    Path("page.py").write_text("\n".join(examples(page)))
    result = run(sys.executable, "-W", "error::UserWarning", "page.py")
    assert result.returncode == 0, result.stderr


@pytest.mark.filterwarnings("ignore:.*use SelectV2")
def test_each_finding_has_an_example_that_gives_it():
    page = ROOT / "docs" / "checks.md"
    exec(examples(page)[0], names := {})
    sections = dict(re.findall(r"^### `([\w-]+)`\n.*?^```python\n(.*?)^```", page.read_text(), re.M | re.S))
    assert sections.keys() == REMEDIES.keys() | IGNORABLE
    for code, example in sections.items():
        exec(example, names)
        target = "a2" if code.startswith("card-") else None
        assert {finding.code for finding in names["check"](names["build"], target)} == {code}

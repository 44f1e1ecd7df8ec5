"""The command `check` on a torch.distributed script. tests/capturing has the findings themselves."""

import json
import signal
from pathlib import Path

import pytest
from checked_scripts import write
from support import GRAPHSDK, eventually, finish, is_alive, run, started

import graphsdk as gs
from graphsdk.cli.main import main

NOISY = """
print("from Python", sys.argv[1:])
os.system("echo from a child")
torch.manual_seed(0)
layer = nn.Linear(6, 3)
y = layer(x)
dist.all_reduce(y, dist.ReduceOp.MAX if rank else dist.ReduceOp.MIN)
"""


def test_json_stays_clean_and_the_dump_shows_the_mistake():
    result = run(*GRAPHSDK, "check", write(NOISY), "--nproc", 2, "--json", "--dump", "graphs", "--", "--json", "-h")
    assert result.returncode == 1
    assert [finding["code"] for finding in json.loads(result.stdout)] == ["reduction-mismatch"]
    assert result.stderr.count("from Python ['--json', '-h']\n") == result.stderr.count("from a child\n") == 2
    assert "note: each rank's graph is in graphs" in result.stderr
    graphs = [gs.load(f"graphs/rank{rank}.pbtxt") for rank in range(2)]
    assert [finding.code for finding in gs.check(graphs)] == ["reduction-mismatch"]
    assert {"weight", "bias", "x"} <= {node.name for node in graphs[0].nodes}


def test_a_clean_script_says_what_the_check_covers(capsys):
    assert main(["check", str(write("dist.barrier()")), "--nproc", "2", "--strict"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "note: the script ran to its end, with 1 collective on each rank",
        "note: this covers the branches that these arguments and data took on this number of ranks, and no others",
        "2 ranks checked; errors: 0, warnings: 0",
    ]


def test_a_syntax_error_is_a_finding_at_its_line(capsys):
    Path("train.py").write_text("import torch\nif True\n")
    assert main(["check", "train.py", "--nproc", "2"]) == 1
    output = capsys.readouterr().out
    assert "ranks 0, 1 failed: SyntaxError" in output
    assert "ranks 0, 1: at train.py:2" in output


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("missing.py --nproc 2", "missing.py"),
        ("train.py", "--nproc"),
        ("train.py other.py --nproc 2", "put its own arguments after --"),
        ("train.py --nproc 2 --stage Build", "--stage"),
        ("train.py --nproc 2 --dump train.py", "train.py"),
        ("model.pbtxt --nproc 2 --shapes-only", "--shapes-only is for a script"),
    ],
)
def test_wrong_usage_runs_nothing(words, said, capsys):
    write("open('ran', 'w')")
    assert main(["check", *words.split()]) == 1
    assert said in capsys.readouterr().err
    assert not Path("ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_no_rank_outlives_the_command(number):
    script = write("open(f'{rank}', 'w').write(str(os.getpid()))\nos.rename(f'{rank}', f'{rank}.pid')\ntime.sleep(600)")
    with started(*GRAPHSDK, "check", script, "--nproc", 2) as process:
        assert eventually(lambda: len(list(Path().glob("*.pid"))) == 2, seconds=120)
        process.send_signal(number)
        assert "Traceback" not in finish(process, 60).stderr
    assert eventually(lambda: not any(is_alive(int(path.read_text())) for path in Path().glob("*.pid")), seconds=20)

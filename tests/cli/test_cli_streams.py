"""Commands whose standard streams are closed, full, or no longer read."""

import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
from support import DATA, GRAPHSDK, TABLE_2P, graph_of, run, write_script

from graphsdk.cli import main

needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
FULL = "graphsdk: error: cannot write to standard output: No space left on device\n"
BERT = shlex.quote(str(DATA / "gguf_1" / "bert.gguf"))


def redirected(redirection, *arguments):
    return run("sh", "-c", f'exec "$@" {redirection}', "sh", *GRAPHSDK, *arguments)


@pytest.fixture
def files():
    graph_of(lambda x: x @ np.ones((4, 8), np.float32), [np.ones((1, 4), np.float32)]).save("g.pbtxt")
    np.savez("x.npz", x0=np.ones((1, 4)))


@needs_full_device
@pytest.mark.parametrize(
    "command",
    [
        "--version",
        "run --help",
        "rank-table new --devices 0-999",
        f"rank-table check {TABLE_2P} --json",
        "check g.pbtxt --nproc 2",
        "info g.pbtxt",
        "shard g.pbtxt --nproc 2 --out out",
        "export g.pbtxt g.onnx",
        pytest.param("run g.pbtxt --nproc 1 --input x.npz --out out", marks=pytest.mark.slow),
        pytest.param(f"embed {BERT} text", marks=pytest.mark.slow),
        pytest.param("sample", marks=pytest.mark.slow),
    ],
    ids=lambda command: command.partition(" /")[0],
)
def test_each_command_names_a_full_standard_output(files, monkeypatch, capsys, command):
    with open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        assert main(shlex.split(command)) == 1
    assert capsys.readouterr().err.endswith(FULL)


@pytest.mark.parametrize(
    ("redirection", "command", "status", "error"),
    [
        (">&-", "rank-table new --devices 0,1", 0, ""),
        ("2>&-", "info absent.pbtxt", 1, ""),
        pytest.param(">/dev/full", "--help", 1, FULL, marks=needs_full_device),
        pytest.param("2>/dev/full", "info absent.pbtxt", 1, "", marks=needs_full_device),
        pytest.param("2>/dev/full", "frobnicate", 2, "", marks=[needs_full_device, pytest.mark.slow]),
        pytest.param(">/dev/full", "view g.pbtxt --no-browser", 1, FULL, marks=[needs_full_device, pytest.mark.slow]),
        pytest.param("<&-", f"embed {BERT} --file -", 1, "graphsdk: error: - holds no text\n", marks=pytest.mark.slow),
    ],
    ids=lambda value: str(value)[:16],
)
def test_the_process_ends_with_one_message_at_most(files, redirection, command, status, error):
    result = redirected(redirection, *shlex.split(command))
    assert (result.returncode, result.stdout, result.stderr) == (status, "", error)


def test_a_reader_that_has_left_is_not_reported():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        command = [*GRAPHSDK, "rank-table", "new", "--devices", "0"]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.slow
def test_what_ranks_print_to_closed_streams_does_not_reach_their_sockets():
    script = write_script("""
        with gs.Session() as session:
            print("out", sys.stdin.read(), flush=True)
            print("error", file=sys.stderr, flush=True)
            np.save(f"{RANK}.npy", session.run(all_reduce_graph(), {"x": np.array([RANK + 1.0])})[0])
    """)
    assert redirected("<&- >&- 2>&-", "launch", "--nproc", 2, script).returncode == 0
    assert [np.load(f"{rank}.npy").tolist() for rank in range(2)] == [[3], [3]]

import json
import os
import shutil
import signal
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from netron_page import netron_page
from support import GRAPHSDK, WORLD, bfloat16, finish, started

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.cli import main

# The form of a dump by GE: no opset, a NetOutput, descriptors as attributes, zeros left out, a subgraph node.
GE_DUMP = """ir_version: 6 producer_name: "GE" graph { name: "from_ge"
  node { input: "" output: "in/x:0" name: "in/x" op_type: "ge:Data"
    attribute { name: "output_desc_dtype:0" s: "DT_FLOAT16" type: STRING }
    attribute { name: "output_desc_shape:0" ints: -1 ints: 8 type: INTS } }
  node { input: "in/x:0" output: "sum:0" output: "sum:-1" name: "sum" op_type: "ge:HcomAllReduce"
    attribute { name: "is_input_const" type: INTS } attribute { name: "is_input_const" type: INTS } }
  node { input: "sum:0" input: "sum:-1" name: "Node_Output" op_type: "ge:NetOutput" }
  node { name: "inner" op_type: "subgraph" attribute { name: "graph" type: GRAPH g {
    node { name: "c" op_type: "ge:Constant"
    attribute { name: "value_desc_dtype" s: "DT_INT32" type: STRING }
    attribute { name: "value_desc_shape" ints: 5 type: INTS } } } } } }"""


def save(path="g.pbtxt", reduction="sum"):
    b = gs.GraphBuilder("demo")
    x = b.create_input(0, name="x", data_type=DataType.DT_BF16, shape=["batch", 2])
    hidden = (x @ np.ones((2, 50_000), bfloat16)).named("hidden")
    b.set_graph_output(ops.HcomAllReduce(hidden[:, :3], reduction, WORLD), 0, name="file")
    return str(b.build_and_reset().save(path))


def words(capsys):
    return " ".join(capsys.readouterr().out.split())


def test_run_writes_each_ranks_results_and_a_profile(capsys):
    for rank in range(2):
        np.savez(f"{rank}.npz", x=np.full((1, 2), rank + 1, [bfloat16, np.float64][rank]))
    extra = ["--fetch", "hidden", "--profile", "trace.json", "--check-finite"]
    assert main(["run", save(), "--nproc", "2", "--input", "0.npz", "1.npz", "--out", "out", *extra]) == 0
    for rank in range(2):
        results = np.load(f"out/rank{rank}.npz")
        assert (results["file"].tolist(), results["hidden"][0, 0]) == ([[6, 6, 6]], 2 * (rank + 1))
    assert "rank 1, 6 B sent" in words(capsys)
    assert json.loads(Path("trace.json").read_text())["traceEvents"]


def test_run_removes_the_results_of_ranks_that_no_longer_exist():
    others = ["rank02.npz", "rank2.npz.bak", "rank2.pbtxt", "xrank2.npz"]
    os.makedirs("out/rank5.npz")
    for name in ["rank1.npz", "rank2.npz", "rank10.npz", *others]:
        Path("out", name).write_text("earlier")
    np.savez("out/rank3.npz", x=np.ones((1, 2)))
    command = ["run", save(), "--nproc", "2", "--input", "out/rank3.npz", "--out", "out"]
    assert main([*command, "--fetch", "absent"]) == 1
    assert Path("out/rank2.npz").exists()
    assert main([*command, "--profile", "g.pbtxt/trace.json"]) == 1  # The results do not depend on the profile.
    assert set(os.listdir("out")) == {"rank0.npz", "rank1.npz", "rank3.npz", "rank5.npz", *others}
    assert np.load("out/rank1.npz")["file"].tolist() == [[4, 4, 4]]


def test_check_prints_findings_and_fails_on_errors(capsys):
    assert main(["check", save(), "--nproc", "8"]) == 0
    assert "errors: 0" in words(capsys)
    assert main(["check", save(), save("max.pbtxt", "max"), "--json"]) == 1
    (finding,) = json.loads(capsys.readouterr().out)
    assert (finding["code"], finding["severity"], finding["ranks"]) == ("reduction-mismatch", "error", [0, 1])
    assert "test_cli.py:" in finding["places"][0]


def test_info(capsys):
    assert main(["info", save()]) == 0
    text = words(capsys)
    assert "inputs: x bfloat16[batch, 2] outputs: file bfloat16[batch, 3]" in text
    assert "MatMul 1" in text and "weights: 200048 bytes" in text
    assert f"HcomAllReduce_0 bfloat16[batch, 3] reduction=sum, group={WORLD}" in text


def test_info_reads_a_dump_by_ge(capsys):
    Path("ge.pbtxt").write_text(GE_DUMP)
    assert main(["info", "ge.pbtxt"]) == 0
    assert "inputs: in/x float16[-1, 8] outputs: sum:0 ? operators (4 nodes)" in (text := words(capsys))
    assert "weights: 20 bytes collectives: sum float16[-1, 8]" in text


def test_names_cannot_steer_the_terminal(capsys):
    b = gs.GraphBuilder("\x1b[2J")
    assert main(["info", str(b.build_and_reset([b.create_input(0, name="\x1b]0;\a")]).save("g.pbtxt"))]) == 0
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run ge.pbtxt --nproc 1 --out out", "written by GE itself and cannot run"),
        ("run absent.pbtxt --nproc 1 --out out", "absent.pbtxt: No such file"),
        ("run g.pbtxt --out out", "--rank-table FILE or --nproc N"),
        ("run g.pbtxt --rank-table g.pbtxt --out out", "not JSON"),
        ("run g.pbtxt g.pbtxt --nproc 3 --out out", "2 graphs for 3 ranks"),
        ("run g.pbtxt --nproc 2 --out out", "'x' is not fed"),
        ("run g.pbtxt --nproc 2 --out out --input g.pbtxt", "not a whole .npz"),
        ("run g.pbtxt --nproc 2 --out out --input pickled.npz", "not a whole .npz"),
        ("run g.pbtxt --nproc 2 --out g.pbtxt --input x.npz", "is a file"),
        ("run g.pbtxt max.pbtxt --nproc 2 --out out --input x.npz", "reduction-mismatch"),
        ("run g.pbtxt --nproc 2 --out out --input x.npz --timeout -1", "timeout must be"),
        ("run g.pbtxt --nproc 2 --out out --input x.npz --fetch file", "already named 'file'"),
        ("launch --nproc 2 absent.py", "no script absent.py"),
        ("launch --nproc 5000 g.pbtxt", "too many for one machine"),
        ("sample --rank-table absent.json", "absent.json: No such file"),
        ("info x.npz", "not a whole ONNX pbtxt"),
        ("view .", "Is a directory"),
        ("view g.pbtxt --port 70000", "choose another --port"),
    ],
)
def test_bad_input_gives_one_message_and_no_output(capsys, command, message):
    save(), save("max.pbtxt", "max")
    Path("ge.pbtxt").write_text(GE_DUMP)
    np.savez("x.npz", x=np.ones((1, 2)))
    np.savez("pickled.npz", x=np.array([{}]))
    before = os.listdir()
    assert main(command.split()) == 1
    out, err = capsys.readouterr()
    assert err.startswith("graphsdk: error: ") and message in err
    assert (out, os.listdir()) == ("", before)


@pytest.mark.parametrize("command", ["", "frobnicate", "run g --nproc 0 --out o", "rank-table new --devices 1,1"])
def test_wrong_usage_exits_with_2(command):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())


@pytest.fixture
def viewer():
    Path("secret.txt").write_text("secret")
    with started(*GRAPHSDK, "view", save('a "b" <c>.pbtxt'), "--no-browser") as process:
        yield next(word for word in process.stdout.readline().split() if word.startswith("http://127.0.0.1:"))
        process.send_signal(signal.SIGINT)
        assert finish(process, seconds=10).stderr == ""


def test_view_serves_the_graph_and_not_its_folder(viewer):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(viewer, timeout=10).read()
    assert b"<c>" not in page
    assert b'name="date"' not in page  # With it, netron refuses to draw once it is 180 days old.
    assert opener.open(viewer, timeout=10).headers["Content-Security-Policy"].startswith("default-src 'self'")
    for path in ("data/secret.txt", "secret.txt", "../onnx/version.py", "server.py"):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            opener.open(f"{viewer}/{path}", timeout=10)


@pytest.mark.slow
def test_netron_draws_the_graph_and_asks_no_other_server(viewer):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with netron_page(chromium, viewer) as page:
        assert page.locator(".graph-node", has_text="HcomAllReduce").count() == 1
        assert page.locator(".edge-label", has_text="batch\N{MULTIPLICATION SIGN}50000").count() == 1

        # The first visit again, watched. A request that the browser lets out reaches this route, which stops it.
        outside = []
        page.route(
            lambda url: not url.startswith(viewer), lambda route: (outside.append(route.request.url), route.abort())
        )
        page.context.clear_cookies()
        page.reload()
        page.get_by_role("button", name="Accept").click()
        page.locator(".graph-node").first.wait_for()
        assert outside == []

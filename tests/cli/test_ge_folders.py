"""How the commands find each rank's dumps, and what they refuse."""

import glob
import json
import shutil
from pathlib import Path

import pytest
from ge_dump_files import device_tree, graph_of, rank_files, rank_table

import graphsdk as gs
from graphsdk.cli import main

IN_ORDER = {0: 0, 1: 1}


def chain(g, rank, size=4):
    """It fits only if each dump is given to its own rank."""
    if rank:
        g.receive(rank, source=rank - 1)
    if rank + 1 < size:
        g.send(rank + 1, to=rank + 1)


def summed(g, _):
    g.all_reduce(4)


def uneven(g, rank):
    g.all_reduce(4 + rank)


@pytest.fixture
def run(capsys):
    def run(*arguments, command="check", status=0):
        assert main([command, *arguments]) == status, capsys.readouterr()
        return "".join(capsys.readouterr())

    return run


def is_clean(text, ranks):
    return text.endswith(f"{ranks} ranks checked; errors: 0, warnings: 0\n")


def test_devices_are_matched_through_the_table(run, monkeypatch):
    ranks = {4: 2, 5: 0, 6: 3, 7: 1}
    root, table = device_tree(chain, ranks), rank_table(node=ranks)
    for paths in ([root], sorted(glob.glob("dumps/*")), sorted(glob.glob("dumps/*/*"))):
        assert is_clean(run(*paths, *table), 4)
    guessed = run(root)
    assert "in the order of their devices" in guessed and "errors: 0" in guessed and "pass --rank-table" in guessed
    monkeypatch.setenv("RANK_TABLE_FILE", "table.json")
    assert is_clean(run(root), 4)


@pytest.mark.parametrize("flags", [[], ["--nproc", "4"]])
def test_without_a_table_devices_count_in_ascending_order(run, flags):
    assert is_clean(run(device_tree(chain, {8: 0, 9: 1, 10: 2, 11: 3}), *flags), 4)


def test_a_tree_without_a_table_may_be_a_part_of_the_world(run):
    text = run(device_tree(lambda g, _: g.all_gather(4, rank_size=16), IN_ORDER))
    assert is_clean(text, 2) and "need 16 ranks" in text
    assert "shape-mismatch" in run(device_tree(lambda g, r: g.all_gather(4 + r, rank_size=16), IN_ORDER), status=1)


def test_the_tree_of_npu_collect_path(run):
    for rank in range(4):
        graph_of(chain, rank).write(f"collected/extra-info/graph/{90 - rank}_{rank}")
    assert is_clean(run("collected", "--nproc", "4"), 4)


def test_one_folder_for_each_rank(run):
    rank_files(chain, size=4)
    assert is_clean(run("rank0", "rank1", "rank2", "rank3"), 4)
    assert "tells no device" in run(".", status=1)
    roots = [device_tree(chain, {0: rank}, root=f"container{rank}") for rank in range(4)]
    assert is_clean(run(*roots, *rank_table(node={0: 0, 1: 1, 2: 2, 3: 3})), 4)


def test_servers_that_share_device_ids(run):
    first, second = {0: 0, 1: 1}, {0: 2, 1: 3}
    table = rank_table(**{"node_a": first, "127.0.0.2": second})
    device_tree(chain, first, root="all/node_a")
    device_tree(chain, second, root="all/127.0.0.2", first_pid=700)
    assert is_clean(run("all", *table), 4) and is_clean(run("all/127.0.0.2", "all/node_a", *table), 4)
    assert is_clean(run("all", *table, "--server-id", "node_a"), 2)

    shutil.copytree("all/node_a", "one"), shutil.copytree("all/127.0.0.2", "two")
    text = run("one", "two", *table)
    assert is_clean(text, 4) and "the servers node_a, 127.0.0.2, in this order" in text
    assert "Pass --server-id" in run("two", *table, status=1)
    text = run("two", *table, "--server-id", "127.0.0.2")
    assert is_clean(text, 2) and "no dump of ranks 0, 1" in text
    assert "there is no server 'other'" in run("two", *table, "--server-id", "other", status=1)


def test_ranks_with_no_dump_are_taken_to_fit(run):
    text = run(device_tree(chain, {0: 0, 1: 1, 3: 3}), "--nproc", "4")
    assert is_clean(text, 3) and "no dump of rank 2" in text
    assert "shape-mismatch" in run(device_tree(uneven, IN_ORDER, root="other"), "--nproc", "8", status=1)


def test_of_two_processes_on_a_device_the_earlier_run_is_left_out(run):
    device_tree(uneven, IN_ORDER, first_pid=900, time=1000)
    device_tree(summed, IN_ORDER, first_pid=500, time=2000)
    text = run("dumps")
    assert is_clean(text, 2) and "left out: dumps/pid_899_deviceid_1, dumps/pid_900_deviceid_0" in text
    device_tree(uneven, IN_ORDER, first_pid=900, time=2000)
    assert "do not set an earlier run apart" in run("dumps", status=1)


def test_the_latest_stage_that_all_ranks_have_is_chosen(run):
    device_tree(summed, IN_ORDER, stage="PreRunBegin", number=0)
    device_tree(uneven, IN_ORDER, stage="AfterInfershape", number=1)
    device_tree(summed, {0: 0}, stage="Build", number=2)
    assert "stage AfterInfershape; --stage can choose PreRunBegin" in run("dumps", status=1)
    assert is_clean(run("dumps", "--stage", "PreRunBegin"), 2)
    assert "no such dump for rank 1" in run("dumps", "--stage", "Build", status=1)
    device_tree(summed, IN_ORDER, stage="Build", number=2)
    device_tree(uneven, IN_ORDER, stage="Later", number=3)
    assert "stage Build" in run("dumps")
    device_tree(summed, IN_ORDER, stage="PreRunBegin", number=4, graph_id=2)
    assert "stage PreRunBegin" in run("dumps")
    assert "no dump of that stage, and are left out: 2" in run("dumps", "--stage", "Build")


def test_several_graphs_are_checked_in_order(run):
    for number, (graph_id, build) in enumerate([(1, summed), (11, uneven), (2, uneven)]):
        device_tree(build, IN_ORDER, number=number, graph_id=graph_id)
    for paths in (["dumps"], sorted(glob.glob("dumps/*/*"))):
        text = run(*paths, status=1)
        assert "errors: 2" in text and "in this order: 1, 11, 2" in text
        assert text.index("(graph 11, stream 0)") < text.index("(graph 2, stream 0)")


def test_ranks_that_dumped_different_graphs(run):
    device_tree(lambda g, _: g.data(1), {0: 0}, number=0, graph_id=1)
    device_tree(summed, {0: 0}, number=1, graph_id=2)
    device_tree(summed, {1: 1}, number=0, graph_id=1)
    assert is_clean(run("dumps"), 2)
    device_tree(summed, {0: 0}, number=2, graph_id=3)
    text = run("dumps")
    assert "warning [missing-collective]" in text and "have not dumped the same graphs" in text


def test_a_partner_in_a_graph_with_another_id_is_no_error(run):
    for step in range(2):
        for rank in range(2):
            graph = (
                graph_of(lambda g, own: chain(g, own, size=2), rank) if step == rank else graph_of(lambda g, _: None)
            )
            graph.write(f"rank{rank}", number=step, graph_id=step)
    text = run("rank0", "rank1")
    assert "errors: 0, warnings: 2" in text and "may meet those of a graph with another id" in text


def test_dump_to_file_with_a_suffix_for_each_rank(run):
    for rank in range(2):
        device_tree(summed, {rank: rank}, level=3, graph_id=0, stage=f"model_rank{rank}")
    assert is_clean(run("dumps"), 2)
    device_tree(summed, {0: 0}, level=3, graph_id=0, number=1, stage="other")
    assert "no stage was dumped by all ranks" in run("dumps", status=1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check a.pbtxt own.pbtxt", "a.pbtxt is a dump by GE, but own.pbtxt is not"),
        ("check a.pbtxt absent.pbtxt", "absent.pbtxt: No such file"),
        ("check a.pbtxt empty.pbtxt", "empty.pbtxt is empty"),
        ("check a.pbtxt cut.pbtxt", "cut short, in the middle of the graph. If GE was stopped"),
        ("check a.pbtxt a.pbtxt --nproc 3", "got 2 dumps for 3 ranks"),
        ("check own.pbtxt --nproc 2 --stage Build", "--stage is only for GE's own dumps"),
        ("check own.pbtxt --nproc 2 --group tp=0,1", "--group is only for GE's own dumps"),
        ("info own.pbtxt --rank-table table.json", "--rank-table is only for GE's own dumps"),
        ("check dumps --group tq=0,1", "--group tq: no call uses this group; the dumps have tp"),
        ("check dumps --group tp=0-2", "holds rank 2, but the world has 2 ranks"),
        ("check dumps --group tp=0,1 --group tp=1", "has rank 1 twice"),
        ("check a.pbtxt --group tp=0,1", "--group needs to know the ranks"),
        ("check level2 --group tp=0,1", "--group tp cannot be followed"),
        ("check dumps --stage Biuld", "did you mean 'Build'"),
        ("check dumps --server-id node", "pass --rank-table too"),
        ("check dumps --nproc 1", "from device 1, which a world of 1 does not have"),
        ("check dumps level2", "holds the dumps of several devices"),
        ("check nothing", "no ge_onnx_*.pbtxt in it"),
        ("check by_graphsdk", "was not written by GE"),
    ],
)
def test_bad_input_gives_one_message(capsys, command, message):
    device_tree(lambda g, _: g.all_reduce(4, group="tp"), IN_ORDER)
    device_tree(summed, IN_ORDER, root="level2", level=2)
    text = Path(graph_of(summed).write(".")).rename("a.pbtxt").read_text()
    Path("cut.pbtxt").write_text(text[: len(text) // 2])
    Path("empty.pbtxt").touch()
    Path("nothing").mkdir()
    b = gs.GraphBuilder()
    graph = b.build_and_reset([b.create_input(0)])
    graph.save("own.pbtxt"), graph.dump_to_file(directory="by_graphsdk")
    assert main(command.split()) == 1
    out, err = capsys.readouterr()
    assert out == "" and err.startswith("graphsdk: error: ") and message in err


@pytest.mark.parametrize("group", ["tp", "tp=", "=0", "tp=3-1", "tp=a", "tp=0-999999999", "hccl_world_group=0,1"])
def test_a_group_that_cannot_be_read_is_wrong_usage(group):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "dumps", "--group", group])


def test_info_matches_devices_as_check_does(run):
    ranks = {4: 1, 5: 0}
    report = json.loads(run(device_tree(uneven, ranks), *rank_table(node=ranks), "--json", command="info"))
    assert [(file["rank"], Path(file["path"]).parent.name) for file in report["files"]] == [
        (0, "pid_895_deviceid_5"),
        (1, "pid_896_deviceid_4"),
    ]

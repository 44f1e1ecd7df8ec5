"""What `graphsdk check` finds in GE's dumps, and what it calls certain."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from ge_dump_files import WORLD, graph_of, rank_files

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.cli import main


@pytest.fixture
def check(capsys):
    """Gives each finding as "severity code". `check.findings` and `check.notes` have the rest."""

    def run(*arguments):
        status = main(["check", *arguments, "--json"])
        out, run.notes = capsys.readouterr()
        run.findings = json.loads(out)
        assert status == any(finding["severity"] == "error" for finding in run.findings)
        return [f"{finding['severity']} {finding['code']}" for finding in run.findings]

    return run


def every_operator(g, rank):
    x = g.data(4, 8)
    g.all_reduce(4)
    g.all_gather(4, rank_size=2)
    g.add("HcomReduceScatter", [x], group=WORLD, reduction="max", rank_size=2)
    g.add("HcomBroadcast", [x, g.data(3)], group=WORLD, root_rank=0)
    g.add("HcomReduce", [x], group=WORLD, reduction="sum", root_rank=1)
    g.add("HcomGather", [x], group=WORLD, root_rank=0, rank_size=2)
    g.add("HcomAllToAll", [x], group=WORLD)
    all_to_all_v(g, [[1, 3], [2, 4]][rank], [[1, 2], [3, 4]][rank])
    g.add("HcomAllToAllVC", [g.data(4 + rank), g.const([1, 3, 2, 4])], group=WORLD, rank=rank)
    uneven = [g.data(4, 8 + rank), g.data(8 + rank, 2)]
    g.add("MatmulAllReduce", uneven, outputs=[("DT_FLOAT16", [4, 2])], group=WORLD, reduce_op="sum")
    g.add("MatmulReduceScatter", uneven, outputs=[("DT_FLOAT16", [2, 2])], group=WORLD, reduce_op="sum", rank_size=0)
    g.add("AllGatherMatmul", [x, g.data(8, 2 + rank)], group=WORLD, rank_size=0, gather_index=0)
    g.receive(4, source=0) if rank else g.send(4, to=1)


def all_to_all_v(g, sent, received):
    lists = [g.const(values) for values in (sent, [0] * len(sent), received, [0] * len(received))]
    g.add("HcomAllToAllV", [g.data(sum(sent)), *lists], group=WORLD)


@pytest.mark.parametrize("options", [{"level": 1}, {"level": 2}, {"level": 3}, {"stage": "PreRunBegin"}])
def test_ranks_that_fit_have_no_findings(check, options):
    assert check(*rank_files(every_operator, **options)) == []


FAULTS = {  # the code, the last level that shows it, and the graph
    "operator": ("operator-mismatch", 3, lambda g, r: g.all_gather(4, rank_size=2) if r else g.all_reduce(4)),
    "missing": ("missing-collective", 3, lambda g, r: g.data(4) if r else g.all_reduce(4)),
    "send": ("unmatched-send", 3, lambda g, r: g.data(4) if r else g.send(4, to=1)),
    "receive": ("unmatched-receive", 3, lambda g, r: g.receive(4, source=0) if r else g.data(4)),
    "cycle": ("wait-cycle", 3, lambda g, r: g.receive(4, source=1 - r, after=[g.send(4, to=1 - r)])),
    "shape": ("shape-mismatch", 2, lambda g, r: g.all_reduce(4 + r)),
    "scalar": ("shape-mismatch", 2, lambda g, r: g.all_reduce(*[1] * r, dtype="DT_FLOAT")),
    "dtype": ("dtype-mismatch", 2, lambda g, r: g.all_reduce(4, dtype=["DT_BF16", "DT_HIFLOAT8"][r])),
    "root": ("root-mismatch", 2, lambda g, r: g.add("HcomBroadcast", [g.data(4)], group=WORLD, root_rank=r)),
    "tag": ("tag-mismatch", 2, lambda g, r: g.receive(4, source=0, tag=1) if r else g.send(4, to=1)),
    "size": ("wrong-rank-size", 2, lambda g, r: [g.all_gather(4, rank_size=8) for _ in range(3)]),
    "blocks": ("wrong-rank-size", 2, lambda g, r: g.add("HcomAllToAll", [g.data(3)], group=WORLD)),
    "peer": ("outside-group", 2, lambda g, r: g.send(4, to=-1)),
    "many ports": (
        "shape-mismatch",
        2,
        lambda g, r: g.add("HcomAllReduce", [g.data(4 + r * (i == 20)) for i in range(21)], group=WORLD),
    ),
    "fused": (
        "shape-mismatch",
        2,
        lambda g, r: g.add("MatmulAllReduce", [g.data(4)], outputs=[("DT_FLOAT16", [4 + r])], group=WORLD),
    ),
    "reduction": ("reduction-mismatch", 1, lambda g, r: g.all_reduce(4, reduction=["sum", "max"][r])),
    "counts": ("count-mismatch", 1, lambda g, r: all_to_all_v(g, [1, 3], [2, 2])),
    "matrix": (
        "count-mismatch",
        1,
        lambda g, r: g.add("HcomAllToAllVC", [g.data(4), g.const([1, 3 + r, 2, 4])], group=WORLD, rank=r),
    ),
}


@pytest.mark.parametrize("level", [1, 2, 3])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_in_the_levels_that_hold_it(check, fault, level):
    code, last_level, build = FAULTS[fault]
    found = check(*rank_files(build, level=level))
    if level <= last_level:
        assert found == [f"error {code}"]
    elif fault != "peer":  # Both ranks send.
        assert found == []
    assert ("DUMP_GE_GRAPH=1" in check.notes) == (level > 1)


def test_a_finding_reads_as_that_of_a_graph(capsys):
    graphs = []
    for rank in range(2):
        b = gs.GraphBuilder()
        x = b.create_input(0, shape=[4 + rank], data_type=DataType.DT_FLOAT16)
        graphs.append(b.build_and_reset([ops.HcomAllReduce(x, "sum", WORLD)]))
    (expected,) = gs.check(graphs)
    assert main(["check", *rank_files(lambda g, rank: g.all_reduce(4 + rank, stream=2))]) == 1
    assert capsys.readouterr().out.splitlines() == [
        f"error [shape-mismatch]: {expected.message}",
        "  rank 0: HcomAllReduce_0 (stream 2), float16[4]",
        "  rank 1: HcomAllReduce_0 (stream 2), float16[5]",
        f"  fix: {expected.remedy}",
        "note: with no rank table, the dumps are taken to be of ranks 0, 1, in the order given",
        "note: these are the dumps of the stage Build",
        "2 ranks checked; errors: 1, warnings: 0",
    ]


def swapped(streams, edge=False):
    def build(g, rank):
        first = g.all_reduce([4, 8][rank], stream=streams[0])
        between = g.add("Relu", [first], stream=streams[0])
        g.all_reduce([8, 4][rank], stream=streams[1], after=[between] if edge else [])

    return build


@pytest.mark.parametrize(
    ("build", "options", "severity"),
    [
        (swapped([0, 0]), {}, "error"),
        (swapped([0, 1]), {}, "warning"),
        (swapped([-1, -1]), {}, "warning"),
        (swapped([0, 1], edge=True), {}, "error"),
        (swapped([0, 0]), {"stage": "AfterInfershape"}, "warning"),
        (swapped([0, 0], edge=True), {"stage": "PreRunBegin"}, "error"),
        (swapped([0, 0]), {"backwards": True}, "error"),
    ],
)
def test_an_order_is_certain_only_on_one_stream_or_along_edges(check, build, options, severity):
    assert check(*rank_files(build, **options)) == [f"{severity} shape-mismatch"]
    assert ("not certain" in check.findings[0]["message"]) == (severity == "warning")


def test_a_stream_passes_on_an_order_through_nodes_that_do_not_communicate(check):
    def build(g, rank):
        g.all_reduce([4, 8][rank], stream=1)
        g.all_reduce([8, 4][rank], stream=2, after=[g.add("Relu", [g.data(4)], stream=1)])

    assert check(*rank_files(build)) == ["error shape-mismatch"]


@pytest.mark.parametrize("level", [1, 3])
def test_the_order_of_the_file_need_not_follow_the_edges(check, level):
    def build(g, _):
        g.all_gather(4, rank_size=2, after=[g.all_reduce(4)])

    forwards = graph_of(build).write("a", level=level)
    assert check(forwards, graph_of(build).write("b", level=level, backwards=True)) == []


def test_a_mismatch_that_no_order_mends_is_an_error_at_the_calls_that_differ(check):
    def build(g, rank):
        for size, stream in [[(4, 1), (8, 2)], [(9, 2), (4, 1)]][rank]:
            g.all_reduce(size, stream=stream)

    assert check(*rank_files(build)) == ["error shape-mismatch"]
    assert "float16[8] on rank 0 against float16[9] on rank 1" in check.findings[0]["message"]


def test_strict_fails_on_what_is_not_certain():
    files = rank_files(swapped([0, 1]))
    assert (main(["check", *files]), main(["check", *files, "--strict"])) == (0, 1)


def test_sizes_that_are_not_known_fit_any(check):
    assert check(*rank_files(lambda g, r: g.all_reduce(*[(-1, 8), (4, 8), (-2,)][r]), size=3)) == []
    assert check(*rank_files(lambda g, r: g.all_reduce(*[(-1, 8), (4, 9)][r]))) == ["error shape-mismatch"]


def test_default_descriptors_before_shape_inference_are_no_types(check):
    def build(g, rank, received=4):
        if rank:
            g.receive(received, source=0)
        else:
            g.add("HcomSend", [g.add("Relu", [g.data(4)])], outputs=[], group=WORLD, dest_rank=1, sr_tag=0)

    assert check(*rank_files(build, stage="PreRunBegin")) == []
    assert "shapes have not been inferred" in check.notes
    declared = rank_files(lambda g, r: g.receive(5, source=0) if r else g.send(4, to=1), stage="PreRunBegin")
    assert check(*declared) == ["error shape-mismatch"]
    renamed = [
        str(Path(path).rename(f"{rank}.pbtxt")) for rank, path in enumerate(rank_files(build, stage="PreRunBegin"))
    ]
    assert check(*renamed) == []


def test_dumps_of_two_levels_are_compared_in_what_both_hold(check):
    graph = graph_of(lambda g, _: g.all_reduce(4, group="tp"))
    assert (
        check(graph.write("a"), graph.write("b", level=2)) == check(graph.write("a"), graph.write("b", level=3)) == []
    )


def halves(g, rank):
    g.all_reduce(4 + rank // 2, group="tp")


def test_what_other_groups_would_explain_is_a_warning(check):
    assert check(*rank_files(halves, size=4, level=2)) == ["warning shape-mismatch"]
    assert "do not name the groups" in check.findings[0]["message"]
    files = rank_files(halves, size=4)
    assert check(*files) == ["warning shape-mismatch"]
    assert "'tp' is ranks 0-3" in check.notes and "--group tp=" in check.findings[0]["remedy"]
    assert check(*files, "--group", "tp=0-1", "--group", "tp=2,3") == []
    assert check.notes.count("assumed") == 0
    assert check(*files, "--group", "tp=0,2", "--group", "tp=1,3") == ["error shape-mismatch"] * 2
    assert check(*files, "--group", "tp=0,1") == ["error outside-group"]


@pytest.mark.parametrize("level", [1, 2])
def test_what_no_groups_would_explain_is_an_error(check, level):
    odd = rank_files(lambda g, rank: g.all_reduce(4 + (rank == 3), group="tp"), size=4, level=level)
    assert check(*odd) == ["error shape-mismatch"]

    def behind_a_warning(g, rank):
        halves(g, rank)
        g.all_reduce(16 + (rank == 3), group="tp")

    assert check(*rank_files(behind_a_warning, size=4, level=level)) == [
        "error missing-collective",
        "warning shape-mismatch",
    ]
    assert "rank 3 would wait for ever at HcomAllReduce_1" in check.findings[0]["message"]


@pytest.mark.parametrize("level", [1, 2])
def test_rank_size_tells_the_size_of_a_group(check, level):
    def build(g, rank):
        g.all_gather(4 + rank % 2, rank_size=2, group="dp")
        g.all_gather(4, rank_size=4)

    assert check(*rank_files(build, size=4, level=level)) == []
    short = rank_files(lambda g, rank: g.all_gather(4, rank_size=4) if rank else g.data(1), size=4, level=level)
    assert check(*short) == ["error missing-collective"]


def test_groups_with_their_own_names_need_no_flag(check):
    def build(g, rank):
        for group in [f"tp{rank // 2}", f"dp{rank % 2}"][:: -1 if rank in (1, 2) else 1]:
            g.all_reduce(4, group=group)

    assert check(*rank_files(build, size=4)) == ["error wait-cycle"]


def test_a_group_that_one_rank_uses_may_have_only_that_rank(check):
    files = rank_files(lambda g, rank: g.all_reduce(4, group="tp") if rank else g.data(1))
    assert check(*files) == ["warning missing-collective"]
    assert check(*files, "--group", "tp=1") == []
    assert check(*files, "--group", "tp=0,1") == ["error missing-collective"]


def test_peers_count_within_their_group(check):
    def build(g, rank):
        g.send(4, to=1, group="pp") if rank < 2 else g.receive(4, source=0, group="pp")

    files = rank_files(build, size=4)
    assert check(*files, "--group", "pp=0,2", "--group", "pp=1,3") == []
    assert {found.split()[0] for found in check(*files) + check(*rank_files(build, size=4, level=2))} == {"warning"}


def test_level_3_counts_the_transfers_of_more_than_two_ranks(check):
    def pipeline(g, rank, last=2):
        received = [g.receive(4, source=rank - 1)] if rank else []
        summed = g.all_reduce(4, after=received)
        if rank < last:
            g.send(4, to=rank + 1, after=[summed])

    assert check(*rank_files(pipeline, size=3, level=3)) == []
    assert "peers of sends and receives" in check.notes
    assert check(*rank_files(lambda g, r: pipeline(g, r, last=3), size=3, level=3)) == ["error unmatched-send"]

    def swapped_behind_transfers(g, rank):
        earlier = [g.send(4, to=0), g.receive(4, source=0)]
        for op in ["HcomAllReduce", "HcomBroadcast"][:: -1 if rank else 1]:
            earlier = [g.add(op, [g.data(4)], after=earlier)]

    assert check(*rank_files(swapped_behind_transfers, size=3, level=3)) == ["warning operator-mismatch"]
    assert "do not name the groups" in check.findings[0]["message"]


def test_one_dump_stands_for_all_ranks_or_is_checked_alone(check):
    (path,) = rank_files(lambda g, _: [g.all_gather(4, rank_size=8), g.all_reduce(4)], size=1)
    assert check(path, "--nproc", "8") == []
    assert check(path, "--nproc", "4") == ["error wrong-rank-size"]
    assert check(path) == [] and "--nproc N" in check.notes
    assert check(rank_files(every_operator)[0]) == []
    (path,) = rank_files(lambda g, _: [g.all_gather(4, rank_size=8), g.all_gather(4, rank_size=4)], size=1)
    assert check(path) == ["error wrong-rank-size"]


def test_a_partitioned_call_runs_its_subgraph_in_its_place(check):
    def build(g, rank, sizes):
        earlier = []
        for number in range(2):
            earlier = [
                g.add("PartitionedCall", name=f"sub_{number}_PartitionedCall_{number}", after=earlier, stream=-1)
            ]
        for number in [[0, 1], [1, 0]][rank]:
            g.subgraph(f"sub_{number}").all_reduce(sizes[rank][number])

    assert check(*rank_files(lambda g, rank: build(g, rank, [[4, 8], [4, 8]]))) == []
    assert check(*rank_files(lambda g, rank: build(g, rank, [[4, 8], [8, 4]]))) == ["error shape-mismatch"]
    assert "subgraph sub_0" in check.findings[0]["places"][0]


def test_a_subgraph_with_no_known_owner_may_run_anywhere(check):
    def build(g, rank):
        g.add("PartitionedCall", after=[g.add("PartitionedCall")])
        g.subgraph("a").all_reduce([4, 8][rank])
        g.subgraph("b").all_reduce([8, 4][rank])

    assert check(*rank_files(build)) == ["warning shape-mismatch"]
    assert "may come anywhere: a, b" in check.notes


@pytest.mark.parametrize("owner", ["If", "StatelessWhile"])
def test_calls_in_branches_and_loops(check, owner):
    def inside(g):
        g.add(owner, [g.data(1)])
        return g.subgraph("first")

    assert check(*rank_files(lambda g, _: inside(g).all_reduce(4))) == []
    assert "branches or loops" in check.notes
    assert check(*rank_files(lambda g, r: inside(g).all_reduce(4 + r))) == ["error shape-mismatch"]
    assert check(*rank_files(lambda g, r: (inside(g) if r else g).all_reduce(4))) == ["warning divergent-condition"]
    assert check(*rank_files(lambda g, r: inside(g).all_reduce(4) if r else g.data(1))) == [
        "warning missing-collective"
    ]

    def by_rank(g, _):
        inside(g).send(4, to=1)
        g.subgraph("second").receive(4, source=0)

    assert {found.split()[0] for found in check(*rank_files(by_rank))} == {"warning"}


def test_collectives_that_are_not_known_are_compared_by_name(check):
    def build(g, rank):
        g.add("HcomRemoteRead", [g.data(4)]) if rank else None
        g.add("HcomAllGatherV", [g.data(4 + rank)], group=WORLD)

    assert check(*rank_files(build)) == []
    assert "not compared: HcomAllGatherV, HcomRemoteRead" in check.notes
    lacking = rank_files(lambda g, rank: g.add("AlltoAllAllGatherBatchMatMul" if rank else "Relu", [g.data(4)]))
    assert check(*lacking) == ["error missing-collective"]


def test_names_cannot_steer_the_terminal(capsys):
    files = rank_files(lambda g, rank: g.all_reduce(4 + rank, name="\x1b[2J", group="\x1b]0;\a"))
    assert (main(["check", *files]), main(["info", *files])) == (1, 0)
    out = capsys.readouterr().out
    assert "\\x1b[2J" in out and "\x1b" not in out


def test_recognising_dumps_imports_nothing_slow():
    code = "import sys; from graphsdk.cli import ge_dumps; print(ge_dumps.are_dumps(sys.argv[1:]), *sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code, *rank_files(halves)], text=True).split()
    assert words[0] == "True" and not {"onnx", "torch"} & set(words)

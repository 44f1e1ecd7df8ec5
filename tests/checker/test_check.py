import random

import numpy as np
import pytest
from support import WORLD

import graphsdk as gs
from graphsdk import DataType, ops


def per_rank(function, size=2):
    graphs = []
    for rank in range(size):
        b = gs.GraphBuilder()
        result = function(b, b.create_input(0, name="x", shape=[2, 4]), rank)
        graphs.append(b.build_and_reset([] if result is None else result))
    return graphs


def codes(graphs, nproc=None):
    return [finding.code for finding in gs.check(graphs, nproc)]


def total(x, group=WORLD):
    return ops.HcomAllReduce(x, "sum", group)


def replicated(b):
    return b.create_input(1, name="r", shape=[2, 4], replicated=True)


BIAS, EYE = np.float32([1, 2, 3, 4]), np.eye(4, dtype=np.float32)
HALF = {"dst_type": DataType.DT_FLOAT16}


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda b, x, r: total(x + BIAS), ["counted-n-times"]),
        (lambda b, x, r: total(ops.MatMul(x, EYE, BIAS)), ["counted-n-times"]),
        (lambda b, x, r: total(ops.Reshape(ops.Cast(x - BIAS + x, **HALF), [-1]) * 3), ["counted-n-times"]),
        (lambda b, x, r: total(x @ EYE + replicated(b)), ["counted-n-times"]),
        (lambda b, x, r: total(x + ops.Relu(total(x))), ["counted-n-times"]),
        (lambda b, x, r: total(ops.AddRmsNorm(x, replicated(b), BIAS).x), ["counted-n-times"]),
        (lambda b, x, r: total(x + b.create_const(BIAS) / 3), ["counted-n-times"]),
        (lambda b, x, r: ops.MatmulAllReduce(x, EYE, BIAS, group=WORLD), ["counted-n-times"]),
        (lambda b, x, r: total(total(x)), ["already-reduced"]),
        (lambda b, x, r: total(ops.Cast(ops.MatmulAllReduce(x, EYE, group=WORLD) @ EYE, **HALF)), ["already-reduced"]),
        (lambda b, x, r: total(x) + BIAS, []),
        (lambda b, x, r: total(x + b.create_const(BIAS) / 2), []),
        (lambda b, x, r: total(x + ops.Cast(0.5 * replicated(b), **HALF)), []),
        (lambda b, x, r: total((x + BIAS) / 2), []),
        (lambda b, x, r: total(x + BIAS) / 2, []),
        (lambda b, x, r: total(x + np.zeros(4, np.float32)), []),
        (lambda b, x, r: total(ops.Relu(x + BIAS) @ EYE), []),
        (lambda b, x, r: total(x + b.create_input(1, shape=[4])), []),
        (lambda b, x, r: total(x + b.create_input(1, shape=[]) * BIAS), []),
        (lambda b, x, r: total(total(x) * x), []),
        (lambda b, x, r: ops.HcomAllReduce(total(x) + BIAS, "max", WORLD), []),
    ],
)
def test_sums_that_count_too_much(function, expected, is_shared):
    graphs = per_rank(function)
    assert codes(graphs[0] if is_shared else graphs, 2) == expected
    assert codes(graphs[0], 1) == []


@pytest.mark.parametrize(
    "function",
    [
        lambda b, x, r: total(x + BIAS if r == 0 else x),
        lambda b, x, r: total(x + BIAS * (r == 0)),
        lambda b, x, r: total(x + BIAS * (r + 1)),
        lambda b, x, r: total([x + (shared := replicated(b)), x * shared][r]),
        lambda b, x, r: total(total(x) * (BIAS * (r + 1))),
    ],
)
def test_what_differs_between_the_ranks_graphs_raises_no_alarm(function):
    assert codes(per_rank(function)) == []


def test_equality_is_tracked_for_each_group():
    def mesh(first, second):
        def function(b, x, rank):
            b.create_group("tp", [[0, 1], [2, 3]])
            b.create_group("dp", [[0, 2], [1, 3]])
            return total(total(x, first), second)

        return codes(per_rank(function)[0], 4)

    assert mesh("tp", "dp") == mesh("tp", WORLD) == []
    assert mesh("tp", "tp") == mesh(WORLD, "dp") == ["already-reduced"] * 2


def test_a_finding_names_ranks_nodes_lines_and_a_remedy():
    (finding,) = gs.check(per_rank(lambda b, x, r: total(x[: 1 + (r == 2)]), 4))
    assert (finding.severity, finding.code, finding.ranks) == ("error", "shape-mismatch", [0, 1, 2, 3])
    assert "float32[1, 4] on ranks 0, 1, 3 against float32[2, 4] on rank 2" in finding.message
    assert f"rank 2: HcomAllReduce_0 ({__file__}:" in str(finding)
    assert "fix: " in str(finding)


def test_conditions_that_are_the_same_everywhere_pass():
    inner = gs.GraphBuilder()
    summed, kept = (inner.build_and_reset(f(inner.create_input(0))) for f in (total, ops.Identity))

    def under(condition):
        return codes(per_rank(lambda b, x, r: ops.If(condition(b, x, r), [x], 1, summed, kept)))

    assert under(lambda b, x, r: total(x)[0, 0]) == under(lambda b, x, r: replicated(b)[0, 0]) == []
    assert under(lambda b, x, r: x) == []  # Only its size counts, and that is fixed.
    assert under(lambda b, x, r: x[0, 0]) == under(lambda b, x, r: r) == ["divergent-condition"]


def test_the_executor_checks_with_the_shapes_of_the_feeds_and_stays_open(world):
    b = gs.GraphBuilder()
    graph = b.build_and_reset([total(b.create_input(0, name="x", shape=["n"]) + 1)])
    executor = world(2)
    with pytest.raises(gs.CheckError, match=r"float32\[1\] on rank 0 against float32\[2\] on rank 1"):
        executor.run(graph, [{"x": [1.0]}, {"x": [1.0, 2.0]}])
    with pytest.warns(gs.CheckWarning, match="counted-n-times") as caught:
        assert executor.run(graph, {"x": [1.0]})[0][0].tolist() == [4]
    assert caught[0].filename == __file__


def test_1024_ranks_with_1000_collectives():
    def function(b, x, rank):
        for _ in range(1000):
            y = total(x)
            x = x * y
        return total(y)

    (finding,) = gs.check(per_rank(function, 1)[0], 1024)
    assert (finding.code, finding.ranks) == ("already-reduced", list(range(1024)))


def random_program(rng):
    """Steps that all ranks take in one order, which cannot hang; then, half the time, one random edit."""
    size = rng.randint(2, 5)
    groups = {WORLD: list(range(size))} | {name: rng.sample(range(size), rng.randint(2, size)) for name in "ab"}
    program = [[] for _ in range(size)]
    for _ in range(rng.randint(1, 7)):
        group = rng.choice(list(groups))
        members = groups[group]
        step = {"group": group, "size": rng.randint(1, 2), "dtype": rng.choice(["DT_FLOAT16", "DT_BF16"])}
        if rng.random() < 0.4:
            source, target = rng.sample(range(len(members)), 2)
            step["tag"] = rng.randint(0, 1)
            program[members[source]].append(step | {"op": "send", "peer": target})
            program[members[target]].append(step | {"op": "receive", "peer": source})
        else:
            kinds = [{"op": "all_reduce", "how": "max"}, {"op": "reduce", "how": "min", "root": 0}, {"op": "gather"}]
            step |= rng.choice([*kinds, {"op": "broadcast", "root": 1}])
            for rank in members:
                program[rank].append(dict(step))
    steps = rng.choice([steps for steps in program if steps])
    at = rng.randrange(len(steps))
    edit = rng.choice([None] * 6 + ["drop", "repeat", "move", "move", "field", "field"])
    if edit == "drop":
        del steps[at]
    elif edit in ("repeat", "move"):
        steps.insert(rng.randrange(len(steps)), steps[at] if edit == "repeat" else steps.pop(at))
    elif edit == "field":
        others = {"size": 3, "dtype": "DT_FLOAT", "how": "prod", "tag": 9, "root": 1 - steps[at].get("root", 0)}
        others |= {"op": "gather"} if "peer" not in steps[at] else {}
        key = rng.choice([key for key in others if key in steps[at]])
        steps[at][key] = others[key]
    return groups, program


def finishes(groups, program):
    """Execute with blocking calls: find any step whose ranks all stand at it, until none is left."""
    queues = [list(steps) for steps in program]
    while True:
        for rank, step in [(rank, queue[0]) for rank, queue in enumerate(queues) if queue]:
            members = groups[step["group"]]
            needed = dict.fromkeys(members, step)
            if step["op"] == "send":
                needed = {rank: step, members[step["peer"]]: step | {"op": "receive", "peer": members.index(rank)}}
            if step["op"] != "receive" and all(queues[other][:1] == [wanted] for other, wanted in needed.items()):
                for other in needed:
                    del queues[other][0]
                break
        else:
            return not any(queues)


def as_graph(groups, steps):
    b = gs.GraphBuilder()
    for name in "ab":
        b.create_group(name, groups[name])
    for step in steps:
        group, dtype = step["group"], DataType[step["dtype"]]
        x = b.create_const(np.ones(step["size"]), data_type=dtype)
        match step["op"]:
            case "send":
                ops.HcomSend(x, group, step["tag"], step["peer"])
            case "receive":
                ops.HcomReceive(b, group, step["tag"], step["peer"], [step["size"]], dtype)
            case "all_reduce":
                ops.HcomAllReduce(x, step["how"], group)
            case "reduce":
                ops.HcomReduce(x, step["root"], step["how"], group)
            case "gather":
                ops.HcomAllGather(x, len(groups[group]), group)
            case "broadcast":
                ops.HcomBroadcast([x], 1, step["root"], group)
    return b.build_and_reset([b.create_const(0)])


@pytest.mark.slow
def test_the_checker_flags_exactly_the_programs_that_cannot_finish(world):
    seen = set()
    for seed in range(2000):
        groups, program = random_program(random.Random(seed))
        graphs = [as_graph(groups, steps) for steps in program]
        found = codes(graphs)
        assert bool(found) != finishes(groups, program), (seed, found)
        seen.update(found)
        if not found and len(graphs) < 5 and seed < 300:
            assert len(world(len(graphs)).run(graphs)) == len(graphs)
    mismatches = {f"{what}-mismatch" for what in ("operator", "shape", "dtype", "reduction", "root", "tag")}
    assert seen == mismatches | {"missing-collective", "unmatched-send", "unmatched-receive", "wait-cycle"}

"""Hand-written pipelines, in which each call of `grad` must take the same sends and receives on every stage."""

import numpy as np
import pytest
import torch
from support import WORLD, assert_close

import graphsdk as gs
from graphsdk import DataType, ops, training

pytestmark = pytest.mark.filterwarnings("error::graphsdk.CheckWarning")

rng = np.random.default_rng(0)
BATCHES, WEIGHTS, BIASES = rng.standard_normal((8, 2, 3)), rng.standard_normal((3, 3, 3)), rng.standard_normal((3, 3))


def total(x):
    return ops.ReduceSum(x, [], noop_with_empty_axes=False)


class Stage:
    """One layer. All transfers have one tag and one shape, so nothing but their order tells them apart."""

    def __init__(self, rank, count=2):
        self.b, self.rank, self.is_last = gs.GraphBuilder(), rank, rank == count - 1
        self.w, self.bias = self.xs = [self.b.create_const(own[rank]) for own in (WEIGHTS, BIASES)]

    def send(self, x):
        return ops.HcomSend(x, WORLD, 0, self.rank + 1)

    def receive(self):
        return ops.HcomReceive(self.b, WORLD, 0, self.rank - 1, [2, 3], DataType.DT_DOUBLE)

    def input(self, number):
        return self.receive() if self.rank else self.b.create_const(BATCHES[number])

    def end(self, x):
        h = ops.Tanh(x @ self.w + self.bias)
        return total(h) if self.is_last else self.send(h)

    def forward(self, number):
        return self.end(self.input(number))


class InTorch:
    def __init__(self, count=2):
        self.xs = [[torch.tensor(own[rank], requires_grad=True) for own in (WEIGHTS, BIASES)] for rank in range(count)]

    def layer(self, rank, x):
        w, bias = self.xs[rank]
        return torch.tanh(torch.as_tensor(x) @ w + bias)

    def loss(self, number):
        h = BATCHES[number]
        for rank in range(len(self.xs)):
            h = self.layer(rank, h)
        return h.sum()

    def gradients(self, rank, loss):
        return torch.autograd.grad(loss, self.xs[rank], create_graph=True, materialize_grads=True)


def graphs_of(build, count=2):
    stages = [Stage(rank, count) for rank in range(count)]
    return [stage.b.build_and_reset(build(stage)) for stage in stages]


def assert_gradients(graphs, losses_of, run=gs.simulate):
    """Each stage must give the gradients of its weight and its bias, for one loss after the other."""
    assert gs.check(graphs) == []
    model = InTorch(len(graphs))
    losses = losses_of(model)
    for rank, results in enumerate(run(graphs)):
        expected = [dx for loss in losses for dx in model.gradients(rank, loss)]
        for got, want in zip(results, expected, strict=True):
            assert_close(got, want.detach().numpy(), 100)


def send_count(graphs):
    return sum(node.direction == "send" for graph in graphs for node in graph.nodes)


def in_order(order, **options):
    """R only receives, F is the rest of a forward pass, B a backward pass, and b the same in two calls."""

    def build(stage):
        inputs, ends, gradients = {}, {}, []
        for kind, number in ((step[0], int(step[1])) for step in order.split()):
            if kind in "RF" and number not in inputs:
                inputs[number] = stage.input(number)
            if kind == "F":
                ends[number] = stage.end(inputs[number])
            for xs in {"B": [stage.xs], "b": [[stage.w], [stage.bias]]}.get(kind, []):
                gradients += gs.grad(ends[number], xs, **options)
        return gradients

    return build


def losses_in(order):
    return lambda model: [model.loss(int(step[1])) for step in order.split() if step[0] in "Bb"]


ONE_F_ONE_B = "F0 F1 B0 F2 B1 F3 B2 B3"


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    ("order", "options"),
    [
        ("F0 B0 F1 B1 F2 B2", {}),
        (ONE_F_ONE_B, {}),
        ("F0 F1 F2 B0 B1 B2", {}),
        ("R0 R1 F0 F1 B0 B1", {}),
        ("F0 F1 F2 B2 B0 B1", {"through": []}),
    ],
)
def test_each_micro_batch_gets_its_gradient_for_one_send_back(order, options, count):
    graphs = graphs_of(in_order(order, **options), count)
    assert_gradients(graphs, losses_in(order))
    assert send_count(graphs) == 2 * order.count("F") * (count - 1)


def test_stages_whose_orders_differ():
    orders = ["F0 F1 B0 F2 B1 B2", "F0 R1 B0 F1 R2 B1 F2 B2", "F0 B0 F1 B1 F2 B2"]
    assert_gradients(graphs_of(lambda stage: in_order(orders[stage.rank])(stage), 3), losses_in(orders[0]))


def test_saved_stages_on_real_ranks(world):
    graphs = [gs.load(graph.save(f"{rank}.pbtxt")) for rank, graph in enumerate(graphs_of(in_order(ONE_F_ONE_B)))]
    assert_gradients(graphs, losses_in(ONE_F_ONE_B), world(2).run)


def test_two_calls_for_one_loss_both_sum_a_shared_variable():
    def graph(rank):
        b = gs.GraphBuilder()
        tied = b.create_variable(2.0, name="tied", replicated=b.create_group("ends", [0, 1]))
        end = tied * ops.HcomReceive(b, WORLD, 0, 0, [], DataType.DT_FLOAT) if rank else ops.HcomSend(tied, WORLD, 0, 1)
        return b.build_and_reset(gs.grad(end, [tied]) + gs.grad(end, [tied]))

    assert gs.simulate([graph(0), graph(1)]) == [[4, 4], [4, 4]]


def test_stages_that_are_tensor_parallel_and_share_a_variable():
    def graph(rank):
        b, (place, half) = gs.GraphBuilder(), divmod(rank, 2)
        tp, ends = b.create_group("tp", [[0, 1], [2, 3]]), b.create_group("ends", [[0, 2], [1, 3]])
        tied = b.create_variable(2.0, name="tied", replicated=[tp, ends])
        own = b.create_const(1.0 + half)
        results = []
        for number in (1.0, 2.0):
            x = ops.HcomReceive(b, WORLD, 0, rank - 2, [], DataType.DT_FLOAT) if place else number
            h = ops.HcomAllReduce(tied * own * x, "sum", tp)
            results.append(h if place else ops.HcomSend(h, WORLD, 0, rank + 2))
        return b.build_and_reset([dx for end in results for dx in gs.grad(end, [tied, own])])

    # Each stage multiplies by tied * (1 + 2), so the loss is 9 * tied**2 * number.
    assert gs.simulate(list(map(graph, range(4)))) == [[36, 12, 72, 24]] * 4


def test_the_graphs_grow_in_proportion_to_the_micro_batches():
    def node_count(count):
        order = " ".join(f"{kind}{number}" for kind in "FB" for number in range(count))
        return sum(len(graph.nodes) for graph in graphs_of(in_order(order), 3))

    assert node_count(8) - node_count(5) == node_count(5) - node_count(2)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(("options", "sends"), [({}, 4), ({"through": []}, 3)])
def test_two_calls_for_each_micro_batch(count, options, sends):
    order = ONE_F_ONE_B.replace("B", "b")
    graphs = graphs_of(in_order(order, **options), count)
    assert_gradients(graphs, losses_in(order))
    assert send_count(graphs) == sends * 4 * (count - 1)


def all_forward(stage):
    ends = [stage.forward(number) for number in range(3)]
    return sum(ends) if stage.is_last else ends[-1]


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("is_in_two_calls", [False, True])
def test_the_last_send_stands_for_all(count, is_in_two_calls):
    def build(stage):
        end = all_forward(stage)
        return gs.grad(end, [stage.w]) + gs.grad(end, [stage.bias]) if is_in_two_calls else gs.grad(end, stage.xs)

    assert_gradients(graphs_of(build, count), lambda model: [sum(map(model.loss, range(3)))])


@pytest.mark.parametrize("penalized", [(0, 1, 2), (0,), (1,), (2,)])
def test_second_derivatives(penalized):
    def build(stage):
        end = all_forward(stage)
        penalty = sum(total(dx * dx) for dx in gs.grad(end, stage.xs))
        if stage.rank not in penalized:
            return gs.grad(end, stage.xs)
        return gs.grad(end + penalty if stage.is_last else penalty, stage.xs)

    def losses_of(model):
        loss = sum(map(model.loss, range(3)))
        return [loss + sum(dx.square().sum() for rank in penalized for dx in model.gradients(rank, loss))]

    assert_gradients(graphs_of(build, 3), losses_of)


def test_a_receive_that_the_loss_ignores_gets_zeros():
    def build(stage):
        ends = [stage.forward(number) for number in range(2)]
        return gs.grad(ends[0 if stage.is_last else 1], stage.xs)

    assert_gradients(graphs_of(build), lambda model: [model.loss(0)])


def test_a_loss_that_is_sent_back_for_logging():
    def build(stage):
        gradients = []
        for number in range(2):
            end = stage.forward(number)
            if stage.is_last:
                ops.HcomSend(end, WORLD, 0, 0)
            else:
                ops.HcomReceive(stage.b, WORLD, 0, 1, [], DataType.DT_DOUBLE)
            gradients += gs.grad(end, stage.xs)
        return gradients

    assert_gradients(graphs_of(build), losses_in("B0 B1"))


def test_the_gradient_of_a_later_receive_is_zero_and_sends_nothing():
    def build(stage):
        inputs = [stage.input(number) for number in range(2)]
        first, second = map(stage.end, inputs)
        zeros = gs.grad(first, [inputs[1]], through=[])
        return [*zeros, *gs.grad(second, stage.xs, through=[])]

    graphs = graphs_of(build)
    assert send_count(graphs) == 4
    assert not any(results[0].any() for results in gs.simulate(graphs))


def with_a_shared_tensor(stage, is_named):
    shared = stage.receive() if stage.is_last else stage.send(stage.w[:2])
    ends = [stage.end(stage.input(number) + shared) if stage.is_last else stage.forward(number) for number in range(2)]
    return [dx for end in ends for dx in gs.grad(end, stage.xs, through=[shared] if is_named else None)]


def shared_tensor_losses(model):
    return [model.layer(1, model.layer(0, BATCHES[number]) + model.xs[0][0][:2]).sum() for number in range(2)]


def with_losses_on_both_stages(stage, is_named):
    if stage.is_last:
        return in_order("F0 F1 B0 B1")(stage)
    hidden = [ops.Tanh(stage.input(number) @ stage.w + stage.bias) for number in range(2)]
    pairs = [(total(h), stage.send(h)) for h in hidden]
    return [dx for loss, send in pairs for dx in gs.grad(loss, stage.xs, through=[send] if is_named else None)]


def losses_of_both_stages(model):
    return [model.loss(number) + model.layer(0, BATCHES[number]).sum() for number in range(2)]


def with_an_ignored_tensor(stage, is_named):
    pairs = [(stage.receive() if stage.is_last else stage.send(stage.w[:2]), stage.forward(at)) for at in range(2)]
    return [dx for ignored, end in pairs for dx in gs.grad(end, stage.xs, through=[ignored] if is_named else None)]


def with_a_penalty_on_each_gradient(stage, is_named):
    results = []
    for end in [stage.forward(number) for number in range(2)]:
        first = gs.grad(end, stage.xs)
        y = end if stage.is_last else total(first[0] * first[0])
        results += gs.grad(y, stage.xs, through=first if is_named else None)
    return results


def penalized_losses(model):
    return [loss + model.gradients(0, loss)[0].square().sum() for loss in map(model.loss, range(2))]


def newest_first(stage, is_named):
    return in_order("F0 F1 B1 B0", through=[] if is_named else None)(stage)


@pytest.mark.parametrize(
    ("build", "losses_of"),
    [
        (with_a_shared_tensor, shared_tensor_losses),
        (with_losses_on_both_stages, losses_of_both_stages),
        (with_an_ignored_tensor, losses_in("B0 B1")),
        (with_a_penalty_on_each_gradient, penalized_losses),
        (newest_first, losses_in("B1 B0")),
    ],
)
@pytest.mark.parametrize("is_named", [False, True])
def test_micro_batches_are_kept_apart_with_through_and_without(build, losses_of, is_named):
    assert_gradients(graphs_of(lambda stage: build(stage, is_named)), losses_of)


def in_parts(order, *, parts=1, y_part=0, shared=0, log=None):
    """Each activation travels in equal parts, after some shared zeros. `log` sends losses to the first stage."""

    def build(stage):
        zeros = [stage.receive() for _ in range(shared if stage.rank == 1 else 0)]
        for _ in range(shared if stage.rank == 0 else 0):
            stage.send(stage.w[:2] * 0)
        ends, gradients = {}, []

        def report(numbers):
            if stage.is_last:
                ops.HcomSend(sum(ends[number] for number in numbers), WORLD, 0, 0)
            elif stage.rank == 0:
                ops.HcomReceive(stage.b, WORLD, 0, log, [], DataType.DT_DOUBLE)

        for kind, *digits in order.split():
            numbers = list(map(int, digits))
            if kind == "L":
                report(numbers)
            elif kind == "B":
                gradients += gs.grad(ends[numbers[0]], stage.xs)
            else:
                x = sum([stage.receive() for _ in range(parts)] + zeros) if stage.rank else stage.input(numbers[0])
                h = ops.Tanh(x @ stage.w + stage.bias)
                ends[numbers[0]] = total(h) if stage.is_last else [stage.send(h / parts) for _ in range(parts)][y_part]
        return gradients

    return build


@pytest.mark.parametrize(
    ("order", "options", "sends"),
    [
        ("F0 B0", {"parts": 2}, 8),
        ("F0 F1 B0 B1", {"parts": 2}, 16),
        ("F0 F1 B1 B0", {"parts": 2, "y_part": 1}, 16),
        ("F0 F1 F2 B2 B0 B1", {}, 12),
        ("F0 B0 F1 B1", {"shared": 1}, 11),
        ("F0 F1 B0 B1", {"shared": 2, "parts": 2}, 22),
        ("F0 F1 B1 L1 B0 L0", {"log": 2}, 10),
        ("F0 F1 L01 B0 B1", {"log": 2}, 9),
        ("F0 B0 F1 B1 F2", {}, 10),
    ],
)
def test_other_layouts_of_micro_batches_need_no_through(order, options, sends):
    graphs = graphs_of(in_parts(order, **options), 3)
    assert_gradients(graphs, losses_in(order))
    assert send_count(graphs) == sends


def test_a_skip_connection():
    def build(stage):
        ends = []
        for number in range(2):
            x = stage.input(number)
            if stage.is_last:
                x += ops.HcomReceive(stage.b, WORLD, 0, 0, [2, 3], DataType.DT_DOUBLE)
            ends.append(stage.end(x))
            if stage.rank == 0:
                ops.HcomSend(x @ stage.w, WORLD, 0, 2)
        return [dx for end in reversed(ends) for dx in gs.grad(end, stage.xs)]

    def loss(model, number):
        skipped = torch.as_tensor(BATCHES[number]) @ model.xs[0][0]
        return model.layer(2, model.layer(1, model.layer(0, BATCHES[number])) + skipped).sum()

    assert_gradients(graphs_of(build, 3), lambda model: [loss(model, 1), loss(model, 0)])


def test_own_losses_over_all_micro_batches_in_two_calls():
    def build(stage):
        hidden = [ops.Tanh(stage.input(number) @ stage.w + stage.bias) for number in range(2)]
        for h in [] if stage.is_last else hidden:
            stage.send(h)
        return [dx for x in stage.xs for dx in gs.grad(total(sum(hidden)), [x])]

    assert_gradients(graphs_of(build), lambda model: [sum(losses_of_both_stages(model))])


def test_a_send_of_integers_can_stand_for_its_micro_batch():
    def build(stage):
        ends = []
        for number in range(2):
            x = stage.input(number)
            end = stage.end(x)
            if stage.is_last:
                ops.HcomReceive(stage.b, WORLD, 0, 0, [2, 3], DataType.DT_INT32)
            ends.append(end if stage.is_last else stage.send(ops.Cast(x, dst_type=DataType.DT_INT32)))
        return [dx for end in ends for dx in gs.grad(end, stage.xs)]

    assert_gradients(graphs_of(build), losses_in("B0 B1"))


def test_a_receiver_that_uses_only_shared_tensors_of_one_sender():
    def build(stage):
        shared = [stage.send(stage.w[:2]) for _ in range(2)] if stage.rank == 1 else []
        shared += [stage.receive() for _ in range(2)] if stage.is_last else []
        ends = []
        for number in range(2):
            x = stage.input(number)
            if stage.is_last:
                x = sum(shared) + ops.HcomReceive(stage.b, WORLD, 0, 0, [2, 3], DataType.DT_DOUBLE)
            ends.append(stage.end(x))
            if stage.rank == 0:
                ops.HcomSend(x @ stage.w, WORLD, 0, 2)
        return [dx for end in ends for dx in gs.grad(end, stage.xs)]

    def loss(model, number):
        return model.layer(2, 2 * model.xs[1][0][:2] + torch.as_tensor(BATCHES[number]) @ model.xs[0][0]).sum()

    assert_gradients(graphs_of(build, 3), lambda model: [loss(model, 0), loss(model, 1)])


def test_a_micro_batch_that_has_no_call():
    order = "F0 F1 F2 B0 B1"
    assert_gradients(graphs_of(in_order(order), 3), losses_in(order))


def with_a_running_total(stage, is_named):
    ends = [stage.forward(number) for number in range(2)]
    ys = [ends[0], sum(ends)] if stage.is_last else ends
    first = gs.grad(ys[0], stage.xs, through=[] if is_named else None)
    sends = [] if stage.is_last else ends
    return first + gs.grad(ys[1], stage.xs, through=sends if is_named else None)


def with_the_last_send_for_each_loss(stage, is_named):
    ends = [stage.forward(number) for number in range(2)]
    return [dx for end in ends for dx in gs.grad(end if stage.is_last or is_named else ends[-1], stage.xs)]


@pytest.mark.parametrize(
    ("build", "losses_of"),
    [
        (with_a_running_total, lambda model: [model.loss(0), model.loss(0) + model.loss(1)]),
        (with_the_last_send_for_each_loss, losses_in("B0 B1")),
    ],
)
def test_what_the_stages_cannot_tell_is_an_error_until_the_calls_say_it(build, losses_of):
    """One of the stages is, node for node, a stage with one call for each micro-batch."""
    with pytest.raises(gs.CheckError, match="fix: .*through="):
        gs.simulate(graphs_of(lambda stage: build(stage, is_named=False)))
    assert_gradients(graphs_of(lambda stage: build(stage, is_named=True)), losses_of)


def test_a_pass_that_is_made_again_keeps_its_names_attributes_and_line():
    stage = Stage(0)
    ends = [stage.forward(number) for number in range(2)]
    with gs.attr_scope({"phase": "first"}):
        (first,) = gs.grad(ends[0].named("out"), [stage.w])
    graph = stage.b.build_and_reset([first.named("dw"), *gs.grad(ends[1], [stage.w])])
    answer, _ = (node for node in graph.nodes if node.direction == "receive")
    assert (answer.provenance.gradient_of, answer.annotations) == ("out", {"phase": "first"})
    assert graph.outputs[0].node.name == "dw"
    assert all(node.source.file == __file__ for node in graph.nodes)


def test_gradients_that_would_be_swapped_are_found_although_tags_and_shapes_fit():
    graphs = graphs_of(lambda stage: in_order(["F0 F1 B0 B1", "F0 F1 B1 B0"][stage.rank], through=[])(stage))
    (finding,) = gs.check(graphs)
    assert finding.code == "gradient-mismatch"
    assert "that of their transfer 1 on rank 0 against that of their transfer 2 on rank 1" in finding.message
    assert [finding.code for finding in gs.check(gs.fixed_point(graphs))] == ["gradient-mismatch"]


def test_neighbours_that_both_send_are_a_wait_cycle():
    (finding,) = gs.check(graphs_of(lambda stage: in_order(["F0 F1 B0 B1", "F0 B0 F1 B1"][stage.rank])(stage)))
    assert finding.code == "wait-cycle" and "one order of forward and backward passes" in finding.remedy


def test_a_call_that_fails_takes_no_exchange():
    def build(stage):
        ends = [stage.forward(number) for number in range(2)]
        gradients = gs.grad(ends[0], stage.xs)
        largest = ops.HcomAllReduce(ends[1] if stage.is_last else total(stage.w), "max", WORLD)
        with pytest.raises(gs.GraphError, match="has no gradient"):
            gs.grad(largest, stage.xs)
        return gradients + gs.grad(ends[1], stage.xs)

    assert_gradients(graphs_of(build), losses_in("B0 B1"))


def test_minimize_takes_through():
    def build(stage):
        stage.w, stage.bias = (stage.b.create_variable(own[stage.rank]) for own in (WEIGHTS, BIASES))
        ends = [stage.forward(number) for number in range(2)]
        return training.minimize(ends[1], training.SGD(0.0), through=[]).gradients

    graphs = graphs_of(build)
    assert_gradients(graphs, losses_in("B1"))
    assert send_count(graphs) == 3


def test_through_is_checked():
    stage = Stage(0)
    send = stage.forward(0)
    with pytest.raises(gs.GraphError, match=r"through must be a list, such as \[send\]"):
        gs.grad(send, stage.xs, through=send)
    with pytest.raises(gs.GraphError, match="list only results of HcomSend"):
        gs.grad(send, stage.xs, through=[stage.w])
    with pytest.raises(gs.GraphError, match="belongs to another builder"):
        gs.grad(send, stage.xs, through=[Stage(0).forward(0)])

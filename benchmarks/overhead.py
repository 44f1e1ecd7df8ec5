"""What a node costs: to run, to build, to dump and load, and to check."""

import tempfile
import time

import numpy as np
import torch
import torch.fx
from common import race, report

import graphsdk as gs
from graphsdk import ops

torch.set_num_threads(1)


def chain(x, y, relu, length):
    for _ in range(length // 4):
        x = relu(x * y + y) - y
    return x


def build(length):
    b = gs.GraphBuilder()
    x, y = (b.create_input(index, name=name, shape=[4, 4]) for index, name in enumerate("xy"))
    return b.build_and_reset([chain(x, y, ops.Relu, length)])


def collectives(count):
    b = gs.GraphBuilder()
    x = y = b.create_input(0, shape=[8])
    for _ in range(count):
        y = ops.HcomAllReduce(x * y, "sum", "hccl_world_group")
    return b.build_and_reset([y])


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


feeds = {name: np.full((4, 4), 0.5, np.float32) for name in "xy"}
tensors, graph, session = list(map(torch.from_numpy, feeds.values())), build(1000), gs.Session()
eager = {"eager torch": lambda: chain(*tensors, torch.relu, 1000)}
report("a chain of 1,000 tiny operators", race({"graphsdk": lambda: session.run(graph, feeds)} | eager, 20))

traced = {"torch.fx": lambda: torch.fx.Tracer().trace(lambda x, y: chain(x, y, torch.relu, 10_000))}
report("building 10,000 nodes", race({"graphsdk": lambda: build(10_000)} | traced, 1, rounds=7))

print("microseconds a node")
with tempfile.TemporaryDirectory() as folder:
    gs.load(build(4).save(f"{folder}/g.pbtxt"))  # imports onnx
    for length in (10_000, 100_000):
        graph, building = timed(build, length)
        path, dumping = timed(graph.save, f"{folder}/g.pbtxt")
        graph, loading = timed(gs.load, path)
        _, running = timed(session.run, graph, feeds)
        steps = {"build": building, "dump": dumping, "load": loading, "compile and run": running}
        print(f"  {length:7} nodes: " + ", ".join(f"{name} {s / length * 1e6:.0f}" for name, s in steps.items()))

print("checking 1,000 collectives a rank")
print(f"  1,024 ranks that share a graph: {timed(gs.check, collectives(1000), 1024)[1]:.2f} s")
for size in (16, 128):
    seconds = timed(gs.check, [collectives(1000) for _ in range(size)])[1]
    print(f"  {size} ranks with their own graphs: {seconds / size * 1e3:.0f} ms a rank")

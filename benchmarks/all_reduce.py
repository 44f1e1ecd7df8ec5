"""An fp32 all-reduce through a Session on two ranks, against plain torch gloo and MPICH. Needs the extra `bench`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import join_torch_distributed, race, report

if "PMI_RANK" not in os.environ:  # MPICH must start the ranks itself; the others then join by hand.
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "table.json")
        table.write_bytes((Path(__file__).parents[1] / "rank_tables" / "a2" / "rank_table_2p.json").read_bytes())
        variables = {"RANK_TABLE_FILE": str(table), "RANK_SIZE": "2", "OMP_NUM_THREADS": "1"}
        command = [
            Path(sys.executable).with_name("mpiexec"),
            "-hosts",
            "127.0.0.1",
            "-n",
            "2",
            sys.executable,
            __file__,
        ]
        sys.exit(subprocess.call(command, env=os.environ | variables | {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}))

import numpy as np
import torch
from mpi4py import MPI

import graphsdk as gs

os.environ["RANK_ID"] = os.environ["PMI_RANK"]
dist = join_torch_distributed()


def measure(size, calls):
    x, b = np.full(size // 4, shm.rank + 1, np.float32), gs.GraphBuilder()
    graph = b.build_and_reset(
        [gs.ops.HcomAllReduce(b.create_input(0, name="x", shape=x.shape), "sum", "hccl_world_group")]
    )
    feeds, in_place, out = {"x": x}, torch.zeros(x.shape), np.empty_like(x)
    assert all((session.run(graph, feeds)[0] == 3).all() for session in (native, shm, gloo))
    contenders = {
        "graphsdk, native, shm": lambda: native.run(graph, feeds),
        "graphsdk, torch, shm": lambda: shm.run(graph, feeds),
        "graphsdk, torch, gloo": lambda: gloo.run(graph, feeds),
        "torch gloo, in place": lambda: dist.all_reduce(in_place),
        "MPICH, into a given buffer": lambda: MPI.COMM_WORLD.Allreduce(x, out),
    }
    times = race(contenders, calls, rounds=21, between=MPI.COMM_WORLD.Barrier)
    if shm.rank == 0:
        report(f"all-reduce of {size >> 10} KB", times)


with gs.Session(transport="shm", engine="native") as native, gs.Session(transport="shm") as shm, gs.Session() as gloo:
    for size, calls in ((4 << 10, 150), (256 << 10, 100), (1 << 20, 50), (4 << 20, 30), (64 << 20, 2)):
        measure(size, calls)

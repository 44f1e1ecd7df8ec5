"""From the command to the end of a first all-reduce on 8 ranks, against torchrun."""

import os
import statistics
import subprocess
import sys
import time

from common import report

RANKS = "8"

if sys.argv[1:] == ["graphsdk"]:
    import graphsdk as gs

    b = gs.GraphBuilder()
    with gs.Session() as session:
        session.run(b.build_and_reset([gs.ops.HcomAllReduce(b.create_const(1.0), "sum", "hccl_world_group")]))
        os.write(1, f"{time.time()}\n".encode())
elif sys.argv[1:] == ["torchrun"]:
    import torch

    torch.distributed.init_process_group("gloo")
    torch.distributed.all_reduce(torch.ones(1))
    os.write(1, f"{time.time()}\n".encode())
    torch.distributed.destroy_process_group()
else:
    commands = {
        "graphsdk": ["graphsdk", "launch", "--nproc", RANKS],
        "torchrun": ["torch.distributed.run", "--nproc-per-node", RANKS, "--master-addr", "127.0.0.1"],
    }
    times = {name: [] for name in commands}
    for _ in range(3):
        for name, command in commands.items():
            start, environment = time.time(), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
            done = subprocess.run(
                [sys.executable, "-m", *command, __file__, name], capture_output=True, check=True, env=environment
            )
            times[name].append(max(map(float, done.stdout.split())) - start)
    report(f"{RANKS} ranks to their first all-reduce", {name: statistics.median(t) for name, t in times.items()})

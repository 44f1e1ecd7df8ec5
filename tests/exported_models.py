"""Running exported models: one rank in this process, or several under torchrun where graphsdk cannot be imported."""

import importlib
import itertools
import json
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from support import bfloat16, run

import graphsdk as gs

_NUMBERS = itertools.count()
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def runtime(folder, module):
    """A module of the export's own runtime. All exports have the same, so the first one's stays imported."""
    if "export_runtime" not in sys.modules:
        sys.path.insert(0, str(Path(folder).absolute()))
        importlib.import_module("export_runtime")
        sys.path.pop(0)
    return importlib.import_module(f"export_runtime.{module}")


def export(graphs, **options):
    with mock.patch("os.fsync"):  # Waiting for the disk would take longer than all else in hundreds of exports.
        return gs.export_torch(graphs, Path(f"export{next(_NUMBERS)}").absolute(), **{"sample": False} | options)


def loaded(folder, **options):
    return runtime(folder, "rank").ExportedRank(folder, **options)


def as_array(tensor):
    return tensor.float().numpy().astype(bfloat16) if tensor.dtype is torch.bfloat16 else tensor.numpy()


def outputs_of(rank, feed=None):
    """Run with another default device than the model's, so that a tensor which is made without one is noticed."""
    with torch.device("meta"):
        outputs = rank.run(feed)
    return [as_array(output) for output in outputs.values()]


def source_of(folder):
    return "\n".join(path.read_text() for path in sorted(Path(folder).glob("model*.py")))


def without_graphsdk():
    """The environment of processes in which `import graphsdk` fails."""
    folder = Path("no_graphsdk").absolute()
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text("import sys\n\nsys.modules['graphsdk'] = None\n")
    return {"PYTHONPATH": folder, "OMP_NUM_THREADS": 1}


def torchrun(nproc, *command):
    on_loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return run(*TORCHRUN, *on_loopback, "--nproc-per-node", nproc, *command, **without_graphsdk())


def run_script(nproc, folder, body):
    """Run a user's script, which has ExportedRank, numpy and torch, on each rank."""
    header = f"import sys\nsys.path.insert(0, {str(folder)!r})\nimport numpy as np\nimport torch\n"
    Path("user.py").write_text(f"{header}from export_runtime.rank import ExportedRank\n{textwrap.dedent(body)}")
    finished = torchrun(nproc, "user.py")
    assert finished.returncode == 0, finished.stderr
    return finished


def run_together(nproc, jobs):
    """Run several exports on the same processes. `jobs` maps a folder to each step's feeds, as `simulate` takes them.

    Returns `result[folder][step][rank][index]`.
    """
    for folder, steps in jobs.items():
        for step, feeds in enumerate(steps):
            for rank in range(nproc):
                np.savez(folder / f"in{step}.{rank}.npz", **(feeds[rank] if isinstance(feeds, list) else feeds))
    counts = {str(folder): len(steps) for folder, steps in jobs.items()}
    script = f"""
        for folder, steps in {json.dumps(counts)}.items():
            rank = ExportedRank(folder, timeout=120, check_shapes=True)
            for step in range(steps):
                feed = dict(np.load(f"{{folder}}/in{{step}}.{{rank.world.rank}}.npz"))
                torch.save(rank.run(feed), f"{{folder}}/out{{step}}.{{rank.world.rank}}.pt")
    """
    run_script(nproc, next(iter(jobs)), script)

    def read(path):
        return [as_array(output) for output in torch.load(path).values()]

    return {
        folder: [[read(folder / f"out{step}.{rank}.pt") for rank in range(nproc)] for step in range(len(steps))]
        for folder, steps in jobs.items()
    }

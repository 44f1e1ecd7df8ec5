import gc
import os

import pytest
import torch
from hypothesis import settings
from namespaces import two_namespaces

import graphsdk as gs

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

_PREFIXES = ("RANK_", "DEVICE_ID", "HCCL_", "MASTER_", "DUMP_G", "ASCEND_", "GRAPHSDK_", "NPU_COLLECT")
for name in [name for name in os.environ if name.startswith(_PREFIXES)]:
    del os.environ[name]
if "TEST_INSTRUCTION_SET" in os.environ:  # test_instruction_sets.py sets it.
    os.environ["GRAPHSDK_INSTRUCTION_SET"] = os.environ["TEST_INSTRUCTION_SET"]

# Two tests run at a time, and threads that spin for work would take each other's cores.
os.environ["OMP_WAIT_POLICY"] = "passive"
torch.set_num_threads(1)


def pytest_collection_finish():
    """Or the collector would walk through torch and transformers again and again while graphs are built."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def own_name(request):
    """For variables on the ranks that tests share, which keep them by name."""
    return lambda name: f"{request.node.name} {name}"


@pytest.fixture
def spaces():
    with two_namespaces() as names:
        yield names


@pytest.fixture(scope="session")
def world(shared_executors):
    return shared_executors


@pytest.fixture(scope="session")
def shared_executors():
    """`world(n)` is an Executor of n ranks, which tests share. One that a failure closed is replaced."""
    executors = {}

    def get(size, transport="gloo", engine="torch"):
        key = (size, transport, engine)
        if key not in executors or executors[key].closed:
            executors[key] = gs.Executor(nproc=size, timeout=30, transport=transport, engine=engine)
        return executors[key]

    yield get
    for executor in executors.values():
        executor.close()

import contextlib
import shutil
import warnings
from pathlib import Path

import pytest
from tiny_models import BACKENDS, model_for_gguf, tiny_model

from graphsdk.models import generation


@pytest.fixture
def tiny(tmp_path_factory):
    """`tiny(name)` is the folder of a tiny model that tests share."""
    return lambda name: tiny_model(name, tmp_path_factory.getbasetemp())


@pytest.fixture
def shared_ranks(world, monkeypatch):
    """Let `generate` use the ranks that the tests share, because starting its own takes seconds."""

    class Shared(contextlib.nullcontext):
        def __init__(self, rank_table, *, nproc, engine, **_):
            super().__init__()
            self.world_size, self.ranks = nproc, list(range(nproc))
            self.engine = engine

        def closing_on_failure(self):
            return self

        def start(self, preloads):
            self._call_on_ranks = world(self.world_size, BACKENDS[self.engine], self.engine)._call_on_ranks

    monkeypatch.setattr(generation, "PendingExecutor", Shared)


@pytest.fixture
def copy_of(tmp_path_factory):
    """`copy_of(name)` is a tiny model in the folder `model`, which the test may change."""

    def copy(name):
        make = model_for_gguf if "bert" in name else tiny_model
        return Path(shutil.copytree(make(name, tmp_path_factory.getbasetemp()), "model"))

    return copy


@pytest.fixture(autouse=True)
def no_unexpected_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module="graphsdk")
        yield

import shutil
import warnings
from pathlib import Path

import pytest
from tiny_models import model_for_gguf, tiny_model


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

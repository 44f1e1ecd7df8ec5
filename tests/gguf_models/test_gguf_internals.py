"""Reading files with a gguf package whose undocumented details have changed."""

import importlib.metadata

import gguf
import numpy as np
import pytest
from gguf_files import write_llama

from graphsdk import ConfigError, FileError, ModelError
from graphsdk.formats.gguf.files import read_gguf
from graphsdk.models.catalog import open_checkpoint
from graphsdk.support import gguf_internals


def forget_cached_answers():
    gguf_internals.can_decode.cache_clear()
    gguf_internals._architecture_keys.cache_clear()


@pytest.fixture(autouse=True)
def leave_no_cached_answers():
    yield
    forget_cached_answers()


@pytest.mark.parametrize("change", ["removed", "emptied"])
def test_without_the_list_of_keys_only_a_file_with_an_unfamiliar_key_is_refused(monkeypatch, change):
    plain = write_llama("plain.gguf")
    unusual = write_llama("unusual.gguf", keys={"llama.ssm.state_size": 4})
    with pytest.raises(ModelError, match="llama.ssm.state_size = 4 .* not implemented"):
        open_checkpoint(unusual)

    if change == "removed":
        monkeypatch.delattr(gguf, "Keys")
    else:
        monkeypatch.setattr(gguf, "Keys", type("Keys", (), {}))
    forget_cached_answers()
    assert open_checkpoint(plain).config["hidden_size"] == 32
    with pytest.raises(ConfigError, match=f"gguf {importlib.metadata.version('gguf')} .*ssm.state_size.*pip install"):
        open_checkpoint(unusual)


def test_a_missing_decoder_is_named_whatever_the_package_raises(monkeypatch):
    writer = gguf.GGUFWriter("m.gguf", "llama")
    writer.add_tensor("weight", np.zeros((1, 210), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q6_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert read_gguf("m.gguf").tensors["weight"].read().shape == (1, 256)

    monkeypatch.delattr(gguf.quants, "_type_traits")
    forget_cached_answers()
    with pytest.raises(FileError, match="unsupported type Q6_K.*upgrade gguf"):
        read_gguf("m.gguf")

"""Models that llama-gguf-split has cut into several files."""

import os
import shutil
from pathlib import Path

import llama_cpp_programs as llama_cpp
import numpy as np
import pytest
from gguf_files import feeds, last_logits, stored_keys, write_llama

import graphsdk as gs
from graphsdk.cli import main


def split(path, name, most_tensors, *flags):
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", most_tensors, *flags, path, name)
    return sorted(Path().glob(f"{name}-*.gguf"))


@pytest.mark.parametrize("options", [[5], [11], [12], [6, "--no-tensor-first-split"]])
def test_the_first_part_stands_for_the_whole_model(options):
    """With 11, the last part holds just the head, so that the first alone looks like a tied model."""
    parts = split(write_llama("whole.gguf"), "m", *options)
    np.testing.assert_array_equal(last_logits(parts[0]), last_logits("whole.gguf"))


def test_ranks_read_their_weights_from_all_parts(world):
    first = split(write_llama("whole.gguf"), "m", 5)[0]
    results = world(2).run(gs.shard(gs.models.build_graph(first), 2), feeds(first))
    np.testing.assert_allclose(results[1][0][0, -1], last_logits("whole.gguf"), atol=1e-5)


def test_merged_parts_and_links_to_parts_open():
    parts = split(write_llama("whole.gguf"), "m", 5)
    llama_cpp.run("llama-gguf-split", "--merge", parts[0], "merged.gguf")
    for number, part in enumerate(parts):  # as in the hub's cache
        part.symlink_to(part.rename(f"blob{number}"))
    for path in ("merged.gguf", parts[0]):
        np.testing.assert_array_equal(last_logits(path), last_logits("whole.gguf"))


def test_quantize_makes_one_file_of_the_parts_and_overwrites_none(capsys):
    parts = split(write_llama("whole.gguf"), "m", 6, "--no-tensor-first-split")
    assert main(["quantize", str(parts[0]), "from_parts.gguf", "q8_0"]) == 0
    assert main(["quantize", "whole.gguf", "from_whole.gguf", "q8_0"]) == 0
    assert Path("from_parts.gguf").read_bytes() == Path("from_whole.gguf").read_bytes()
    assert "split.count" not in stored_keys("from_parts.gguf")
    for part in parts:
        assert main(["quantize", str(parts[0]), str(part), "q8_0"]) == 1
        assert "is the input" in capsys.readouterr().err


def test_a_later_renamed_missing_or_short_part_is_named():
    first, second, third = split(write_llama("whole.gguf"), "m", 5)
    with pytest.raises(gs.FileError, match="is part 2 of 3 of a split model; name the first part, m-00001-of-00003"):
        gs.models.build_graph(second)
    with pytest.raises(gs.FileError, match="renamed.gguf is the first of 3 parts"):
        gs.models.build_graph(shutil.copy(first, "renamed.gguf"))
    os.truncate(third, third.stat().st_size - 100)
    with pytest.raises(gs.FileError, match="m-00003-of-00003.gguf is cut short"):
        gs.models.build_graph(first)
    third.unlink()
    with pytest.raises(gs.FileError, match="m-00003-of-00003.gguf is missing"):
        gs.models.build_graph(first)


def test_a_foreign_part_is_named():
    first, second, third = split(write_llama("whole.gguf"), "m", 5)
    tied = write_llama("tied.gguf", tensors={"output.weight": None})
    for foreign, cause in [
        (third, "its split.no is 2, not 1"),
        ("whole.gguf", "its split.no is None"),
        (split("whole.gguf", "halves", 6)[1], "its split.count is 2, not 3"),
        (split(tied, "other", 5)[1], "its split.tensors.count is 11, not 12"),
        (split("whole.gguf", "thirds", 4)[1], "an earlier part has its tensor"),
    ]:
        shutil.copy(foreign, second)
        with pytest.raises(gs.FileError, match=f"m-00002-of-00003.gguf is not a part of .*: {cause}"):
            gs.models.build_graph(first)


def test_a_file_that_counts_more_tensors_than_it_has_is_no_tied_model():
    write_llama(keys={"split.count": 1, "split.tensors.count": 12}, tensors={"output.weight": None})
    with pytest.raises(gs.FileError, match="not a whole model: split.tensors.count is 12, but 11"):
        gs.models.build_graph("m.gguf")

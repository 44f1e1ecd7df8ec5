"""`graphsdk quantize` and `embed`, against transformers, the gguf package and llama.cpp."""

import functools
import json
import os
import re
import shutil
import sys
import warnings
from pathlib import Path

import gguf
import llama_cpp_programs as llama_cpp
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from support import DATA, GRAPHSDK, run, write_script
from tiny_models import MINI, SMOL, downloaded, greedy, model_for_gguf, reference, tiny_model

import graphsdk as gs
from graphsdk.cli import main
from graphsdk.models.catalog import open_checkpoint

TYPES = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
TEXTS = [
    "The quick brown fox jumps over the lazy dog.",
    "Hi",
    "It's naïve, in 2026, to sleep on 1234 dogs; so it goes.",
]
DECODERS = ["llama", "llama3", "qwen2"]
pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def tiny(tmp_path_factory):
    return lambda name: model_for_gguf(name, tmp_path_factory.getbasetemp())


@functools.cache
def _converted(model, kind, root):
    path = root / f"{Path(model).name} {kind}.gguf"
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert main(["quantize", str(model), str(path), kind]) == 0
    return path


@pytest.fixture
def converted(tmp_path_factory):
    return lambda model, kind: _converted(model, kind, tmp_path_factory.getbasetemp())


def with_rounded_weights(model, kind):
    """Row by row, so that the order of the rows in a file does not matter."""
    code = gguf.GGMLQuantizationType[kind.upper()]
    for name, weight in model.named_parameters():
        if weight.dim() == 2 and (kind == "f16" or weight.shape[1] % 32 == 0) and "token_type" not in name:
            weight.data = torch.tensor(gguf.dequantize(gguf.quantize(weight.detach().numpy(), code), code))
    return model


@functools.cache
@torch.no_grad()
def embeddings_by_transformers(model, kind="f32"):
    encoder, tokenize = (
        with_rounded_weights(transformers.AutoModel.from_pretrained(model), kind),
        transformers.AutoTokenizer.from_pretrained(model),
    )
    means = [encoder(**tokenize(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in TEXTS]
    return torch.nn.functional.normalize(torch.stack(means)).double().numpy()


def lowest_cosine(got, want):
    np.testing.assert_allclose(np.linalg.norm(got, axis=1), 1, atol=1e-5)
    return (np.asarray(got, float) * want).sum(1).min()


@pytest.mark.parametrize(("size", "engine"), [(1, "torch"), (2, "torch"), (1, "onnxruntime"), (2, "onnxruntime")])
@pytest.mark.slow
def test_minilm_in_fp32(world, size, engine):
    got = gs.models.embed(downloaded(MINI), TEXTS, world(size, engine=engine))
    assert lowest_cosine(got, embeddings_by_transformers(MINI)) >= 0.99999


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.slow
def test_minilm_quantized(world, converted, kind):
    path = converted(downloaded(MINI), kind)
    for size, engine in ((1, "onnxruntime"), (2, "onnxruntime"), (2, "torch")):
        assert (
            lowest_cosine(
                gs.models.embed(path, TEXTS, world(size, engine=engine)), embeddings_by_transformers(MINI, kind)
            )
            >= 0.999
        )


@pytest.mark.parametrize("kind", ["f32", "f16", "q4_1"])
@pytest.mark.parametrize("name", DECODERS)
def test_a_file_is_all_that_a_decoder_needs(world, tiny, converted, name, kind):
    path, tokenizer = converted(tiny(name), kind), transformers.PreTrainedTokenizerFast.from_pretrained(tiny(name))
    own = open_checkpoint(path).tokenizer()
    for text in TEXTS:
        assert own.encode(text).ids == tokenizer.encode(text)
        assert own.decode(own.encode(text).ids) == text
    prompt = tokenizer.encode(TEXTS[2])
    want = with_rounded_weights(reference(tiny(name)), kind)(torch.tensor([prompt])).logits.detach()
    for size in (1, 3):
        (got,) = world(size).run(gs.shard(gs.models.build_graph(path), size), {"tokens": [prompt], "position": 0})[0]
        np.testing.assert_allclose(got, want, atol=2e-4)
    assert "tokenizer.huggingface.json" not in gguf.GGUFReader(path).fields


def test_the_report_and_the_types_in_the_file(tiny, capsys):
    assert main(["quantize", str(tiny("bert")), "out/m.gguf", "Q5_0"]) == 0
    lines, tensors = capsys.readouterr().out.splitlines(), gguf.GGUFReader("out/m.gguf").tensors
    assert [line.split()[0] for line in lines[1:-1]] == [tensor.name for tensor in tensors]
    for line, tensor in zip(lines[1:], tensors, strict=False):
        is_packed = len(tensor.shape) == 2 and not re.search("ffn_down|token_types", tensor.name)
        assert tensor.tensor_type.name == ("Q5_0" if is_packed else "F32")
        assert re.search(r"\]\s+f32\s+" + (r"q5_0\s+[34]\.\d\d%$" if is_packed else r"f32\s+0\.00%"), line)
        assert ("rows of 70 are not a multiple of 32" in line) == ("ffn_down.weight" in line)
    assert re.fullmatch(r"wrote out/m.gguf: [\d.]+ [KM]iB -> [\d.]+ KiB in [\d.]+ s", lines[-1])
    want = embeddings_by_transformers(tiny("bert"), "q5_0")
    with gs.Session() as exact:
        assert lowest_cosine(gs.models.embed("out/m.gguf", TEXTS, exact), want) > 0.99999
    assert lowest_cosine(gs.models.embed("out/m.gguf", TEXTS), want) > 0.9999  # The native engine rounds activations.


@pytest.mark.parametrize("name", ["bert", "llama3"])
def test_an_f32_file_quantizes_to_what_the_model_does(tiny, converted, name):
    assert main(["quantize", str(converted(tiny(name), "f32")), "again.gguf", "q8_0"]) == 0
    assert Path("again.gguf").read_bytes() == converted(tiny(name), "q8_0").read_bytes()


def test_a_released_file_still_opens_whole():
    expected = json.loads((DATA / "gguf_1" / "expected.json").read_text())
    assert lowest_cosine(gs.models.embed(DATA / "gguf_1" / "bert.gguf", TEXTS), np.array(expected)) > 0.99999


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_released_language_model_gives_what_it_gave():
    path, expected = DATA / "gguf_1" / "llama.gguf", json.loads((DATA / "gguf_1" / "llama.json").read_text())
    checkpoint = open_checkpoint(path)
    assert checkpoint.tokenizer().encode(expected["text"]).ids == expected["tokens"]
    assert checkpoint.end_tokens() == expected["end_tokens"]
    (logits,) = gs.simulate(gs.models.build_graph(path), {"tokens": [expected["tokens"]], "position": 0})[0]
    np.testing.assert_allclose(logits[0, -1, :16], expected["logits"], atol=1e-4)


def generated(model, *flags, prompt=TEXTS[0]):
    result = run(*GRAPHSDK, "generate", model, "--prompt", prompt, "--max-new-tokens", 12, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_generate_quantizes_while_loading_as_quantize_does(tiny, converted):
    prompt = transformers.PreTrainedTokenizerFast.from_pretrained(tiny("llama")).encode(TEXTS[0])
    want, _ = greedy(with_rounded_weights(reference(tiny("llama")), "q4_0"), prompt, 12)
    assert want != greedy(reference(tiny("llama")), prompt, 12)[0]
    assert generated(tiny("llama"), "--quantize", "Q4_0", "--engine", "torch", "--nproc", 2)["token_ids"] == want
    assert generated(converted(tiny("llama"), "q4_0"), "--engine", "torch")["token_ids"] == want


@pytest.mark.parametrize("kind", [*TYPES, "f16", "f32"])
@pytest.mark.slow
def test_llama_cpp_embeds_alike(converted, kind):
    path = converted(downloaded(MINI), kind)
    assert lowest_cosine(llama_cpp.embeddings(path, TEXTS), gs.models.embed(path, TEXTS)) > 0.999


@pytest.mark.parametrize("name", DECODERS)
def test_llama_cpp_reads_each_decoders_settings_and_vocabulary_alike(tiny, converted, name):
    prompt = transformers.PreTrainedTokenizerFast.from_pretrained(tiny(name)).encode(TEXTS[2])
    with torch.no_grad():
        want = torch.nn.functional.normalize(
            reference(tiny(name)).model(torch.tensor([prompt])).last_hidden_state[:, -1]
        )
    got = llama_cpp.embeddings(converted(tiny(name), "f32"), TEXTS[2:], "--pooling", "last")
    assert lowest_cosine(got, want.numpy()) > 0.9999


@pytest.mark.slow
def test_llama_cpp_continues_a_text_alike(converted):
    path, prompt = converted(downloaded(SMOL), "q8_0"), "Count: 1, 2, 3, 4,"
    theirs = llama_cpp.continued(path, prompt, 12).removeprefix(prompt)
    assert theirs.strip() == generated(path, "--nproc", 2, prompt=prompt)["text"].strip() == "5, 6, 7, 8,"
    assert "Paris" in generated(path, "--chat", prompt="What is the capital of France?")["text"]


@pytest.mark.slow
def test_a_real_model_that_llama_cpp_quantized_and_split_continues_alike(converted):
    llama_cpp.run("llama-quantize", converted(downloaded(SMOL), "f16"), "whole.gguf", "Q4_K_M")
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 200, "whole.gguf", "m")
    path, prompt = "m-00001-of-00002.gguf", "Count: 1, 2, 3, 4,"
    theirs = llama_cpp.continued(path, prompt, 12).removeprefix(prompt)
    assert theirs.strip() == generated(path, "--nproc", 2, prompt=prompt)["text"].strip() == "5, 6, 7, 8,"


def test_llama_cpp_quantizes_alike(tiny, converted):
    llama_cpp.run("llama-quantize", "--pure", converted(tiny("llama"), "f32"), "q8_0.gguf", "q8_0")
    feeds = {"tokens": [[1, 300, 301]], "position": 0}
    theirs, ours = (
        gs.simulate(gs.models.build_graph(p), feeds)[0][0] for p in ("q8_0.gguf", converted(tiny("llama"), "q8_0"))
    )
    np.testing.assert_allclose(theirs, ours, atol=1e-3)


@pytest.mark.slow
def test_embed_takes_arguments_or_the_lines_of_a_file(tiny, capsys):
    result = run(*GRAPHSDK, "embed", tiny("bert"), "--nproc", 2, TEXTS[0], "--json", "--", *TEXTS[1:])
    expected = embeddings_by_transformers(tiny("bert"))
    assert lowest_cosine(json.loads(result.stdout)["embeddings"], expected) > 0.99999
    Path("texts").write_text("\r\n".join([TEXTS[0], "", *TEXTS[1:], "dog " * 99, "", ""]), "utf-16")
    assert main(["embed", str(tiny("bert")), "--file", "texts", "--engine", "torch"]) == 0
    out, err = capsys.readouterr()
    assert len(rows := np.loadtxt(out.splitlines())) == 5 and "text 5: cut to 40 tokens" in err
    assert lowest_cosine(rows[[0, 2, 3]], expected) > 0.99999


def test_many_texts_keep_their_order_across_batches(tiny):
    got = gs.models.embed(tiny("bert"), TEXTS * 70)
    assert lowest_cosine(got, np.tile(embeddings_by_transformers(tiny("bert")), (70, 1))) > 0.99999
    assert gs.models.embed(tiny("bert"), []).shape == (0, 128)


def refusal(capsys, *arguments):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert main(list(map(str, arguments))) == 1
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    return capsys.readouterr().err


def test_an_unknown_type_lists_the_valid_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["quantize", "model", "out.gguf", "q3"])
    assert "use one of q4_0, q4_1, q5_0, q5_1, q8_0, f16, f32" in capsys.readouterr().err


def test_a_file_that_is_cut_anywhere_or_foreign_is_named(tiny, converted, capsys):
    whole = converted(tiny("bert"), "f16").read_bytes()
    for length in (4, 10, 30, 200, 2000, 9000, len(whole) - 40):
        Path("in.gguf").write_bytes(whole[:length])
        assert "in.gguf is cut short" in refusal(capsys, "quantize", "in.gguf", "out.gguf", "q4_0")
    for content in (b"", b"PK\3\4" + whole):
        Path("in.gguf").write_bytes(content)
        assert "in.gguf is not a GGUF file" in refusal(capsys, "embed", "in.gguf", "text")


@pytest.mark.filterwarnings("ignore:.*does not know")
def test_damage_to_a_header_is_an_error_or_harmless(tiny, converted):
    whole, rng = converted(tiny("llama3"), "q8_0").read_bytes(), np.random.default_rng(0)
    end = gguf.GGUFReader(converted(tiny("llama3"), "q8_0")).data_offset
    refused = 0
    for at in [*rng.integers(0, 900, 120), *rng.integers(end - 2200, end, 120)]:
        Path("in.gguf").write_bytes(whole[:at] + rng.bytes(1) + whole[at + 1 :])
        try:
            gs.models.build_graph("in.gguf", capacity=1)
            open_checkpoint("in.gguf").tokenizer()
        except gs.GraphSDKError:
            refused += 1
    assert refused > 100


@pytest.mark.slow
def test_nan_is_named_and_an_older_output_survives(tiny, capsys):
    shutil.copytree(tiny("llama"), "model")
    tensors = safetensors.numpy.load_file("model/model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][5, 7] = np.nan
    safetensors.numpy.save_file(tensors, "model/model.safetensors")
    Path("out.gguf").write_text("older")
    assert "the tensor blk.1.ffn_up.weight: it holds NaN" in refusal(capsys, "quantize", "model", "out.gguf", "q4_0")
    assert re.search("up_proj.* holds NaN", refusal(capsys, "generate", "model", "--prompt", "a", "--quantize", "q4_0"))


def test_other_refusals(tiny, converted, capsys, tmp_path_factory):
    shutil.copy(converted(tiny("bert"), "f32"), "in.gguf")
    shutil.copytree(tiny("llama"), "model")
    os.symlink("in.gguf", "link.gguf")
    Path("latin").write_bytes(b"fine\ncaf\xe9")
    packed = converted(tiny("llama"), "q4_0")
    for arguments, message in [
        *((["quantize", "in.gguf", out, "q4_0"], "is the input") for out in ("in.gguf", "./link.gguf")),
        *(
            (["quantize", "model", f"model/{out}", "q4_0"], "is the input")
            for out in ("config.json", "model.safetensors")
        ),
        (["quantize", "in.gguf", "model", "q4_0"], "is a folder"),
        (["quantize", "in.gguf", "latin/out.gguf", "q4_0"], "cannot write"),
        (["quantize", "absent.gguf", "out.gguf", "q4_0"], "neither a model's folder, a GGUF file"),
        (["quantize", packed, "out.gguf", "q8_0"], "already quantized"),
        (["quantize", tiny_model("gpt2", tmp_path_factory.getbasetemp()), "out.gguf", "q8_0"], "architecture 'gpt2'"),
        (["generate", packed, "--prompt", "a", "--quantize", "q8_0"], "already quantized"),
        (["generate", "in.gguf", "--prompt", "a"], "use graphsdk embed"),
        (["embed", "model", "a"], "embeddings need a bert model"),
        (["embed", "in.gguf", "--file", "latin"], "line 2 of latin is not UTF-8"),
    ]:
        assert message in refusal(capsys, *arguments)


def test_a_full_disk_leaves_no_file(tiny):
    script = f"""
        import resource
        from graphsdk.cli import main
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        sys.exit(main(["quantize", {str(tiny("bert"))!r}, "out/m.gguf", "f32"]))
    """
    result = run(sys.executable, write_script(script))
    assert (result.returncode, "cannot write out/m.gguf" in result.stderr, os.listdir("out")) == (1, True, [])

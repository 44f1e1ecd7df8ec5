"""A folder's tokenizer and chat template against transformers."""

import json
from pathlib import Path

import pytest
import tokenizers
import transformers
from tiny_models import CORPUS, edit_json, trained_tokenizer

import graphsdk as gs
from graphsdk.models.catalog import open_checkpoint
from graphsdk.models.text import Vocabulary

TEXTS = [
    CORPUS[0],
    "  The Dog",
    "nai\N{COMBINING DIAERESIS}ve 你好 \N{LLAMA}",
    "the<end>dog <end> dog<start>the </s><s> [SEP]the<|endoftext|>",
    "a <new> b<new>c <NEW> <other> dogs",
]
FAMILIES = {"llama": "llama", "gpt2": "gpt2", "qwen2": "qwen2", "bert": "bert", "cased bert": "bert"}
NEXT = "the first free number"


def write_folder(name, files):
    """A tokenizer.json, and beside it only the files given."""
    folder = Path("model")
    folder.mkdir()
    tokenizer = trained_tokenizer(name).backend_tokenizer
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "config.json", model_type=FAMILIES[name])
    for file, values in files.items():
        text = json.dumps(values).replace(f'"{NEXT}":', f'"{tokenizer.get_vocab_size()}":')
        edit_json(folder / f"{file}.json", **json.loads(text.replace(f'"{NEXT}"', str(tokenizer.get_vocab_size()))))
    return folder


def assert_follows_transformers(folder):
    theirs, checkpoint = transformers.AutoTokenizer.from_pretrained(folder), open_checkpoint(folder)
    ours = checkpoint.tokenizer()
    assert checkpoint.special_tokens() == theirs.special_tokens_map
    for text in TEXTS:
        tokens = theirs.encode(text)
        assert ours.encode(text).ids == tokens, text
        assert ours.decode(tokens) == theirs.decode(tokens, skip_special_tokens=True)


LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<start>", "eos_token": "<end>"}
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", {}),
        ("llama", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("llama", LLAMA | {"legacy": False, "add_bos_token": True, "add_eos_token": False}),
        ("llama", LLAMA | {"legacy": True, "eos_token": "<start>", "add_bos_token": True, "add_eos_token": False}),
        ("llama", LLAMA | {"add_prefix_space": False}),
        (
            "llama",
            LLAMA | {"bos_token": None, "eos_token": {"__type": "AddedToken", "content": "<end>", "lstrip": True}},
        ),
        ("llama", LLAMA | {"split_special_tokens": True}),
        ("llama", LLAMA | {"additional_special_tokens": ["<other>", "<new>"]}),
        ("llama", PLAIN | {"extra_special_tokens": {"image_token": "<new>"}, "tool_token": "<other>"}),
        ("llama", PLAIN | {"added_tokens_decoder": {NEXT: {"content": "<new>", "rstrip": True, "special": False}}}),
        ("gpt2", {}),
        ("gpt2", {"add_prefix_space": True, "pad_token": "<new>"}),
        ("gpt2", LLAMA),
        ("gpt2", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("qwen2", PLAIN | {"unk_token": None}),
        ("qwen2", {"add_prefix_space": True, "extra_special_tokens": ["<new>"]}),
        ("bert", {"do_lower_case": False}),
        ("bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("bert", {"cls_token": "[MASK]", "unk_token": "[PAD]"}),
        ("cased bert", {}),
        ("cased bert", PLAIN | {"do_lower_case": True}),
    ],
)
def test_tokenizer_config_is_followed(name, config):
    assert_follows_transformers(write_folder(name, {"tokenizer_config": config}))


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (
            "llama",
            {"tokenizer_config": LLAMA, "special_tokens_map": {"eos_token": {"content": "<new>", "lstrip": True}}},
        ),
        ("llama", {"tokenizer_config": PLAIN, "special_tokens_map": {"additional_special_tokens": ["<new>"]}}),
        ("gpt2", {"tokenizer_config": PLAIN | {"added_tokens_decoder": {}}, "special_tokens_map": {"bos_token": "a"}}),
        ("bert", {"added_tokens": {"<new>": NEXT}}),
        ("gpt2", {"added_tokens": {"<new>": NEXT}, "special_tokens_map": {"pad_token": "<new>"}}),
        ("llama", {"config": {"tokenizer_class": "LlamaTokenizer"}}),
    ],
)
def test_the_older_files_are_followed(name, files):
    assert_follows_transformers(write_folder(name, files))


@pytest.mark.parametrize(
    ("family", "name", "config"),
    [
        ("mistral", "llama", LLAMA | {"add_prefix_space": False}),
        ("mixtral", "llama", LLAMA | {"legacy": False}),
        ("qwen3", "gpt2", {}),
        ("qwen3", "gpt2", PLAIN),
        ("qwen3_moe", "gpt2", {}),
        ("deepseek_v3", "gpt2", LLAMA),
        ("deepseek_v3", "llama", LLAMA | {"legacy": False}),
    ],
)
def test_the_family_decides_whether_the_declared_class_counts(family, name, config):
    assert_follows_transformers(write_folder(name, {"tokenizer_config": config, "config": {"model_type": family}}))


def test_a_normalized_special_token_is_found_after_the_normalizer_is_taken_away():
    folder = write_folder("llama", {"tokenizer_config": LLAMA})
    whole = json.loads((folder / "tokenizer.json").read_text())
    edit_json(folder / "tokenizer.json", added_tokens=[token | {"normalized": True} for token in whole["added_tokens"]])
    assert_follows_transformers(folder)


@pytest.mark.parametrize(
    ("name", "config"),
    [("bert", {}), ("gpt2", {}), ("gpt2", {"add_bos_token": True, "bos_token": "<start>"}), ("qwen2", {})],
)
def test_vocabulary_files_stand_in_for_tokenizer_json(name, config):
    folder = write_folder(name, {"tokenizer_config": config})
    tokenizers.Tokenizer.from_file("model/tokenizer.json").model.save("model")
    (folder / "tokenizer.json").unlink()
    assert_follows_transformers(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | {"add_bos_token": False}, "add_bos_token in tokenizer_config.json disagrees"),
        (LLAMA | {"add_eos_token": True}, "add_eos_token in tokenizer_config.json disagrees"),
        (LLAMA | {"shuffle": True}, "does not follow shuffle in tokenizer_config.json"),
        ({"tokenizer_class": "OwnTokenizer"}, "tokenizer_class OwnTokenizer"),
        (PLAIN | {"added_tokens_decoder": {"9999": {"content": "<new>"}}}, "'<new>' the number 9999"),
    ],
)
def test_what_is_not_followed_is_warned_of(config, message):
    with pytest.warns(UserWarning, match=message):
        assert_follows_transformers(write_folder("llama", {"tokenizer_config": config}))


@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": 1},
        {"legacy": "false"},
        {"eos_token": 2},
        {"eos_token": "\ud800"},
        {"eos_token": {"content": "<end>", "lstrip": "yes"}},
        {"additional_special_tokens": "<new>"},
        {"added_tokens_decoder": {"one": {"content": "<new>"}}},
        {"added_tokens_decoder": []},
        {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]},
        {"sanitize_control_tokens": True},
        {"chat_template": 5},
    ],
)
def test_mistyped_and_unsupported_keys_are_refused_by_name(config):
    with pytest.raises(gs.ModelError, match=f"{next(iter(config))} .*in tokenizer_config.json"):
        Vocabulary(open_checkpoint(write_folder("llama", {"tokenizer_config": LLAMA | config}))).encode("a", chat=True)


def test_tokens_that_the_model_has_no_embedding_for(copy_of):
    folder = copy_of("llama")
    edit_json(folder / "tokenizer_config.json", pad_token="<new>")
    assert len(Vocabulary(open_checkpoint(folder)).encode("<new>", chat=False)) == 5
    edit_json(folder / "config.json", vocab_size=50)
    with pytest.raises(gs.ModelError, match=r"the token 'z', number 92, but the model has only 50"):
        Vocabulary(open_checkpoint(folder)).encode("z", chat=False)


MESSAGE = "is 1 < 2, café? It's"


def assert_chats_as_transformers(folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    want = theirs.apply_chat_template([{"role": "user", "content": MESSAGE}], add_generation_prompt=True)["input_ids"]
    assert Vocabulary(open_checkpoint(folder)).encode(MESSAGE, chat=True) == want


@pytest.mark.parametrize(
    "template",
    [
        "{{ tools is none }} {{ documents is none }} {{ tools is defined }} {{ add_generation_prompt }}",
        "{{ messages | tojson }} {{ messages[0] | tojson(indent=2, sort_keys=true) }} {{ messages | tojson(true) }}",
        "{{ messages | tojson(separators=(',', ':'), ensure_ascii=false) }}",
        "{% set x = 1 %}\n  {% generation %}\n{% set x = 2 %}{{ x }}{% endgeneration %}\n{{ x }}",
        "{{ bos_token }}|{{ pad_token is defined }}|{{ add_bos_token }}|{{ unk_token }}|{{ own_token }}",
        "{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}{{ strftime_now('%%') }}",
        [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "{{ eos_token }}\n"}],
        {"default": "{{ messages[0].content }}"},
    ],
)
def test_chat_templates_see_what_they_see_in_transformers(template):
    config = LLAMA | {"chat_template": template, "pad_token": None, "add_bos_token": True, "own_token": "<new>"}
    assert_chats_as_transformers(write_folder("llama", {"tokenizer_config": config}))


def test_each_place_of_a_chat_template_in_its_order():
    folder = write_folder("gpt2", {"chat_template": {"chat_template": "of the processor"}})
    vocabulary = Vocabulary(open_checkpoint(folder))
    assert vocabulary.encode(MESSAGE, chat=True) == vocabulary.encode("of the processor", chat=False)
    edit_json(folder / "tokenizer_config.json", chat_template="of the config")
    assert_chats_as_transformers(folder)
    (folder / "chat_template.jinja").write_bytes(b"of its\r\nown file\r\n")
    assert_chats_as_transformers(folder)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "default.jinja").write_text("one of several")
    assert_chats_as_transformers(folder)


@pytest.mark.parametrize(
    ("template", "message"), [(b"{{ raise_exception('no system role') }}", "no system role"), (b"caf\xe9", "not UTF-8")]
)
def test_a_template_that_fails_is_named(template, message):
    folder = write_folder("gpt2", {})
    (folder / "chat_template.jinja").write_bytes(template)
    with pytest.raises(gs.GraphSDKError, match=message):
        Vocabulary(open_checkpoint(folder)).encode(MESSAGE, chat=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "distilbert/distilgpt2",
        "google-bert/bert-base-cased",
        "dslim/bert-base-NER",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_real_tokenizers(name):
    try:
        open_checkpoint(name)
    except gs.ModelError as error:
        if "cannot get" not in str(error):
            raise
        pytest.skip(str(error))
    assert_follows_transformers(name)

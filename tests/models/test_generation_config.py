"""generation_config.json against transformers' greedy search."""

import json

import numpy as np
import pytest
import torch
from support import GRAPHSDK, run
from tiny_models import edit_json, greedy, reference

import graphsdk as gs
from graphsdk.cli import main
from graphsdk.models.catalog import open_checkpoint
from graphsdk.models.sampling import TokenRules

PROMPT, COUNT = [5, 258, 17, 100, 3], 24


@torch.no_grad()
def greedy_with_our_rules(folder):
    """transformers gives the logits, so only the choice of tokens is compared."""
    model, checkpoint, tokens = reference(folder), open_checkpoint(folder), list(PROMPT)
    rules, ends = checkpoint.token_rules(), checkpoint.end_tokens()
    for _ in range(COUNT):
        logits = model(torch.tensor([tokens])).logits[0, -1].numpy()
        tokens.append(int(rules.apply(logits, tokens, len(PROMPT), ends).argmax()))
        if tokens[-1] in ends:
            break
    return tokens[len(PROMPT) :]


RULES = {
    "penalty": lambda plain: {"repetition_penalty": 1.8},
    "single tokens": lambda plain: {"no_repeat_ngram_size": 1},
    "pairs": lambda plain: {"no_repeat_ngram_size": 2},
    "suppress": lambda plain: {"suppress_tokens": [plain[3], 9999]},
    "suppress at the start": lambda plain: {"begin_suppress_tokens": plain[:1]},
    "bad words": lambda plain: {"bad_words_ids": [plain[2:4], [0]]},
    "too few new": lambda plain: {"eos_token_id": plain[0], "min_new_tokens": 1, "min_length": 60},
    "too short": lambda plain: {"eos_token_id": plain[0], "min_length": len(PROMPT) + 1},
}


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("rule", RULES)
def test_rules_choose_the_tokens_that_transformers_chooses(copy_of, rule):
    folder = copy_of("gpt2")
    plain, _ = greedy(reference(folder), PROMPT, COUNT)
    edit_json(folder / "generation_config.json", "_from_model_config", **RULES[rule](plain))
    want, _ = greedy(reference(folder), PROMPT, COUNT)
    assert want[0] != plain[0] or want != plain[: len(want)]
    assert greedy_with_our_rules(folder) == want


def test_config_json_holds_the_rules_of_an_older_folder(copy_of):
    folder = copy_of("gpt2")
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", repetition_penalty=1.8, min_length=0, do_sample=False, num_beams=1)
    assert open_checkpoint(folder).token_rules().repetition_penalty == 1.8
    assert greedy_with_our_rules(folder) == greedy(reference(folder), PROMPT, COUNT)[0]


@pytest.mark.slow
def test_the_command_follows_the_rules_and_warns_once(copy_of):
    folder = copy_of("llama")
    edit_json(folder / "generation_config.json", repetition_penalty=0.2, mirostat=2)
    edit_json(folder / "config.json", logits_scaling=2)
    result = run(*GRAPHSDK, "generate", "model", "--prompt", "hello", "--max-new-tokens", 9, "--nproc", 2, "--json")
    prompt = open_checkpoint(folder).tokenizer().encode("hello").ids
    assert json.loads(result.stdout)["token_ids"] == greedy(reference(folder), prompt, 9)[0]
    assert result.stderr.count("follow mirostat in generation_config.json") == 1
    assert result.stderr.count("follow logits_scaling in config.json") == 1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("stop_strings", ["\n"]),
        ("sequence_bias", [[[5], 2.0]]),
        ("forced_bos_token_id", 0),
        ("eos_token_id", "2"),
        ("eos_token_id", [True]),
        ("repetition_penalty", 0),
        ("bad_words_ids", [5]),
        ("bad_words_ids", [[]]),
        ("suppress_tokens", [-1]),
        ("min_length", 1.5),
    ],
)
def test_other_rules_and_mistyped_ones_are_refused_by_name(copy_of, capsys, key, value):
    edit_json(copy_of("llama") / "generation_config.json", **{key: value})
    assert main(["generate", "model", "--prompt", "hi"]) == 1
    message = capsys.readouterr().err
    assert key in message and "generation_config.json" in message


def test_rules_that_leave_no_token_are_named():
    with pytest.raises(gs.RunError, match="forbid every token"):
        TokenRules(no_repeat_ngram_size=1).apply(np.zeros(2), [0, 1], 1, [])

"""Reading generation_config.json, or the same keys from config.json if that file is absent."""

from typing import Any

from graphsdk.models.folder.files import ModelFiles
from graphsdk.models.sampling import TokenRules
from graphsdk.models.settings import Settings

_FILE = "generation_config.json"
_FOLLOWED = """
    bad_words_ids begin_suppress_tokens eos_token_id min_length min_new_tokens no_repeat_ngram_size
    repetition_penalty suppress_tokens
"""
# These would change even the result of greedy decoding, so they must be absent or have these values.
_NOT_IMPLEMENTED = {
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "sequence_bias": None,
    "stop_strings": None,
    "token_healing": False,
    "watermarking_config": None,
}
# The caller's options decide how to search or sample, and how many tokens to generate.
_LEFT_TO_THE_CALLER = """
    do_sample epsilon_cutoff eta_cutoff max_length max_new_tokens max_time min_p num_beams num_return_sequences
    penalty_alpha temperature top_h top_k top_p typical_p
"""
_ONLY_WITH_BEAMS = "diversity_penalty early_stopping length_penalty low_memory num_beam_groups renormalize_logits"
_HARMLESS = """
    _commit_hash _from_model_config assistant_confidence_threshold assistant_early_exit assistant_lookbehind
    attn_implementation bos_token_id cache_config cache_implementation chat_format compile_config
    decoder_start_token_id disable_compile is_assistant max_cache_len max_matching_ngram_size num_assistant_tokens
    num_assistant_tokens_schedule output_attentions output_hidden_states output_logits output_scores pad_token_id
    prefill_chunk_size prompt_lookup_num_tokens remove_invalid_values return_dict_in_generate target_lookbehind
    transformers_version trust_remote_code use_cache
"""
_GROUPS = (_FOLLOWED, _LEFT_TO_THE_CALLER, _ONLY_WITH_BEAMS, _HARMLESS)
GENERATION_KEYS = {key for group in _GROUPS for key in group.split()} | set(_NOT_IMPLEMENTED)


def end_tokens(files: ModelFiles, config: Settings) -> list[int]:
    """Return the ids of the tokens at which generation stops."""
    generation_config = files.settings(_FILE)
    settings = generation_config if "eos_token_id" in generation_config.values else config
    value = settings.raw("eos_token_id")
    if value is None:
        return []
    tokens = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in tokens):
        raise settings.invalid("eos_token_id", "a token's number, or a list of them")
    return tokens


def token_rules(files: ModelFiles, config: Settings) -> TokenRules:
    """Return the rules for choosing tokens, and refuse the settings that graphsdk cannot follow."""
    settings = config
    if files.has(_FILE):
        settings = files.settings(_FILE)
        settings.warn_of_unread(GENERATION_KEYS)
    settings.refuse(**_NOT_IMPLEMENTED)
    vocabulary_size = config.get("vocab_size", int)

    def checked_ids(key: str, tokens: Any) -> list[int]:
        if not isinstance(tokens, list) or not all(type(token) is int and token >= 0 for token in tokens):
            raise settings.invalid(key, "made of lists of token numbers")
        return tokens

    def ids_in_vocabulary(key: str) -> list[int]:
        return [token for token in checked_ids(key, settings.get(key, list, [])) if token < vocabulary_size]

    def count(key: str) -> int:
        return 0 if settings.raw(key) == 0 else int(settings.get(key, int, 0))

    ends = end_tokens(files, config)
    banned = [checked_ids("bad_words_ids", sequence) for sequence in settings.get("bad_words_ids", list, [])]
    if not all(sequence and max(sequence) < vocabulary_size for sequence in banned):
        raise settings.invalid("bad_words_ids", f"made of lists of token numbers below {vocabulary_size}")
    # Like transformers, never ban an end token by itself.
    banned = [sequence for sequence in banned if len(sequence) > 1 or sequence[0] not in ends]
    return TokenRules(
        repetition_penalty=float(settings.get("repetition_penalty", float, 1)),
        no_repeat_ngram_size=count("no_repeat_ngram_size"),
        banned_sequences=banned + [[token] for token in ids_in_vocabulary("suppress_tokens")],
        banned_at_start=ids_in_vocabulary("begin_suppress_tokens"),
        min_length=count("min_length") if settings.raw("min_new_tokens") is None else 0,
        min_new_tokens=count("min_new_tokens"),
    )

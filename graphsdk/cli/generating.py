"""The generate command."""

import argparse
import dataclasses
import json
import secrets
import sys
from collections.abc import Iterator
from typing import Any

from graphsdk.cli.common import (
    MODEL_HELP,
    TYPES,
    Commands,
    add_backends,
    add_command,
    add_revision,
    add_world,
    names_world,
    positive,
    printable,
    storage_name,
)
from graphsdk.errors import ConfigError, ModelError
from graphsdk.models.catalog import build_from, check_capacity, context_length, is_encoder, open_checkpoint
from graphsdk.models.gguf.conversion import check_can_quantize
from graphsdk.models.sampling import Sampling
from graphsdk.models.text import Vocabulary
from graphsdk.runtime.backend import Backend, fastest_backend
from graphsdk.runtime.launch.job import Job
from graphsdk.support.optional import optional_module
from graphsdk.support.text import format_bytes
from graphsdk.topology import RankTable, choose_table
from graphsdk.topology.place import Timeouts


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "generate", generate)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--prompt", metavar="TEXT", required=True)
    parser.add_argument("--max-new-tokens", metavar="N", type=positive, default=128, help="default: 128")
    parser.add_argument("--chat", action="store_true", help="wrap the prompt in the model's chat template")
    parser.add_argument("--temperature", type=float, help="default: 0, which is greedy; 1 with --top-k or --top-p")
    parser.add_argument("--top-k", metavar="K", type=positive, help="sample among the K likeliest tokens")
    parser.add_argument("--top-p", metavar="P", type=float, help="sample among the likeliest tokens that add up to P")
    parser.add_argument("--seed", type=int, help="makes sampling repeatable")
    parser.add_argument("--quantize", metavar="TYPE", type=storage_name, help=f"while loading; one of {TYPES}")
    parser.add_argument("--json", action="store_true", help="print text, token_ids and timings as JSON")
    add_revision(parser)
    add_backends(parser, *fastest_backend())
    add_world(parser)


def generate(arguments: argparse.Namespace) -> None:
    """continue a prompt with a language model, split over the ranks (by default one)"""
    table = choose_table(arguments.rank_table, arguments.nproc) if names_world(arguments) else RankTable.of_size(1)
    table.ranks_to_start(arguments.local, arguments.server_id)
    temperature = (
        float(bool(arguments.top_k or arguments.top_p)) if arguments.temperature is None else arguments.temperature
    )
    sampling = Sampling(temperature, arguments.top_k, arguments.top_p)
    if arguments.seed is not None and not 0 <= arguments.seed < 2**63:
        raise ConfigError(f"the seed must be from 0 to 2**63 - 1; got {arguments.seed}")
    checkpoint = open_checkpoint(arguments.model, revision=arguments.revision)
    if is_encoder(checkpoint):
        raise ModelError(f"{checkpoint.name} is a bert model, which cannot generate; use graphsdk embed")
    limit, vocabulary = context_length(checkpoint), Vocabulary(checkpoint)
    prompt = vocabulary.encode(arguments.prompt, arguments.chat)
    if not 0 < len(prompt) < limit:
        raise ModelError(
            f"the prompt has {len(prompt)} tokens, and {checkpoint.name} takes 1 to {limit - 1} before a new one"
        )
    count = min(arguments.max_new_tokens, limit - len(prompt))
    check_capacity(checkpoint, len(prompt) + count)
    rules, end_tokens = checkpoint.token_rules(), checkpoint.end_tokens()
    build_from(checkpoint, 1, True)  # Downloads the weights, and finds what is wrong before any rank starts.
    if arguments.quantize:
        check_can_quantize(checkpoint.name, checkpoint.used)
    order = {
        "model": str(checkpoint.path.absolute()),
        "commit": checkpoint.commit,
        "type": arguments.quantize or "f32",
        "prompt": prompt,
        "count": count,
        "sampling": dataclasses.asdict(sampling),
        "rules": dataclasses.asdict(rules),
        "end_tokens": end_tokens,
        "seed": secrets.randbits(63) if arguments.seed is None else arguments.seed,
    }

    tokens: list[int] = []
    shown = ""
    for message in _run(table, arguments, order):
        tokens += message.get("tokens", [])
        if arguments.json and "tokens" in message:
            continue
        text = vocabulary.continuation(prompt, [token for token in tokens if token not in end_tokens])
        if not arguments.json:  # A character can span tokens, so an unfinished one waits.
            ready = text.rstrip("\N{REPLACEMENT CHARACTER}") if "tokens" in message else f"{text}\n"
            print(printable(ready[len(shown) :]), end="", flush=True)
            shown = max(shown, ready, key=len)
    if arguments.json:
        print(json.dumps({"text": text, "token_ids": tokens} | message))
    if len(tokens) == count < arguments.max_new_tokens:
        print(f"stopped at {limit} tokens, the most that {checkpoint.name} takes", file=sys.stderr)
    speed = f"{len(tokens)} new at {message['decode_tokens_per_second']:.1f} tokens/s"
    print(f"{len(prompt)} prompt tokens in {message['prefill_seconds']:.2f} s; {speed}", file=sys.stderr)


def _run(table: RankTable, arguments: argparse.Namespace, order: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Messages with new tokens, and then one with the timings."""
    settings = dataclasses.asdict(Backend.choose(arguments.transport, arguments.engine, None))
    bar = optional_module("tqdm").tqdm(desc="loading weights", unit="B", unit_scale=True, leave=False, disable=None)
    job = Job(
        table,
        arguments.local,
        arguments.server_id,
        Timeouts.choose(None),
        "graphsdk.models.generation:serve",
        [settings],
    )
    try:
        speaker, *others = job.ranks
        for rank in job.ranks:
            job.send(rank, order | {"speaks": rank == speaker})
        while "prefill_seconds" not in (message := job.collect([speaker])[speaker]):
            if "tokens" in message:
                bar.close()
                yield message
            elif bar.disable:  # Standard error is no terminal.
                if message["loaded"] == message["of"]:
                    print(f"loaded {format_bytes(message['of'])} of weights in rank {speaker}", file=sys.stderr)
            else:
                bar.total = message["of"]
                bar.update(message["loaded"] - bar.n)
        job.collect(others)
        yield message
    finally:
        bar.close()
        job.stop()

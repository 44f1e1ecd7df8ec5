"""The generate command. graphsdk.models.generate does the work, and this module prints."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterable
from typing import Any

from graphsdk import models
from graphsdk.cli.common import (
    MODEL_HELP,
    TYPES,
    Commands,
    add_backends,
    add_command,
    add_revision,
    add_world,
    positive,
    printable,
    storage_name,
)
from graphsdk.cli.schemes import add_mesh_size
from graphsdk.models import Generation, GenerationPiece
from graphsdk.models.generation import DEFAULT_MAX_NEW_TOKENS
from graphsdk.runtime.backend import fastest_backend
from graphsdk.support.optional import optional_module
from graphsdk.support.text import format_bytes

_JSON_KEYS = ("text", "token_ids", "prefill_seconds", "decode_tokens_per_second")
# These flags are passed on to models.generate under the same names.
_TOKEN_FLAGS = ("max_new_tokens", "chat", "temperature", "top_k", "top_p", "seed")
_MODEL_FLAGS = ("quantize", "revision", "engine", "transport", "tp", "pp", "ep", "nproc", "local", "server_id")


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "generate",
        generate,
        details="The model is split over the ranks, and the text is printed as it comes.",
        examples=[
            'graphsdk generate HuggingFaceTB/SmolLM2-135M --prompt "Once upon a time" --nproc 2',
            'graphsdk generate ./my-mixtral --prompt "Once upon a time" --pp 2 --ep 2',
            'graphsdk generate model.gguf --prompt "Hello" --prompt "Good morning" --json',
        ],
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "--prompt",
        metavar="TEXT",
        action="append",
        required=True,
        help="the text to continue; give this flag several times to run several prompts as one batch",
    )
    parser.add_argument(
        "--max-new-tokens",
        metavar="N",
        type=positive,
        default=DEFAULT_MAX_NEW_TOKENS,
        help="stop each prompt after N new tokens, unless the model ends it earlier (default: %(default)s)",
    )
    parser.add_argument(
        "--chat", action="store_true", help="wrap each prompt in the model's chat template, as a message from the user"
    )
    parser.add_argument(
        "--temperature",
        metavar="T",
        type=float,
        help="how random the choice of tokens is: 0 always takes the likeliest token, and 1 follows the model's "
        "probabilities (default: 0, or 1 with --top-k or --top-p)",
    )
    parser.add_argument(
        "--top-k", metavar="K", type=positive, help="sample only among the K likeliest tokens (default: among all)"
    )
    parser.add_argument(
        "--top-p",
        metavar="P",
        type=float,
        help="sample only among the likeliest tokens whose probabilities add up to P (default: among all)",
    )
    parser.add_argument(
        "--seed",
        metavar="N",
        type=int,
        help="start the random numbers from N, so that sampling gives the same text again "
        "(default: a new seed each time)",
    )
    parser.add_argument(
        "--quantize",
        metavar="TYPE",
        type=storage_name,
        help=f"convert the weights to TYPE while they load, to save memory; one of {TYPES} "
        "(default: keep them as they are)",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help=f"print a JSON object with the keys {', '.join(_JSON_KEYS)}; for several prompts, a list of such objects",
    )
    add_mesh_size(parser, "tp", None, "all the ranks that --pp and --ep leave")
    add_mesh_size(parser, "pp")
    add_mesh_size(parser, "ep")
    add_revision(parser)
    add_backends(parser, *fastest_backend())
    add_world(parser, without_table="tp x pp x ep ranks")


def generate(arguments: argparse.Namespace) -> None:
    """Continue one or more prompts with a language model."""
    prompts: list[str] = arguments.prompt
    options = {name: getattr(arguments, name) for name in (*_TOKEN_FLAGS, *_MODEL_FLAGS)}
    options["rank_table"] = arguments.rank_table or None
    with contextlib.closing(_LoadingBar()) as bar:
        if arguments.json:
            results = models.generate(arguments.model, prompts, progress=bar.show, **options)
            _print_json(results, arguments.model)
        else:
            pieces = models.generate(arguments.model, prompts, stream=True, progress=bar.show, **options)
            with contextlib.closing(pieces):
                _print_stream(pieces, arguments.model)


def _print_json(results: list[Generation], model: str) -> None:
    objects = [{key: getattr(result, key) for key in _JSON_KEYS} for result in results]
    print(json.dumps(objects[0] if len(objects) == 1 else objects))
    for result in results:
        _print_summary(result, model)


def _print_stream(pieces: Iterable[GenerationPiece], model: str) -> None:
    """Print the texts in the order of the prompts. Each one waits until those before it are complete."""
    waiting: dict[int, list[GenerationPiece]] = {}
    current = 0
    for arrived in pieces:
        waiting.setdefault(arrived.index, []).append(arrived)
        while current in waiting:
            for piece in waiting.pop(current):
                print(printable(piece.text), end="", flush=True)
                if piece.result is not None:
                    print(flush=True)
                    _print_summary(piece.result, model)
                    current += 1


def _print_summary(result: Generation, model: str) -> None:
    prompt_count = len(result.prompt_token_ids)
    new_count = len(result.token_ids)
    if result.finish_reason == "context_limit":
        print(f"stopped at {prompt_count + new_count} tokens, the most that {model} takes", file=sys.stderr)
    speed = f"{new_count} new at {result.decode_tokens_per_second:.1f} tokens/s"
    print(f"{prompt_count} prompt tokens in {result.prefill_seconds:.2f} s; {speed}", file=sys.stderr)


class _LoadingBar:
    """Shows on standard error how far the weights have loaded: as a bar on a terminal, and otherwise as one line."""

    def __init__(self) -> None:
        self._tqdm = optional_module("tqdm").tqdm
        self._bar: Any = None  # It appears with the first report, after any download and warnings.

    def show(self, rank: int, loaded_bytes: int, total_bytes: int) -> None:
        if self._bar is None:
            self._bar = self._tqdm(
                desc="loading weights", total=total_bytes, unit="B", unit_scale=True, leave=False, disable=None
            )
        is_terminal = not self._bar.disable
        if is_terminal:
            self._bar.update(loaded_bytes - self._bar.n)
        if loaded_bytes == total_bytes:
            self.close()
            if not is_terminal:
                print(f"loaded {format_bytes(total_bytes)} of weights in rank {rank}", file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

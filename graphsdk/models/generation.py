"""`generate`: continuing prompts with a language model. The ranks' side of it is in decode_loop.py."""

import contextlib
import dataclasses
import numbers
import os
from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

from graphsdk.errors import ConfigError, ModelError
from graphsdk.formats import wire
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.weights.blocks import short_name, storage_type
from graphsdk.models.catalog import context_length, is_encoder, open_checkpoint
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decode_loop import DecodeTask, FinishReason, generate_on_rank
from graphsdk.models.decode_plan import plan_decoding
from graphsdk.models.gguf.conversion import check_can_quantize
from graphsdk.models.sampling import Sampling, check_count
from graphsdk.models.text import Vocabulary
from graphsdk.runtime.backend import Backend, fastest_backend
from graphsdk.runtime.executor import PendingExecutor
from graphsdk.runtime.launch.job import TORCH_PRELOAD
from graphsdk.support.files import PathLike
from graphsdk.support.garbage import collector_paused
from graphsdk.topology import choose_table
from graphsdk.transforms.quantize import quantize as quantize_graph
from graphsdk.transforms.shard.entry import shard_for_ranks
from graphsdk.transforms.shard.schemes.settings import Scheme

DEFAULT_MAX_NEW_TOKENS = 128

Progress = Callable[[int, int, int], object]  # takes a rank, the bytes that it has loaded, and their total


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation:
    """What a model generated for one prompt. It prints as its text.

    Attributes:
        text: The new text, without the prompt and without any end token.
        token_ids: The new tokens, including the end token if there was one.
        prefill_seconds: The time until the first new token, after the weights were loaded. The prompts of a batch
            share this step.
        decode_tokens_per_second: How fast this prompt's later tokens came. It is 0 if there was only one token.
        prompt_token_ids: The tokens of the prompt, including any chat template.
        finish_reason: Why it stopped: "end_token", "max_new_tokens", or "context_limit" if the model takes no
            more tokens.
    """

    text: str
    token_ids: list[int]
    prefill_seconds: float
    decode_tokens_per_second: float
    prompt_token_ids: list[int]
    finish_reason: FinishReason

    def __str__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationPiece:
    """The next part of one prompt's continuation, as `generate` streams it. It prints as its text.

    Attributes:
        index: Which prompt it belongs to, counted from 0.
        text: The text that follows this prompt's earlier pieces. It can be empty, because a character that spans
            several tokens is held back until it is complete.
        token_ids: The one or more tokens that follow this prompt's earlier pieces.
        result: The whole Generation in a prompt's last piece, and None in the others.
    """

    index: int
    text: str
    token_ids: list[int]
    result: Generation | None

    def __str__(self) -> str:
        return self.text


PieceStream = Generator[GenerationPiece, None, None]


class _Options(TypedDict, total=False):
    """The keywords of `generate` that do not affect its return type."""

    max_new_tokens: int
    chat: bool
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    quantize: str | DataType | None
    revision: str | None
    tp: int | None
    pp: int
    ep: int
    nproc: int | None
    rank_table: PathLike | None
    local: bool
    server_id: str | None
    engine: str | None
    transport: str | None
    timeout: float | None
    progress: Progress | None


@overload
def generate(
    model: PathLike, prompts: str, *, stream: Literal[False] = False, **options: Unpack[_Options]
) -> Generation: ...
@overload
def generate(
    model: PathLike,
    prompts: list[str] | tuple[str, ...],
    *,
    stream: Literal[False] = False,
    **options: Unpack[_Options],
) -> list[Generation]: ...
@overload
def generate(
    model: PathLike, prompts: str | list[str] | tuple[str, ...], *, stream: Literal[True], **options: Unpack[_Options]
) -> PieceStream: ...
def generate(
    model: PathLike,
    prompts: str | list[str] | tuple[str, ...],
    *,
    stream: bool = False,
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
    chat: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    quantize: str | DataType | None = None,
    revision: str | None = None,
    tp: int | None = None,
    pp: int = 1,
    ep: int = 1,
    nproc: int | None = None,
    rank_table: PathLike | None = None,
    local: bool = False,
    server_id: str | None = None,
    engine: str | None = None,
    transport: str | None = None,
    timeout: float | None = None,
    progress: Progress | None = None,
) -> Generation | list[Generation] | PieceStream:
    """Continue one prompt, or a batch of prompts, with a language model that is split over the ranks.

    Each call starts its own ranks, loads the model and ends the ranks again. The prompts of a batch run together,
    and each gives the tokens that it would give alone, unless rounding decides between two tokens. With
    quantized weights on onnxruntime, or in a mixture of experts, they run one after another to keep that promise.

    Args:
        model: A Hugging Face name, a folder or a GGUF file.
        prompts: A string, or a list of strings of any lengths.
        stream: Whether to return the text in pieces while it is generated.
        max_new_tokens: The most tokens to generate for each prompt. An end token or the model's context limit
            stops a prompt earlier.
        chat: Whether to wrap each prompt in the model's chat template, as a message from the user.
        temperature: What the logits are divided by before sampling. With 0, the likeliest token is always taken.
            The default is 0, or 1 if `top_k` or `top_p` is given.
        top_k: Sample only among this many of the likeliest tokens.
        top_p: Sample only among the likeliest tokens whose probabilities add up to this.
        seed: A number from 0 to 2**63 - 1 that makes sampling repeatable. Each prompt starts from it, so equal
            prompts give equal text. Without it, each prompt is sampled independently.
        quantize: A type to convert the weights to while they load: "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "f16"
            or "f32".
        revision: A branch, tag or commit of a model on Hugging Face.
        tp: The number of ranks over which each layer is split. By default, it is what `pp` and `ep` leave of the ranks.
        pp: The number of stages of a pipeline, each of which holds some of the layers.
        ep: The number of ranks over which the experts of a mixture are spread. Each also has some of the prompts.
        nproc: The number of ranks on this machine. The default is tp * pp * ep, unless there is a rank table.
        rank_table: The path of a rank table, in place of `nproc`. By default, RANK_TABLE_FILE gives it.
        local: Whether to run the ranks of all the table's servers on this machine.
        server_id: The server whose ranks to start. Each other server must make the same call.
        engine: "native", "onnxruntime" or "torch". The default is the first of these that is installed.
        transport: "gloo" or "shm". The default is shm on Linux.
        timeout: How many seconds a rank waits for the others.
        progress: A function to call as `progress(rank, loaded_bytes, total_bytes)` while this machine's first rank
            loads its weights. The two numbers are equal in the last call, and only there.

    Returns:
        A Generation for a string, or a list of them for a list. With `stream`, a generator of GenerationPieces, in
        which the pieces of different prompts alternate. The ranks start when the first piece is asked for, and end
        when the generator is exhausted, closed or dropped.

    Raises:
        ConfigError: An argument is wrong. Even with `stream`, this and ModelError are raised by the call itself.
        ModelError: The model cannot be found or is not supported, or a prompt is empty or too long.
        RunError: A rank failed, died or stalled.
    """
    texts = _prompt_list(prompts)
    _check_flags(stream=stream, chat=chat, local=local)
    max_new_tokens = check_count("max_new_tokens", max_new_tokens)
    sampling = Sampling.from_options(temperature, top_k, top_p)
    seed = _check_seed(seed)
    weight_type = "f32" if quantize is None else short_name(storage_type(quantize))
    if progress is not None and not callable(progress):
        raise ConfigError(f"progress must be a function of a rank and two numbers of bytes; got {progress!r:.60}")
    backend = _choose_backend(transport, engine)
    scheme = Scheme(tp=1 if tp is None else tp, pp=pp, ep=ep)
    if nproc is None and rank_table is None and not os.environ.get("RANK_TABLE_FILE"):
        nproc = scheme.rank_count
    scheme = _scheme_for_world(scheme, choose_table(rank_table, nproc).world_size, is_tp_given=tp is not None)
    world: dict[str, Any] = {"nproc": nproc, "local": local, "server_id": server_id, "timeout": timeout}
    executor = PendingExecutor(rank_table, engine=backend.engine, transport=backend.transport, **world)
    with executor.closing_on_failure(), collector_paused():
        checkpoint = open_checkpoint(model, revision=revision)
        if is_encoder(checkpoint):
            raise ModelError(f"{checkpoint.name} is a bert model, which cannot generate; use graphsdk embed")
        context_limit = context_length(checkpoint)
        vocabulary = Vocabulary(checkpoint)
        task = DecodeTask(
            prompts=_encode_prompts(checkpoint, vocabulary, texts, chat=chat, context_limit=context_limit),
            max_new_tokens=max_new_tokens,
            context_limit=context_limit,
            rules=checkpoint.token_rules(),
            end_tokens=checkpoint.end_tokens(),
            sampling=sampling,
            weight_type=weight_type,
            scheme=scheme,
        )
        task, graph, is_all_native = plan_decoding(checkpoint, task, backend.engine)
        if quantize is not None:
            check_can_quantize(checkpoint.name, checkpoint.used)
        rank_graphs = shard_for_ranks(quantize_graph(graph, weight_type), scheme, executor.ranks)

    needs_gloo = executor.world_size > 1 and (backend.transport == "gloo" or server_id is not None)
    preloads = [] if is_all_native and not needs_gloo else [TORCH_PRELOAD]
    common_arguments = {
        "task_fields": dataclasses.asdict(task),
        "commit": checkpoint.commit,
        "seed": seed,
        "stream": stream,
        "reporting_rank": executor.ranks[0],
    }

    def arguments_of(rank: int) -> dict[str, Any]:
        return common_arguments | {"encoded_graph": wire.encode(rank_graphs[executor.ranks.index(rank)])}

    continuations = [_Continuation(vocabulary, prompt, task.end_tokens) for prompt in task.prompts]
    pieces = _run_on_ranks(executor, preloads, arguments_of, continuations, progress)
    if stream:
        return pieces
    results = {piece.index: piece.result for piece in pieces if piece.result is not None}
    if isinstance(prompts, str):
        return results[0]
    return [results[index] for index in range(len(texts))]


def _prompt_list(prompts: object) -> list[str]:
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, list | tuple) or not all(isinstance(prompt, str) for prompt in prompts):
        raise ConfigError(f"prompts must be a string or a list of strings; got {prompts!r:.60}")
    return list(prompts)


def _check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise ConfigError(f"{name} must be True or False; got {value!r:.60}")


def _check_seed(seed: object) -> int | None:
    if seed is None:
        return None
    if not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**63:
        raise ConfigError(f"the seed must be from 0 to 2**63 - 1; got {seed!r:.60}")
    return int(seed)


def _choose_backend(transport: str | None, engine: str | None) -> Backend:
    default_transport, default_engine = fastest_backend()
    return Backend.choose(
        transport=default_transport if transport is None else transport,
        engine=default_engine if engine is None else engine,
        disable_passes=None,
    )


def _scheme_for_world(scheme: Scheme, world_size: int, *, is_tp_given: bool) -> Scheme:
    """Return the scheme, with tensor parallelism on the ranks that are left if the user gave no `tp`."""
    if not is_tp_given and world_size % scheme.rank_count == 0:
        return dataclasses.replace(scheme, tp=world_size // scheme.rank_count)
    if scheme.rank_count != world_size:
        raise ConfigError(
            f"tp * pp * ep is {scheme.rank_count}, but there are {world_size} ranks; change them to match, or leave "
            "out nproc and the rank table"
        )
    return scheme


def _encode_prompts(
    checkpoint: Checkpoint, vocabulary: Vocabulary, texts: Sequence[str], *, chat: bool, context_limit: int
) -> list[list[int]]:
    prompts = []
    for number, text in enumerate(texts, 1):
        which = f"prompt {number} of {len(texts)}: " if len(texts) > 1 else ""
        try:
            tokens = vocabulary.encode(text, chat)
        except ModelError as error:
            raise ModelError(f"{which}{error}") from None
        if not 0 < len(tokens) < context_limit:
            raise ModelError(
                f"{which}the prompt has {len(tokens)} tokens, and {checkpoint.name} takes 1 to {context_limit - 1} "
                "before a new one"
            )
        prompts.append(tokens)
    return prompts


class _Continuation:
    """Turns the tokens that the ranks report for one prompt into pieces of text."""

    def __init__(self, vocabulary: Vocabulary, prompt: list[int], end_tokens: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self._prompt = prompt
        self._end_tokens = end_tokens
        self._token_ids: list[int] = []
        self._streamed_length = 0  # in characters

    def add(self, index: int, token_ids: list[int], summary: dict[str, Any] | None) -> GenerationPiece:
        """Return the piece for these new tokens. A `summary` comes with the last ones."""
        self._token_ids += token_ids
        visible_tokens = [token for token in self._token_ids if token not in self._end_tokens]
        text = self._vocabulary.continuation(self._prompt, visible_tokens)
        result = None
        if summary is None:  # The bytes of an unfinished character decode as this, so they wait for the rest.
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        else:
            result = Generation(text=text, token_ids=self._token_ids, prompt_token_ids=self._prompt, **summary)
        new_text = text[self._streamed_length :]
        self._streamed_length += len(new_text)
        return GenerationPiece(index=index, text=new_text, token_ids=token_ids, result=result)


def _run_on_ranks(
    executor: PendingExecutor,
    preloads: Sequence[str],
    arguments_of: Callable[[int], dict[str, Any]],
    continuations: Sequence[_Continuation],
    progress: Progress | None,
) -> PieceStream:
    """Start the ranks, turn their reports into pieces and calls of `progress`, and end the ranks."""
    with executor:
        if not continuations:
            return
        executor.start(preloads)
        reports = executor._call_on_ranks(generate_on_rank, arguments_of)
        with contextlib.closing(reports):  # If the caller leaves early, this ends the ranks at once.
            for rank, report in reports:
                if "updates" in report:
                    for update in report["updates"]:
                        yield continuations[update["index"]].add(**update)
                elif progress is not None:
                    progress(rank, report["loaded_bytes"], report["total_bytes"])

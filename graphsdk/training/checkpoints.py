"""Checkpoints: every variable whole, in one safetensors file. docs/file-format.md has the format."""

import dataclasses
import json
import zlib
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from graphsdk import ops
from graphsdk.builder import GraphBuilder, fresh_scope
from graphsdk.errors import ConfigError, FileError, RuleError, suggestion
from graphsdk.formats.safetensors import read_header
from graphsdk.ir import ArrayWeight, FileWeight, TensorType, Weight, dtypes
from graphsdk.ir.graph import Graphs
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ir.weights.base import raw_bytes
from graphsdk.runtime.session import Session
from graphsdk.support.files import PathLike, as_path, write_atomically
from graphsdk.training.state import Runner, Split, locate, read_variables, run_each, write_variables
from graphsdk.transforms.fixed_point.numbers import to_state

VERSION = 1
_KEY = "graphsdk.checkpoint"
_DETAILS_CHECKSUM = "metadata_crc32"  # Older files of version 1 lack it.


def save_checkpoint(
    runner: Runner,
    graphs: Graphs,
    path: PathLike,
    *,
    extra: Mapping[str, Any] | None = None,
    split: Split | None = None,
    check_replicas: bool = True,
) -> Path:
    """Write the graphs' variables, the optimiser's too. An older file is replaced only once the new one is whole.

    `extra` is JSON of your own, such as the step. `split` and `check_replicas` are those of `read_variables`. With
    Sessions all ranks must call it, and rank 0 writes.
    """
    import safetensors.numpy

    target = as_path(path)
    try:
        own = json.loads(json.dumps(dict(extra or {})))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"extra must be a dict that JSON can hold: {error}") from None
    arrays, failure = read_variables(runner, graphs, split=split, check_replicas=check_replicas), None
    if "__metadata__" in arrays:
        raise ConfigError("safetensors keeps the name '__metadata__' for itself; rename that variable")
    if (runner.rank if isinstance(runner, Session) else runner.ranks[0]) == 0:
        checksums = {name: zlib.crc32(raw_bytes(array)) for name, array in arrays.items()}
        details = {"version": VERSION, "crc32": checksums, "extra": own}
        metadata = json.dumps(details | {_DETAILS_CHECKSUM: _checksum_of(details)})
        try:
            write_atomically(target, safetensors.numpy.save(arrays, {_KEY: metadata}))
        except FileError as error:
            failure = error
    if _any_rank(runner, failure is not None):
        raise failure or FileError(f"rank 0 could not write {target}")
    return target


def _any_rank(runner: Runner, is_true: bool) -> bool:
    """It also keeps the ranks from going on before the file is there."""
    with fresh_scope():
        builders = [GraphBuilder("checkpoint_saved") for _ in range(runner.world_size)]
        flags = [[ops.HcomAllReduce(b.create_const(int(is_true)), "max", WORLD_GROUP)] for b in builders]
        return bool(run_each(runner, builders, flags)[0][0])


def load_checkpoint(
    runner: Runner, graphs: Graphs, path: PathLike, *, missing_ok: bool = False, split: Split | None = None
) -> dict[str, Any]:
    """Set the graphs' variables from a file, whatever number of ranks saved it, and give its `extra`.

    With `missing_ok`, variables that the file lacks keep their values. With Sessions, all ranks must call it.
    """
    spreads, (weights, metadata) = locate(runner, graphs, split), read_header(path)
    checksums, extra = _details(path, metadata)
    _check_names(path, weights.keys(), checksums.keys())
    if (missing := [name for name in spreads if name not in weights]) and (
        not missing_ok or len(missing) == len(spreads)
    ):
        raise FileError(
            f"{path} lacks {len(missing)} of the {len(spreads)} variables, the first being {missing[0]!r}"
            f"{suggestion(missing[0], weights.keys() - spreads.keys())}; "
            + ("is it of another model?" if len(missing) == len(spreads) else "to load the rest, pass missing_ok=True")
        )
    spreads = {name: spread for name, spread in spreads.items() if name in weights}
    values: dict[str, Weight] = dict(weights)
    for name, spread in spreads.items():
        stored = weights[name].stored
        is_converted = spread.frac_bits and stored.dtype in dtypes.FLOATS
        wanted = TensorType(
            stored.dtype if is_converted else dtypes.FP64 if spread.frac_bits else spread.dtype, spread.shape
        )
        if (held := TensorType(stored.dtype, stored.shape)) != wanted:
            raise FileError(f"{name!r} is {held} in {path}, but {wanted} in the graph; is it of another model?")
        # Read here too, so that damage is found before any rank changes anything.
        array = FileWeight(dataclasses.replace(stored, crc32=checksums.get(name))).read()
        if spread.frac_bits:
            try:
                values[name] = ArrayWeight(to_state(array, spread.frac_bits))
            except RuleError as error:
                raise FileError(f"cannot load {name!r} from {path}: {error}") from None
    write_variables(runner, spreads, values)
    return extra


def _checksum_of(details: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(details, sort_keys=True).encode())


def _details(path: PathLike, metadata: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, Any]]:
    """The tensors' checksums, and the user's `extra`."""
    if _KEY not in metadata:
        if any(_DETAILS_CHECKSUM in str(text) for text in metadata.values()):
            raise _damaged(path, f"its metadata is not under the key {_KEY}")
        return {}, {}  # plain weights, from another tool
    try:
        details = dict(json.loads(metadata[_KEY]))
        if details["version"] > VERSION:
            raise FileError(f"{path} is a checkpoint of version {details['version']}; upgrade graphsdk to load it")
        checksum = _checksum_of({key: details[key] for key in ("version", "crc32", "extra")})
        checksums, extra = dict(details["crc32"]), dict(details["extra"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise _damaged(path, f"its metadata cannot be read ({error!r:.100})") from None
    if unknown := details.keys() - {"version", "crc32", "extra", _DETAILS_CHECKSUM}:
        raise _damaged(path, f"its metadata has the unknown entry {min(map(str, unknown))!r:.60}")
    if details.get(_DETAILS_CHECKSUM, checksum) != checksum:
        raise _damaged(path, "its metadata, which holds `extra`, is not what was saved")
    return checksums, extra


def _check_names(path: PathLike, present: Set[str], saved: Set[str]) -> None:
    """Somebody may have dropped tensors or added some. One that only has another name would be skipped unnoticed."""
    if present - saved and saved - present:
        raise _damaged(path, f"it was saved with {min(saved - present)!r}, and holds {min(present - saved)!r} instead")


def _damaged(path: PathLike, problem: str) -> FileError:
    return FileError(f"the checkpoint {path} is damaged: {problem}; copy it again, or load an earlier one")

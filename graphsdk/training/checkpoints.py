"""Checkpoints: every variable whole, in one safetensors file. docs/file-format.md has the format."""

import dataclasses
import zlib
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from graphsdk import ops
from graphsdk.builder import GraphBuilder, fresh_scope
from graphsdk.errors import ConfigError, FileError, RuleError, suggestion
from graphsdk.formats.safetensors import read_header
from graphsdk.formats.torch.standalone.checkpoint_format import as_json, check_names, metadata_of, read_metadata
from graphsdk.ir import ArrayWeight, FileWeight, TensorType, Weight, dtypes
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graphs
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ir.weights.base import raw_bytes
from graphsdk.runtime.executor import Executor
from graphsdk.runtime.session import Session
from graphsdk.support.files import PathLike, as_path, write_atomically
from graphsdk.training.locations import VariableLocation
from graphsdk.training.manual_splits import ManualSplits
from graphsdk.training.master_weights import master_name, widened
from graphsdk.training.state import Locations, build_and_run, locate, read_variables, write_variables
from graphsdk.transforms.fixed_point.numbers import to_state


def save_checkpoint(
    runner: Session | Executor,
    graphs: Graphs,
    path: PathLike,
    *,
    extra: Mapping[str, Any] | None = None,
    split: ManualSplits | None = None,
    check_replicas: bool = True,
) -> Path:
    """Write the graphs' variables whole, with the optimiser's state.

    With Sessions, all ranks must call it, and rank 0 writes.

    Args:
        runner: The Session or Executor that holds the variables.
        graphs: A Graph, a list with one for each rank, or a Program. Every variable in them needs a name.
        path: The safetensors file to write. An older file is replaced only once the new one is complete.
        extra: A dict of your own that JSON can hold, such as {"step": 100}. `load_checkpoint` returns it.
        split: How you split variables by hand, as in `read_variables`.
        check_replicas: Whether to check that ranks with the same part have the same bits, as in `read_variables`.

    Returns:
        The path of the file.

    Raises:
        FileError: The file cannot be written.
        ConfigError: Replicas differ, or `extra` or `split` is not valid.
        GraphError: A variable has no name, or the graphs hold only a part of it.
    """
    target = as_path(path)
    extra_as_json = as_json(extra)
    arrays = read_variables(runner, graphs, split=split, check_replicas=check_replicas)
    if "__metadata__" in arrays:
        raise ConfigError("safetensors keeps the name '__metadata__' for itself; rename that variable")
    first_own_rank = runner.rank if isinstance(runner, Session) else runner.ranks[0]
    failure = None
    if first_own_rank == 0:
        try:
            write_atomically(target, _serialized(arrays, extra_as_json))
        except FileError as error:
            failure = error
    if _is_true_on_any_rank(runner, failure is not None):
        raise failure or FileError(f"rank 0 could not write {target}")
    return target


def _serialized(arrays: dict[str, Array], extra: Mapping[str, Any]) -> bytes:
    import safetensors.numpy

    checksums = {name: zlib.crc32(raw_bytes(array)) for name, array in arrays.items()}
    return safetensors.numpy.save(arrays, metadata_of(checksums, extra))


def _is_true_on_any_rank(runner: Session | Executor, flag: bool) -> bool:
    """All-reduce a flag. This also keeps the ranks from going on before the file is there."""
    with fresh_scope():
        builders = [GraphBuilder("checkpoint_saved") for _ in range(runner.world_size)]
        outputs = [[ops.HcomAllReduce(builder.create_const(int(flag)), "max", WORLD_GROUP)] for builder in builders]
        return bool(build_and_run(runner, builders, outputs)[0][0])


def load_checkpoint(
    runner: Session | Executor,
    graphs: Graphs,
    path: PathLike,
    *,
    missing_ok: bool = False,
    split: ManualSplits | None = None,
) -> dict[str, Any]:
    """Set the graphs' variables from a file, whatever number of ranks saved it. With Sessions, all ranks must call it.

    Args:
        runner: The Session or Executor that holds the variables.
        graphs: A Graph, a list with one for each rank, or a Program. Every variable in them needs a name.
        path: A file from `save_checkpoint`, or any safetensors file with tensors of the variables' names.
        missing_ok: Whether the file may lack some variables, which then keep their values. A master weight that the
            file lacks always starts again from its variable.
        split: How you split variables by hand, as in `read_variables`.

    Returns:
        The `extra` that was saved, or an empty dict.

    Raises:
        FileError: The file is missing, damaged or of another model. No variable is changed then.
    """
    locations = locate(runner, graphs, split)
    weights, metadata = read_header(path)
    checksums, extra = read_metadata(path, metadata)
    check_names(path, weights.keys(), checksums.keys())
    restarted = _masters_to_restart(path, locations, weights.keys())
    _check_missing(path, [name for name in locations if name not in restarted], weights.keys(), missing_ok=missing_ok)
    values = {
        name: _checked_weight(path, name, location, weights[name], checksums.get(name))
        for name, location in locations.items()
        if name in weights
    }
    values |= {master: widened(values[variable]) for master, variable in restarted.items()}
    write_variables(runner, {name: locations[name] for name in values}, values)
    return extra


def _masters_to_restart(path: PathLike, locations: Locations, present: Set[str]) -> dict[str, str]:
    """Return each master weight of which the file has only the variable, with that variable's name.

    If such a master kept its value, the next step would overwrite what was loaded.
    """
    restarted = {}
    for name, location in locations.items():
        master = master_name(name)
        if location.dtype not in dtypes.HALVES or master not in locations or not locations[master].is_optimizer_state:
            continue
        if name in present and master not in present:
            restarted[master] = name
        elif master in present and name not in present:
            raise FileError(f"{path} has the master weight {master!r} but not its variable {name!r}; it needs both")
    return restarted


def _check_missing(path: PathLike, wanted: list[str], present: Set[str], *, missing_ok: bool) -> None:
    missing = [name for name in wanted if name not in present]
    lacks_all = len(missing) == len(wanted)
    if missing and (lacks_all or not missing_ok):
        hint = suggestion(missing[0], present - set(wanted))
        remedy = "is it of another model?" if lacks_all else "to load the rest, pass missing_ok=True"
        raise FileError(
            f"{path} lacks {len(missing)} of the {len(wanted)} variables, "
            f"the first being {missing[0]!r}{hint}; {remedy}"
        )


def _checked_weight(
    path: PathLike, name: str, location: VariableLocation, weight: FileWeight, checksum: int | None
) -> Weight:
    """Check a stored tensor against its variable and its checksum, and return it in the variable's number format."""
    stored = weight.stored
    wanted_dtype = location.dtype
    if location.frac_bits:  # A variable in fixed point is saved as float64, and loads from any float.
        wanted_dtype = stored.dtype if stored.dtype in dtypes.FLOATS else dtypes.FP64
    held = TensorType(stored.dtype, stored.shape)
    wanted = TensorType(wanted_dtype, location.shape)
    if held != wanted:
        raise FileError(f"{name!r} is {held} in {path}, but {wanted} in the graph; is it of another model?")
    # The ranks read their own parts. It is read here too, so that damage is found before any rank changes anything.
    array = FileWeight(dataclasses.replace(stored, crc32=checksum)).read()
    if not location.frac_bits:
        return weight
    try:
        return ArrayWeight(to_state(array, location.frac_bits))
    except RuleError as error:
        raise FileError(f"cannot load {name!r} from {path}: {error}") from None

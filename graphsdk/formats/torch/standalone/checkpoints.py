"""Saving and loading the variables of all ranks as a graphsdk checkpoint, which holds each of them whole."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsdk.errors import ConfigError, FileError, suggestion
from graphsdk.formats.torch.standalone import checkpoint_format, tensor_files
from graphsdk.formats.torch.standalone.collectives import RankGroup, RankWorld
from graphsdk.formats.torch.standalone.integers import LARGEST
from graphsdk.formats.torch.standalone.manifest import RankSpec, TensorSpec
from graphsdk.formats.torch.standalone.weights import TensorFile, blocks_of, bytes_of, part_of, type_text


class _Holder(NamedTuple):
    """A rank that holds a part of a variable, and the name of its tensor."""

    rank: int
    name: str
    spec: TensorSpec


class CheckpointIO:
    """Moves the variables between the ranks and a file. All ranks must make the same calls."""

    def __init__(self, world: RankWorld, specs: Sequence[RankSpec], tensors: Mapping[str, Tensor]) -> None:
        """`specs` has an entry for every rank, and `tensors` are this rank's."""
        self._world = world
        self._tensors = tensors
        self._everyone = RankGroup(range(world.size), None) if world.size > 1 else None
        self._holders: dict[str, list[_Holder]] = {}
        for rank, rank_spec in enumerate(specs):
            for name, spec in rank_spec.tensors.items():
                if spec.variable is not None:
                    self._holders.setdefault(spec.variable, []).append(_Holder(rank, name, spec))

    def save(self, path: Path, extra: Mapping[str, Any] | None, *, check_replicas: bool) -> None:
        """Send the variables to rank 0, which writes them one at a time."""
        extra = checkpoint_format.as_json(extra)
        if check_replicas:
            self._check_replicas()
        types = tensor_files.in_aligned_order({name: self._saved_type(name) for name in self._holders})
        wholes = map(self._collected, types)
        failure = None
        if self._world.rank == 0:
            try:
                with tensor_files.replacing(path) as file:
                    contents = (bytes_of(whole) for whole in wholes if whole is not None)
                    tensor_files.write_safetensors(
                        file, types, contents, lambda checksums: checkpoint_format.metadata_of(checksums, extra)
                    )
            except FileError as error:
                failure = error
        for _ in wholes:  # The other ranks send here. After a failure, rank 0 must still take what they send.
            pass
        self._fail_together(failure, f"rank 0 could not write {path}")

    def load(self, path: Path, *, missing_ok: bool) -> dict[str, Any]:
        """Set this rank's variables from the file, and return the `extra` that it was saved with."""
        failure = None
        try:
            file = TensorFile(path)
            checksums, extra = checkpoint_format.read_metadata(path, file.metadata)
            checkpoint_format.check_names(path, file.names, checksums.keys())
            sources = self._sources(file, missing_ok=missing_ok)
            for _, source in self._own(sources):  # Nothing is changed until every rank has found its tensors whole.
                self._checked(file, source, checksums.get(source))
        except FileError as error:
            failure = error
        self._fail_together(failure, f"another rank could not load {path}")
        for holder, source in self._own(sources):
            self._tensors[holder.name].copy_(part_of(self._checked(file, source, None), holder.spec))
        return extra

    def _saved_type(self, variable: str) -> tuple[str, list[int]]:
        spec = self._holders[variable][0].spec
        return "float64" if spec.frac_bits else spec.dtype, spec.whole_shape

    def _collected(self, variable: str) -> Tensor | None:
        """Return the whole variable on rank 0, as a checkpoint holds it. The other ranks get None."""
        own_rank = self._world.rank
        spec = self._holders[variable][0].spec
        dtype = getattr(torch, spec.dtype)
        whole = torch.empty(spec.whole_shape, dtype=dtype, device="cpu") if own_rank == 0 else None
        for holder, *_ in self._replicas(variable):
            part = self._tensors[holder.name] if holder.rank == own_rank else None
            if self._everyone is not None and holder.rank != 0:
                if part is not None:
                    self._everyone.send(part, 0)
                elif whole is not None:
                    part = self._everyone.receive(holder.spec.shape, dtype, self._world.device, holder.rank)
            if whole is not None and part is not None:
                for in_whole, in_part in blocks_of(holder.spec):
                    whole[in_whole] = part[in_part].cpu()
        return whole.double() * 2.0**-spec.frac_bits if whole is not None and spec.frac_bits else whole

    def _replicas(self, variable: str) -> list[list[_Holder]]:
        """Return the holders of each distinct part of a variable."""
        by_part: dict[str, list[_Holder]] = {}
        for holder in self._holders[variable]:
            by_part.setdefault(str(holder.spec.segments), []).append(holder)
        return list(by_part.values())

    def _check_replicas(self) -> None:
        """Refuse to save if ranks that should hold the same bits do not, because only one of their copies is kept."""
        if self._everyone is None:
            return
        variables = list(self._holders)
        checksums = dict.fromkeys(variables, 0)
        for holder, variable in self._own({variable: variable for variable in variables}):
            checksums[variable] = zlib.crc32(bytes_of(self._tensors[holder.name].cpu()))
        own = torch.tensor([list(checksums.values())], dtype=torch.int64, device=self._world.device)
        by_rank = self._everyone.all_gather(own).tolist()
        for column, variable in enumerate(variables):
            for first, *others in self._replicas(variable):
                for other in others:
                    if by_rank[other.rank][column] != by_rank[first.rank][column]:
                        raise ConfigError(
                            f"{variable!r} differs between ranks {first.rank} and {other.rank}. If each has a part, "
                            f"export with split={{{variable!r}: DIMENSION}}. If the copies differ only by rounding, "
                            "pass check_replicas=False or --no-check-replicas"
                        )

    def _sources(self, file: TensorFile, *, missing_ok: bool) -> dict[str, str]:
        """Return the name of the stored tensor that each variable is set from."""
        sources = {}
        for variable, (holder, *_) in self._holders.items():
            master_of = holder.spec.master_of
            if variable in file.names:
                if master_of is not None and master_of not in file.names:
                    raise FileError(
                        f"{file.path} has the master weight {variable!r} but not its variable {master_of!r}"
                    )
                sources[variable] = variable
            elif master_of is not None and master_of in file.names:
                sources[variable] = master_of  # If it kept its value, the next step would undo the loading.
        missing = [variable for variable in self._holders if variable not in sources]
        if missing and not (sources and missing_ok):
            hint = suggestion(missing[0], file.names - self._holders.keys())
            remedy = "to load the rest, pass missing_ok=True or --missing-ok" if sources else "is it of another model?"
            raise FileError(
                f"{file.path} lacks {len(missing)} of the {len(self._holders)} variables, "
                f"the first being {missing[0]!r}{hint}; {remedy}"
            )
        return sources

    def _own(self, sources: Mapping[str, str]) -> Iterator[tuple[_Holder, str]]:
        """Yield this rank's part of each of these variables, with the name that the variable is mapped to."""
        for variable, source in sources.items():
            yield from ((holder, source) for holder in self._holders[variable] if holder.rank == self._world.rank)

    def _checked(self, file: TensorFile, variable: str, checksum: int | None) -> Tensor:
        """Return a whole variable from the file, in the number format that the ranks hold it in."""
        spec = self._holders[variable][0].spec
        whole = file.read(variable)
        is_for_fixed_point = spec.frac_bits and whole.is_floating_point()  # That loads from any float.
        held = type_text("float64" if is_for_fixed_point else whole.dtype, whole.shape)
        wanted = type_text(*self._saved_type(variable))
        if held != wanted:
            raise FileError(f"{variable!r} is {held} in {file.path}, but {wanted} here; is it of another model?")
        if checksum is not None and zlib.crc32(bytes_of(whole)) != checksum:
            raise checkpoint_format.damaged(file.path, f"the bytes of {variable!r} are not the ones that were saved")
        if not spec.frac_bits:
            return whole
        integers = torch.round(whole.double() * 2.0**spec.frac_bits)
        if not (integers.abs() <= LARGEST).all():
            raise FileError(
                f"{variable!r} in {file.path} holds NaN, or a number too large for {spec.frac_bits} bits of fraction"
            )
        return integers.int()

    def _fail_together(self, failure: FileError | None, message_for_others: str) -> None:
        """Raise on every rank if any has failed. This also keeps the ranks from going on before all are done."""
        has_failed = torch.tensor([int(failure is not None)], dtype=torch.int32, device=self._world.device)
        if self._everyone is not None:
            has_failed = self._everyone.all_reduce(has_failed, "max")
        if has_failed.item():
            raise failure or FileError(message_for_others)

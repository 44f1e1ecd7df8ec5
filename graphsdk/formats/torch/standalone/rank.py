"""One rank of an exported model."""

import atexit
import datetime
import os
import sys
import types
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from graphsdk.errors import ConfigError, FileError
from graphsdk.formats.torch.standalone import launch
from graphsdk.formats.torch.standalone.checkpoints import CheckpointIO
from graphsdk.formats.torch.standalone.collectives import RankWorld
from graphsdk.formats.torch.standalone.feeds import bind_inputs
from graphsdk.formats.torch.standalone.manifest import Manifest, RankSpec, read_manifest, read_rank
from graphsdk.formats.torch.standalone.weights import load_tensors

PathLike = str | os.PathLike[str]


class ExportedRank:
    """This process's part of an exported model. All ranks must make one, and then make the same calls.

    It joins the other ranks, unless torch.distributed is started already.

    Args:
        folder: The folder of the export.
        device: "cpu", "cuda" or "npu", perhaps with a number. By default it is this rank's card, or else the CPU.
        backend: "gloo", "nccl" or "hccl". By default it is the one that belongs to the device.
        timeout: How many seconds to wait for the other ranks. By default torch decides.
        weights: safetensors files with the tensors that the graph lacked. `{rank}` in a path stands for the rank.
        check_shapes: Whether the ranks compare shapes before each collective, if the inputs decide those. Without
            that, ranks that are fed sizes which do not fit together hang or crash.

    Attributes:
        model: The torch module. Its `forward` takes the inputs in order, on the rank's device.
        tensors: The module's constants and variables, by their names in the graph.
        world: The rank's number, the number of ranks, the device and the groups.
        manifest: What export.json says.
        spec: What this rank's JSON file says.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        device: str | None = None,
        backend: str | None = None,
        timeout: float | None = None,
        weights: Sequence[PathLike] = (),
        check_shapes: bool = False,
    ) -> None:
        self.folder = Path(folder)
        self.manifest = read_manifest(self.folder)
        place = launch.find_place()
        if dist.is_initialized():
            place = place._replace(rank=dist.get_rank(), world_size=dist.get_world_size())
        _check_world_size(self.manifest, place)
        self.world = RankWorld(place.rank, place.world_size, launch.choose_device(device, place.device_index))
        if self.manifest.uses_float64 and self.world.device.type == "npu":
            raise ConfigError(
                "the graph has float64 tensors, which an NPU lacks; build it in float32, and export again"
            )

        self.spec = read_rank(self.folder, self._number_of_files(place.rank))
        self._supplied = [Path(str(path).replace("{rank}", str(place.rank))) for path in weights]
        if self._supplied and not self._lacks_tensors():
            raise ConfigError("the export has all its weights, so --weights has no use; to set variables, use --load")
        limit = None if timeout is None else datetime.timedelta(seconds=timeout)
        if not dist.is_initialized() and (place.world_size > 1 or self.spec.groups):
            launch.join(place, self.world.device, backend, limit)
        members = {name: own or range(place.world_size) for name, own in self.spec.groups.items()}
        checks_shapes = check_shapes and self.manifest.has_varying_shapes
        self.world.make_groups(self.manifest.groups, members, checks_shapes=checks_shapes, timeout=limit)
        atexit.register(self.world.close)  # It runs before the `launch` module's own function.
        self.reset()

    def reset(self) -> None:
        """Make the model anew, with the values that it was exported with."""
        self.model = nn.Module()  # This and the next line free the memory of the old tensors first.
        self.tensors: dict[str, nn.Parameter] = {}
        own_file = self.folder / f"rank{self._number_of_files(self.world.rank)}.safetensors"
        self.tensors = load_tensors(self.spec.tensors, own_file, self._supplied, self.world.device)
        self.model = model_class(self.folder / self.spec.model)(self.tensors, self.world)

    def run(self, feed: Mapping[str, Any] | None = None) -> dict[str, Tensor]:
        """Run the model once on arrays or tensors by their inputs' names, and return its outputs by name."""
        inputs = bind_inputs(self.spec.inputs, feed or {}, self.world.device)
        with torch.no_grad():
            results = self.model(*inputs)
        outputs = [results] if isinstance(results, Tensor) else results or []
        return dict(zip(self.spec.outputs, outputs, strict=True))

    def save_checkpoint(
        self, path: PathLike, *, extra: Mapping[str, Any] | None = None, check_replicas: bool = True
    ) -> None:
        """Write every variable whole, in the file that `graphsdk.training.load_checkpoint` reads. Rank 0 writes it.

        `extra` is a dict of your own that JSON can hold. `check_replicas` refuses copies of a variable that differ.
        """
        self._checkpoint_io().save(Path(path), extra, check_replicas=check_replicas)

    def load_checkpoint(self, path: PathLike, *, missing_ok: bool = False) -> dict[str, Any]:
        """Set the variables from a checkpoint of any number of ranks, and return its `extra`.

        With `missing_ok`, the variables that the file lacks keep their values.
        """
        return self._checkpoint_io().load(Path(path), missing_ok=missing_ok)

    def check_has_checkpoints(self) -> None:
        """Raise a ConfigError if the variables cannot be saved or loaded."""
        if self.manifest.checkpoint_problem:
            raise ConfigError(f"this model has no checkpoints: {self.manifest.checkpoint_problem}")

    def _checkpoint_io(self) -> CheckpointIO:
        self.check_has_checkpoints()
        specs = [read_rank(self.folder, self._number_of_files(rank)) for rank in range(self.world.size)]
        return CheckpointIO(self.world, specs, self.tensors)

    def _number_of_files(self, rank: int) -> int:
        """Return the number in the names of the files that a rank runs."""
        return 0 if self.manifest.world_size is None else rank

    def _lacks_tensors(self) -> bool:
        others = (read_rank(self.folder, rank) for rank in range(self.manifest.world_size or 0))
        return _needs_files(self.spec) or any(map(_needs_files, others))


def _needs_files(spec: RankSpec) -> bool:
    return any(tensor.source == "supplied" for tensor in spec.tensors.values())


def _check_world_size(manifest: Manifest, place: launch.LaunchPlace) -> None:
    wanted = manifest.world_size
    if wanted not in (None, place.world_size):
        raise ConfigError(
            f"the model is for {wanted} ranks, but {place.world_size} started; "
            f"on one machine, use torchrun --nproc-per-node {wanted}"
        )


def model_class(path: Path) -> Any:
    """Return the class Model of a Python file. It is not imported, since a new export can look unchanged to Python."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}; copy the whole folder of the export") from None
    module = types.ModuleType(f"exported_{path.stem}_{zlib.crc32(source):08x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # torch.compile looks for the model's globals there.
    exec(compile(source, path, "exec"), vars(module))
    return module.Model

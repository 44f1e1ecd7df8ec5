"""Finding the handle of a tensor, by its storage and its geometry.

Python objects will not do for that: autograd, `.data` and DDP's buckets all make new ones for old memory.
"""

import dataclasses
from collections.abc import Callable

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from graphsdk.formats.torch.distributed import internals
from graphsdk.formats.torch.distributed.geometry import Geometry
from graphsdk.formats.torch.distributed.snapshots import Names, snapshot
from graphsdk.formats.torch.distributed.steps import Context, Handle, Operation, Source, Step, copying

aten = torch.ops.aten


@dataclasses.dataclass(eq=False)
class Storage:
    """What is known of one storage.

    Attributes:
        reference: It keeps other storages from getting this one's key, but does not keep the data.
        handles: The tensors in it that steps have made or read.
        roots: Those of them that are no views. They do not overlap.
        is_made_here: Whether it was allocated during the recording.
        dropout_rate: If it holds a mask that dropout has just drawn, the share of zeros that was asked for.
    """

    reference: StorageWeakRef
    handles: dict[Geometry, Handle] = dataclasses.field(default_factory=dict)
    roots: list[Handle] = dataclasses.field(default_factory=list)
    is_made_here: bool = False
    dropout_rate: float | None = None

    def add_root(self, handle: Handle) -> Handle:
        self.roots.append(handle)
        self.handles[handle.geometry] = handle
        return handle

    def forget(self) -> None:
        """Make its tensors sources when they are next read."""
        self.handles, self.roots, self.dropout_rate = {}, [], None


class Storages:
    """Gives each tensor a handle. For one that no step has made, it adds a source, or the steps that make it a view."""

    def __init__(self, add_step: Callable[[Step], None], *, keeps_values: bool) -> None:
        self.names = Names()
        self._add_step = add_step
        self._keeps_values = keeps_values
        self._by_key: dict[int, Storage] = {}

    def of(self, tensor: torch.Tensor) -> Storage:
        key = internals.storage_key(tensor)
        if key not in self._by_key:
            self._by_key[key] = Storage(StorageWeakRef(tensor.untyped_storage()))
        return self._by_key[key]

    def handle(self, tensor: torch.Tensor, context: Context) -> Handle:
        storage, geometry = self.of(tensor), Geometry.of(tensor)
        if geometry in storage.handles:
            return storage.handles[geometry]
        if not geometry.element_count:  # FSDP leaves a rank such a part of a small weight.
            return storage.handles.setdefault(geometry, Handle(geometry, source=self.source(tensor, context)))
        root = next((own for own in storage.roots if own.geometry.contains(geometry)), None)
        if root is None and any(own.geometry.overlaps(geometry) for own in storage.roots):
            root = self._join_roots(tensor, storage, context)
        if root is None:
            return storage.add_root(Handle(geometry, source=self.source(tensor, context)))
        return storage.handles.get(geometry) or self._add_view(storage, root, geometry, context)

    def source(self, tensor: torch.Tensor, context: Context) -> Source:
        """Take the values that a tensor has now."""
        storage = self.of(tensor)
        source = snapshot(tensor, context.site, keeps_values=self._keeps_values)
        source.is_parameter = isinstance(tensor, torch.nn.Parameter)
        source.is_state = not storage.is_made_here
        source.dropout_rate = storage.dropout_rate
        if source.is_parameter or (tensor.ndim and not context.site.part_of_torch):
            source.name = self.names.of(tensor, is_parameter=source.is_parameter)
        return source

    def _add_view(self, storage: Storage, root: Handle, geometry: Geometry, context: Context) -> Handle:
        view = storage.handles[geometry] = Handle(geometry, root)
        args = (root, geometry.shape, geometry.strides, geometry.offset - root.geometry.offset)
        self._add_step(Operation(aten.as_strided.default, args, {}, view, [root], [], [view], context))
        return view

    def _join_roots(self, tensor: torch.Tensor, storage: Storage, context: Context) -> Handle:
        """Make the whole storage one root, and copy into it what steps have computed for its parts."""
        byte_count = tensor.untyped_storage().nbytes()
        with internals.unrecorded():
            whole = tensor.as_strided([byte_count // tensor.dtype.itemsize], [1], 0)
        computed = [own for own in storage.roots if own.is_written or own.source is None or own.source.is_argument]
        source = self.source(whole, context)
        source.is_state = False  # A graph keeps its parts, which were there first.
        storage.forget()
        root = storage.add_root(Handle(Geometry.of(whole), source=source))
        for part in computed:
            root.is_written = True
            root.is_derived |= part.is_derived
            is_inside = root.geometry.contains(part.geometry)
            view = self._add_view(storage, root, part.geometry, context) if is_inside else root
            self._add_step(copying(part, view, context)._replace(is_opaque=not is_inside))
        return root

"""All that recording uses of torch and Python beyond their public interfaces, to be checked for a new torch."""

import atexit
import contextlib
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (importing it registers the backend)

__all__ = ["FakeTensor", "c10d"]

parse_arguments_of_to = torch._C._nn._parse_to
CALL_OF_MODULE = torch.nn.Module._call_impl.__code__
_NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


def storage_key(tensor: torch.Tensor) -> int:
    """Return a number for a tensor's storage. No other storage gets it while a StorageWeakRef to this one lives."""
    return int(tensor.untyped_storage()._cdata)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor inside a DTensor or the result of a functional collective, without waiting for it."""
    if isinstance(tensor, DTensor):
        return local_part(tensor._local_tensor)
    return local_part(tensor.elem) if isinstance(tensor, AsyncCollectiveTensor) else tensor


def finished(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor inside one, once any functional collective has filled it."""
    if isinstance(tensor, DTensor):
        return finished(tensor._local_tensor)
    return finished(tensor.trigger_wait()) if isinstance(tensor, AsyncCollectiveTensor) else tensor


def has_data(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and not tensor.is_meta


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def fake_like(mode: FakeTensorMode, meta: torch.Tensor) -> torch.Tensor:
    """Return a new fake tensor on the CPU with the dtype, the sizes and the strides of one on the meta device."""
    return FakeTensor(mode, meta, torch.device("cpu"))


def forget_constant(tensor: torch.Tensor) -> None:
    """A fake tensor that was made from a number remembers it, even after a collective has written to it."""
    if isinstance(tensor, FakeTensor) and tensor.constant is not None:
        tensor.fake_mode.fake_tensor_converter.invalidate_constant_aliases(tensor.constant)


def needs_data(error: BaseException) -> bool:
    """Return whether an error says that the values of a fake tensor were asked for."""
    texts = ("tensor subclasses", "Cannot access data pointer", "its data is not allocated", "FakeTensor")
    says_so = isinstance(error, RuntimeError) and any(text in str(error) for text in texts)
    return says_so or isinstance(error, _NEEDS_DATA)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Compute on real tensors inside the `with` block, unseen by every mode and by autograd."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def without_function_modes() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def next_autograd_number() -> int:
    """Return the number that the next node of autograd's graph will get."""
    return int(torch._C._autograd._get_sequence_nr())


def running_autograd_number() -> int | None:
    """Return the number of the node whose backward is running, or None in a forward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def is_in_backward() -> bool:
    """This also holds in the callbacks that DDP and FSDP run after the last node."""
    return bool(torch._C._current_graph_task_id() != -1)


def process_group_of(argument: Any) -> dist.ProcessGroup:
    """Return the group that an operator's argument stands for: a name, a boxed group or the group itself."""
    if isinstance(argument, str):
        return torch._C._distributed_c10d._resolve_process_group(c10d.GroupName(argument))
    return argument if isinstance(argument, dist.ProcessGroup) else dist.ProcessGroup.unbox(argument)


def current_premultiplier() -> float:
    """Return the factor of the PREMUL_SUM that is being dispatched. Only the function that was called still has it."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_filename == c10d.__file__ and "op" in frame.f_locals:
            return float(frame.f_locals["op"].factor)
    raise NotImplementedError("graphsdk takes PREMUL_SUM only through the functions of torch.distributed")


def next_group_name() -> str:
    return str(c10d._world.group_count)


def default_group() -> dist.ProcessGroup:
    return c10d._get_default_group()


def keep_first_buckets_of_ddp() -> None:
    """DDP regroups its buckets after one step, through a broadcast of indices that fake tensors cannot hold."""
    reducer: Any = torch._C._distributed_c10d.Reducer
    reducer._rebuild_buckets = lambda self: False


def forget_exit_handlers() -> None:
    """Drop those of the process that this one was forked from, and torch's, which would remove its own operators."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has a storage and strides of its own, unlike a sparse one or a wrapper."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_exotic = tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized
    return not is_exotic and (not is_wrapper or isinstance(tensor, FakeTensor))

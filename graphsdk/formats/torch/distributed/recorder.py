"""The dispatch mode that sees each operator of a rank, after autograd and before the kernels."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from graphsdk.formats.torch.distributed import internals
from graphsdk.formats.torch.distributed.communicator import OpenCall, RankCommunicator, RecordedWork
from graphsdk.formats.torch.distributed.functional import FunctionalReader
from graphsdk.formats.torch.distributed.operator_facts import facts_of, named_arguments, tensors_in, written_tensors
from graphsdk.formats.torch.distributed.tape import Tape
from graphsdk.formats.torch.distributed.transfers import READERS, Transfers
from graphsdk.formats.torch.internals import OpOverload, TorchDispatchMode, schema_of

_FUNCTIONAL_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd")
_PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter, internals.FakeTensor}
_WITHOUT_TRANSFER = ("_wrap_tensor_autograd", "check_for_nan")
_WITHOUT_TENSOR_WORK = ("prim", "profiler")

Handler = Callable[["RankRecorder", OpOverload, Sequence[Any], Mapping[str, Any]], Any]


class RankRecorder(TorchDispatchMode):
    """Answers the rank's collectives through the communicator, and lets the tape run all else."""

    supports_higher_order_operators = True

    def __init__(self, communicator: RankCommunicator, tape: Tape) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._communicator = communicator
        self._tape = tape
        self._works: list[RecordedWork] = []  # torch holds only their C++ halves.
        self._calls_by_result: dict[int, list[OpenCall]] = {}  # of functional collectives, by storage

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch.compile is off, and the guard against it would cost more than most operators.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and not _PLAIN_TYPES.issuperset(types):
            return self._leave_to_subclass(args)
        handler = _handler_of(func)
        with internals.without_function_modes():
            if handler is RankRecorder._compute and not self._tape.is_running and not self._communicator.open_calls:
                return func(*args, **kwargs)
            return handler(self, func, args, kwargs)

    def _leave_to_subclass(self, args: Sequence[Any]) -> Any:
        """Let a DTensor or the like turn the call into calls on plain tensors, which come here in turn."""
        if self._tape.is_running:
            with internals.without_function_modes():
                for tensor in tensors_in(args):
                    if isinstance(tensor, torch.nn.Parameter):
                        self._tape.parameters.add(tensor)
        return NotImplemented

    def _pass_on(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return op(*args, **kwargs)

    def _compute(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        facts = facts_of(op)
        if self._communicator.open_calls and facts.reads_elements:
            written = written_tensors(facts, args, kwargs)
            read = [own for own in tensors_in([*args, *kwargs.values()]) if not any(own is other for other in written)]
            self._communicator.check_access(read, written)
        return self._tape.run(op, facts, args, kwargs) if self._tape.is_running else op(*args, **kwargs)

    def _communicate(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        given = named_arguments(op, args, kwargs)
        group = internals.process_group_of(given["process_group"])
        transfers = READERS[_name_of(op)](Transfers(group), given)
        work = RecordedWork(self._communicator, [self._communicator.start(own, group) for own in transfers])
        result_count = len(schema_of(op).returns)
        if not given.get("async_op", True) or not result_count:
            work.wait()
        self._works.append(work)
        return (None, work.boxed(), (args[0], work.boxed()))[result_count]

    def _communicate_functionally(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        given = named_arguments(op, args, kwargs)
        group = internals.process_group_of(given["group_name"])
        reader = FunctionalReader(
            Transfers(group), lambda own, *args, **kwargs: self._compute(own, args, kwargs), given
        )
        results = []
        for transfer, result in getattr(reader, _name_of(op))():
            started = self._communicator.start(transfer, group)
            self._calls_by_result.setdefault(internals.storage_key(result), []).append(started)
            results.append(result)
        return results if isinstance(schema_of(op).returns[0].type, torch.ListType) else results[0]

    def _wait_for_tensor(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
        tensor: torch.Tensor = args[0]
        for started in self._calls_by_result.pop(internals.storage_key(tensor), ()):
            self._communicator.wait(started)
        return tensor

    def _refuse(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        raise NotImplementedError(f"graphsdk cannot record the collective {op}")


def _name_of(op: OpOverload) -> str:
    return op.__name__.partition(".")[0]


@functools.cache
def _handler_of(op: Any) -> Handler:
    if not isinstance(op, OpOverload) or op.namespace in _WITHOUT_TENSOR_WORK or _name_of(op) in _WITHOUT_TRANSFER:
        return RankRecorder._pass_on
    name = _name_of(op)
    if op.namespace == "c10d":
        return RankRecorder._communicate if name in READERS else RankRecorder._refuse
    if op.namespace in _FUNCTIONAL_NAMESPACES:
        if name == "wait_tensor":
            return RankRecorder._wait_for_tensor
        return RankRecorder._communicate_functionally if hasattr(FunctionalReader, name) else RankRecorder._refuse
    return RankRecorder._refuse if name == "shard_dim_alltoall" or op.namespace == "symm_mem" else RankRecorder._compute


class _ThreadGuard(TorchDispatchMode):
    """Refuses the collectives of any other thread than the main one. The fake backend would give them false values."""

    def __init__(self, on_refusal: Callable[[BaseException], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_refusal = on_refusal

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _handler_of(func) not in (RankRecorder._compute, RankRecorder._pass_on, RankRecorder._wait_for_tensor):
            self._on_refusal(NotImplementedError("graphsdk records collectives only in the main thread"))
        return func(*args, **(kwargs or {}))


def guard_other_threads(on_refusal: Callable[[BaseException], None]) -> None:
    """Have each thread that starts from now on call `on_refusal` if it communicates."""
    start = threading.Thread.start

    def start_guarded(thread: threading.Thread) -> None:
        run = thread.run

        def run_guarded() -> None:
            with _ThreadGuard(on_refusal):
                run()

        thread.run = run_guarded  # type: ignore[method-assign]
        start(thread)

    threading.Thread.start = start_guarded  # type: ignore[method-assign,assignment]

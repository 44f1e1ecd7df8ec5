"""The transport of `simulate`, whose ranks are threads of one process.

Only one thread runs at a time, in a fixed order, so that a run is repeatable and easy to step through in a debugger.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from graphsdk.errors import PeerError, RunError
from graphsdk.runtime.transport.base import Lane, Transfers, Transport

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

_QueueKey = tuple[int, int, Lane]  # the sender, the receiver and the lane


class LocalWorld:
    """The scheduler of the ranks' threads, and the queues of the tensors that they have sent."""

    def __init__(self, size: int) -> None:
        self.transports = [_LocalTransport(self, rank, size) for rank in range(size)]
        self.queues: dict[_QueueKey, collections.deque[Tensor]] = collections.defaultdict(collections.deque)
        self.blocked: dict[int, _QueueKey] = {}  # for each waiting rank, the queue that it waits on
        self.ready: collections.deque[int] = collections.deque()  # the ranks that can run, in the order of their turns
        self._turns = [threading.Semaphore(0) for _ in range(size)]
        self._failure: BaseException | None = None

    def run(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Run one task for each rank and return their results, or raise the first failure. Rank 0 uses this thread."""
        results: list[Any] = [None] * len(tasks)

        def work(rank: int) -> None:
            try:
                self._await_turn(rank)
                results[rank] = tasks[rank]()
            except BaseException as error:
                self._fail(error)
            self._pass_turn()

        self.ready.extend(range(len(tasks)))
        threads = [
            threading.Thread(target=work, args=(rank,), name=f"rank {rank}", daemon=True)
            for rank in range(1, len(tasks))
        ]
        try:
            for thread in threads:
                thread.start()
            self._pass_turn()
            work(0)
            for thread in threads:
                thread.join()
        except BaseException as error:
            self._fail(error)
        if self._failure is not None:
            raise self._failure
        return results

    def wait_for_tensor(self, rank: int, queue: _QueueKey) -> None:
        """Let the other ranks run until one of them has put a tensor into the queue."""
        self.blocked[rank] = queue
        self._pass_turn()
        self._await_turn(rank)

    def _await_turn(self, rank: int) -> None:
        self._turns[rank].acquire()
        if self._failure is not None:
            raise PeerError("another rank failed")

    def _pass_turn(self) -> None:
        """Wake the next rank that can run. If there is none and some rank is waiting, that is a deadlock."""
        if self._failure is not None:
            return
        if self.ready:
            self._turns[self.ready.popleft()].release()
        elif self.blocked:
            waits = [
                f"rank {rank} at {self.transports[rank].position} for rank {sender}"
                for rank, (sender, _, _) in self.blocked.items()
            ]
            self._fail(RunError(f"every rank waits: {'; '.join(waits)}"))

    def _fail(self, error: BaseException) -> None:
        """Record the first failure, and wake all ranks so that they stop."""
        if self._failure is None:
            self._failure = error
            for turn in self._turns:
                turn.release()


class _LocalTransport(Transport):
    def __init__(self, world: LocalWorld, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._world = world

    def _exchange(self, sends: Transfers, receives: Transfers, lane: Lane) -> None:
        world = self._world
        # A tensor that goes to several ranks is copied only once.
        distinct = {id(tensor): tensor for _, tensor in sends}
        copies = {key: tensor.clone() for key, tensor in distinct.items()}
        for peer, tensor in sends:
            queue = (self.rank, peer, lane)
            world.queues[queue].append(copies[id(tensor)])
            if world.blocked.get(peer) == queue:
                del world.blocked[peer]
                world.ready.append(peer)
        for peer, tensor in receives:
            queue = (peer, self.rank, lane)
            if not world.queues[queue]:
                world.wait_for_tensor(self.rank, queue)
            tensor.view(-1).copy_(world.queues[queue].popleft().view(-1))

    def close(self, failure: str | None = None) -> None:
        """Do nothing. There is nothing to free, and `LocalWorld.run` passes failures on to the other ranks."""

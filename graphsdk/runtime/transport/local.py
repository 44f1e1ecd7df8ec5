"""Ranks as threads of one process, which take turns so that a run is repeatable and easy to step through."""

import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from graphsdk.errors import PeerError, RunError
from graphsdk.runtime.transport.base import Lane, Transfers, Transport

T = TypeVar("T")


class LocalWorld:
    def __init__(self, size: int) -> None:
        self.transports = [_LocalTransport(self, rank, size) for rank in range(size)]
        self.mail: dict[tuple[int, int, Lane], collections.deque[torch.Tensor]] = collections.defaultdict(
            collections.deque
        )
        self.blocked: dict[int, tuple[int, int, Lane]] = {}
        self.ready: collections.deque[int] = collections.deque()
        self._turns = [threading.Semaphore(0) for _ in range(size)]
        self._failure: BaseException | None = None

    def run(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Run one task for each rank, and raise the first failure."""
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
            threading.Thread(target=work, args=(r,), name=f"rank {r}", daemon=True) for r in range(1, len(tasks))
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

    def wait_for_mail(self, rank: int, box: tuple[int, int, Lane]) -> None:
        self.blocked[rank] = box
        self._pass_turn()
        self._await_turn(rank)

    def _await_turn(self, rank: int) -> None:
        self._turns[rank].acquire()
        if self._failure is not None:
            raise PeerError("another rank failed")

    def _pass_turn(self) -> None:
        if self._failure is None and self.ready:
            self._turns[self.ready.popleft()].release()
        elif self._failure is None and self.blocked:
            waits = (f"rank {r} at {self.transports[r].position} for rank {box[0]}" for r, box in self.blocked.items())
            self._fail(RunError(f"every rank waits: {'; '.join(waits)}"))

    def _fail(self, error: BaseException) -> None:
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
        copies = {id(tensor): tensor for _, tensor in sends}
        copies = {key: tensor.clone() for key, tensor in copies.items()}
        for peer, tensor in sends:
            world.mail[box := (self.rank, peer, lane)].append(copies[id(tensor)])
            if world.blocked.get(peer) == box:
                del world.blocked[peer]
                world.ready.append(peer)
        for peer, tensor in receives:
            if not world.mail[box := (peer, self.rank, lane)]:
                world.wait_for_mail(self.rank, box)
            tensor.view(-1).copy_(world.mail[box].popleft().view(-1))

    def close(self, failure: str | None = None) -> None:
        """There is nothing to free, and LocalWorld.run passes failures on."""

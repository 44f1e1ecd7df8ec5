"""Finding the ranks that wait for each other."""

from collections.abc import Iterator, Mapping


def wait_cycles(awaited_by_rank: Mapping[int, int]) -> Iterator[list[int]]:
    """Follow each waiting rank to the one that it waits for, and yield the paths that come back to themselves."""
    waits_for = dict(awaited_by_rank)
    while waits_for:
        rank = next(iter(waits_for))
        path = []
        while rank in waits_for:
            path.append(rank)
            rank = waits_for.pop(rank)
        if rank in path:
            yield path[path.index(rank) :]

"""Checking the graphs and feeds of all ranks together, before any rank computes."""

import weakref
from collections.abc import Hashable, Sequence

from graphsdk.analysis.incomplete import refuse_incomplete
from graphsdk.checker.check import check_ranks
from graphsdk.checker.findings import CheckWarning, raise_errors
from graphsdk.checker.replicas import check_feeds
from graphsdk.errors import FeedError
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.runtime.feeds import Feeds, Shapes, bind, feed_per_rank, with_shapes
from graphsdk.runtime.fetches import with_fetches
from graphsdk.support.lru_cache import LRUCache
from graphsdk.support.user_warnings import warn_user


class Preflight:
    """Checks the runs of a whole world, once for each new combination of graphs and feed shapes."""

    def __init__(self, warn: bool = True) -> None:
        self._warn = warn
        self._passed: LRUCache[None] = LRUCache(256)
        # Layouts take as long to infer as a graph does to compile, and hardly depend on the feeds' sizes.
        self._inferred: weakref.WeakKeyDictionary[Graph, Hashable] = weakref.WeakKeyDictionary()
        self.warned: set[tuple[str, str]] = set()  # the code and message of each warning that was issued

    def bind(
        self, graphs: Sequence[Graph], feeds: Feeds, fetch: Sequence[str], *, is_from_shard: bool = False
    ) -> list[list[Array]]:
        """Return each rank's input arrays, after checking that the ranks fit together with these shapes.

        The layouts of graphs that come straight from `shard` are right by construction, and are not inferred.
        """
        refuse_incomplete(graphs, "run")
        arrays = _bind_each_rank(graphs, feeds)
        shapes = [tuple(array.shape for array in rank_arrays) for rank_arrays in arrays]
        # The cache must not keep a graph alive, so its keys hold weak references.
        key = (tuple(map(weakref.ref, graphs)), tuple(shapes), fetch)
        self._passed.get(key, lambda: self._check(graphs, shapes, arrays, fetch, is_from_shard))
        return arrays

    def _check(
        self,
        graphs: Sequence[Graph],
        shapes: Sequence[Shapes],
        arrays: Sequence[Sequence[Array]],
        fetch: Sequence[str],
        is_from_shard: bool,
    ) -> None:
        cases = list(zip(graphs, shapes, strict=True))
        specialized = {
            (graph, feed_shapes): with_shapes(with_fetches(graph, fetch), feed_shapes)
            for graph, feed_shapes in dict.fromkeys(cases)
        }
        world = tuple(map(weakref.ref, graphs))
        findings = check_ranks(
            [specialized[case] for case in cases],
            output_count=len(graphs[0].outputs) if fetch else None,
            with_layouts=not is_from_shard and self._inferred.get(graphs[0]) != world,
        )
        raise_errors(findings)
        self._inferred[graphs[0]] = world
        findings += check_feeds(graphs, arrays)
        if self._warn:
            for finding in findings:
                self.warned.add((finding.code, finding.message))
                warn_user(str(finding), CheckWarning)


def _bind_each_rank(graphs: Sequence[Graph], feeds: Feeds) -> list[list[Array]]:
    """Bind each rank's feed. Ranks that share a graph and a feed share the arrays too."""
    bound: dict[tuple[Graph, int], list[Array]] = {}
    arrays = []
    for rank, (graph, feed) in enumerate(zip(graphs, feed_per_rank(feeds, len(graphs)), strict=True)):
        key = (graph, id(feed))
        if key not in bound:
            try:
                bound[key] = bind(graph, feed)
            except FeedError as error:
                raise FeedError(f"rank {rank}: {error}") from None
        arrays.append(bound[key])
    return arrays

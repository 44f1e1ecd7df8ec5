"""On random calls with an open order, the check of dumps is compared with a search through every order."""

import functools
import itertools
import random

from graphsdk.analysis.communication import Event
from graphsdk.analysis.dumped_calls import DumpedCall, DumpedCommunication
from graphsdk.checker.dumps import check_dumps

RANKS = range(3)
GROUPS = {"a": (0, 1), "b": (1, 2), "all": (0, 1, 2)}
BLANK = Event(**dict.fromkeys(Event._fields))._replace(
    name="", label="", op="HcomAllReduce", dtypes=("int8",), branch=""
)


def random_job(rng):
    """Return each rank's calls as (group, size, after). They fit before they are shuffled and changed."""
    plan = [(rng.choice(list(GROUPS)), rng.randint(1, 2)) for _ in range(rng.randint(2, 5))]
    job = []
    for rank in RANKS:
        own = [call for call in plan if rank in GROUPS[call[0]]]
        if rng.random() < 0.4:
            rng.shuffle(own)
        if own and rng.random() < 0.1:
            own[0] = (own[0][0], 3)
        calls = []
        for group, size in own:
            after = 0
            for position, earlier in enumerate(calls):
                if rng.random() < 0.6:
                    after |= earlier[2] | 1 << position
            calls.append((group, size, after))
        job.append(calls)
    return job


def can_finish(job):
    @functools.cache
    def search(done):
        if all(done[rank] == (1 << len(job[rank])) - 1 for rank in RANKS):
            return True
        for group, size in {call[:2] for calls in job for call in calls}:
            choices = [ready(rank, done[rank], group, size) if rank in GROUPS[group] else [0] for rank in RANKS]
            for bits in itertools.product(*choices):
                if search(tuple(map(int.__or__, done, bits))):
                    return True
        return False

    def ready(rank, done, group, size):
        waiting = [(1 << position, call) for position, call in enumerate(job[rank]) if not done >> position & 1]
        return [bit for bit, call in waiting if call[:2] == (group, size) and not call[2] & ~done]

    return search((0,) * len(RANKS))


def severities(job, level):
    graphs = {}
    for rank, own in enumerate(job):
        calls = [
            DumpedCall(BLANK._replace(group=group if level == 1 else "", shapes=((size,),)), None, None, after)
            for group, size, after in own
        ]
        graphs[rank] = [(0, DumpedCommunication(tuple(calls), level))]
    groups = {call[0]: (GROUPS[call[0]],) for own in job for call in own} if level == 1 else {}
    return {finding.severity for finding in check_dumps(graphs, len(RANKS), groups).findings}


def test_an_error_means_that_no_order_finishes():
    rng = random.Random(0)
    hang_count = error_count = 0
    for _ in range(1500):
        job = random_job(rng)
        found = severities(job, level=1)
        if can_finish(job):
            assert "error" not in found | severities(job, level=2), job
        else:
            assert found, job
            hang_count += 1
            error_count += "error" in found
    assert hang_count > 300 and error_count > 0.9 * hang_count

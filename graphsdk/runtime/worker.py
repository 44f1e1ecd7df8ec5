"""What each process of an Executor does: hold a Session, and run what the launcher sends."""

import contextlib
import os
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from graphsdk.checker import CheckWarning
from graphsdk.errors import GraphSDKError, RunError
from graphsdk.formats import wire
from graphsdk.ir.graph import Graph
from graphsdk.runtime.launch.job import describe_error
from graphsdk.runtime.overflow import OverflowReport
from graphsdk.runtime.profile import Profile, spans_of
from graphsdk.runtime.session import Session
from graphsdk.support.channel import Channel, ChannelClosed


def serve(launcher: Channel, settings: dict[str, Any]) -> None:
    graphs: dict[int, Graph] = {}
    warnings.simplefilter("ignore", CheckWarning)  # The launcher has checked the graphs, and has warned.
    with reporting_failures(launcher), Session(**settings) as session:
        launcher.send({"ready": True})
        while _answer(launcher, session, graphs):
            pass


@contextlib.contextmanager
def reporting_failures(launcher: Channel) -> Iterator[None]:
    """Wraps the whole life of a rank's process, and ends it."""
    rank = f"rank {os.environ['RANK_ID']}"
    try:
        yield
    except ChannelClosed:
        pass
    except GraphSDKError as error:
        launcher.try_send(describe_error(error, None if isinstance(error, RunError) else f"{rank}: {error}"))
    except BaseException as error:
        launcher.try_send(describe_error(error, f"{rank} failed: {error!r}\n{traceback.format_exc()}"))
    os._exit(0)  # Nothing is left to flush, and taking torch down costs a third of a second.


def _answer(launcher: Channel, session: Session, graphs: dict[int, Graph]) -> bool:
    message = launcher.receive()
    if "close" in message:
        return False
    for key in message["forget"]:
        graphs.pop(key, None)
    if message["graph"] is not None:
        graphs[message["key"]] = wire.decode(message["graph"])
    graph, profile = graphs[message["key"]], Profile() if message["profile"] else None
    feed = dict(zip(graph.input_names, message["feed"], strict=True))
    outputs = session.run(
        graph,
        feed,
        fetch=message["fetch"],
        check_finite=message["check_finite"],
        profile=profile,
        overflows=(report := OverflowReport()),
    )
    launcher.send({"outputs": outputs, "spans": spans_of(profile) or [], "overflows": list(report)})
    return True

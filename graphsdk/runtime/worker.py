"""What each process of an Executor does: hold a Session, and carry out the launcher's commands on it."""

import os
import traceback
from collections.abc import Callable
from typing import Any, Concatenate

from graphsdk.errors import GraphSDKError, RunError
from graphsdk.formats import wire
from graphsdk.ir.graph import Graph
from graphsdk.runtime.first_values import with_releasable_first_values
from graphsdk.runtime.launch.job import describe_error, find_function
from graphsdk.runtime.request import RunOptions, RunRequest
from graphsdk.runtime.session import Session
from graphsdk.support.channel import Channel, ChannelClosed, wait_readable

# The launcher's commands.
RUN = "run"  # Run a graph, and reply with its RunResult.
CALL = "call"  # Call a RankFunction. Reply with {"item": ...} for each item that it emits, and then {"done": True}.
CLOSE = "close"  # Close the Session and exit.

# After this long without a command, a rank gives its free memory back. To do so after every run would make the next
# one pay a page fault for each 4 KB.
_IDLE_SECONDS = 1.0

Emit = Callable[[Any], None]  # Sends an item to the launcher. Any thread may call it.
RankFunction = Callable[Concatenate[Session, Emit, ...], None]


def serve(launcher: Channel, session_settings: dict[str, Any]) -> None:
    """Join the world, carry out the launcher's commands, report any failure, and exit the process."""
    rank = f"rank {os.environ['RANK_ID']}"
    try:
        with Session(**session_settings) as session:
            launcher.send({"ready": True})
            graphs: dict[int, Graph] = {}  # by the launcher's key
            while _handle_command(launcher, session, graphs):
                if not wait_readable([launcher], _IDLE_SECONDS):
                    session._return_free_memory()
    except ChannelClosed:
        pass
    except RunError as error:  # It names its rank already.
        launcher.try_send(describe_error(error))
    except GraphSDKError as error:
        launcher.try_send(describe_error(error, f"{rank}: {error}"))
    except BaseException as error:
        launcher.try_send(describe_error(error, f"{rank} failed: {error!r}\n{traceback.format_exc()}"))
    os._exit(0)  # Nothing is left to flush, and shutting torch down would take a third of a second.


def _handle_command(launcher: Channel, session: Session, graphs: dict[int, Graph]) -> bool:
    """Carry out one command, and return whether more will follow. Its arrays are freed when this returns."""
    message = launcher.receive()
    if message["command"] == RUN:
        (result,) = session._execute([_read_request(message, graphs)])  # The launcher has done the other steps.
        launcher.send(result.to_message())
    elif message["command"] == CALL:
        function = find_function(message["function"])
        function(session, lambda item: launcher.send({"item": item}), **message["arguments"])
        launcher.send({"done": True})
    return bool(message["command"] != CLOSE)


def _read_request(message: dict[str, Any], graphs: dict[int, Graph]) -> RunRequest:
    for key in message["forget"]:
        graphs.pop(key, None)
    if message["graph"] is not None:
        graphs[message["key"]] = with_releasable_first_values(wire.decode(message["graph"]))
    return RunRequest(graphs[message["key"]], message["arrays"], RunOptions.from_message(message["options"]))

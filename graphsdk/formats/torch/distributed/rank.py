"""Recording one rank, from setting its process up to sending its graph."""

import contextlib
import functools
import gc
import inspect
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch._dynamo
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from graphsdk.errors import ConfigError, GraphSDKError
from graphsdk.formats.torch.distributed import internals
from graphsdk.formats.torch.distributed.cards import Cards
from graphsdk.formats.torch.distributed.communicator import RankCommunicator
from graphsdk.formats.torch.distributed.devices import DeviceMapping, map_devices
from graphsdk.formats.torch.distributed.graph import message_with_graph
from graphsdk.formats.torch.distributed.messages import Ending, RecordingSettings, Report
from graphsdk.formats.torch.distributed.operator_facts import tensors_in
from graphsdk.formats.torch.distributed.process_groups import ProcessGroups
from graphsdk.formats.torch.distributed.recorder import RankRecorder, guard_other_threads
from graphsdk.formats.torch.distributed.sites import (
    Origin,
    Sites,
    begin_rank,
    describe,
    is_of_graphsdk,
    origin_of,
    place_of,
)
from graphsdk.formats.torch.distributed.steps import Handle
from graphsdk.formats.torch.distributed.sync_batch_norm import allow_sync_batch_norm
from graphsdk.formats.torch.distributed.tape import Tape
from graphsdk.formats.torch.internals import FakeTensorMode, pytree
from graphsdk.support.channel import Channel, ChannelClosed

_start_thread = threading.Thread.start  # from before it is guarded
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # With Python's 700, much of the time goes to walking through the tape.


class RecordedRank:
    """Runs a script or a function under the recorder. Either way, the process ends afterwards."""

    def __init__(self, launcher: Channel, settings: RecordingSettings, *, is_script: bool) -> None:
        self._launcher = launcher
        self._settings = settings
        self._sites = Sites()
        self._tape = Tape(self._sites, settings, is_of_script=is_script)
        self._communicator = RankCommunicator(launcher, settings, self._sites, self._tape, self._stop)
        self._cards = Cards(self._communicator.wait_for_all)
        self._outputs: list[Handle] = []
        self._main_thread = threading.get_ident()
        self._pid = os.getpid()

    def run_script(self, run: Callable[[], object]) -> NoReturn:
        def run_to_its_exit() -> None:
            try:
                run()
            except SystemExit as exit:
                if exit.code not in (None, 0):
                    raise
            internals.run_exit_handlers()

        internals.forget_exit_handlers()
        self._run(run_to_its_exit)

    def run_build(self, build: Callable[[], Any]) -> NoReturn:
        """Record the call that `build` returns. Its own collectives are answered, but are not in the graph."""

        def build_and_call() -> None:
            dist.init_process_group()
            match build():
                case (function, [*args]) if callable(function):
                    self._begin_tape(function, args)
                    result = function(*args)
                case other:
                    raise ConfigError(f"build must return a function and a tuple of its arguments; got {other!r:.60}")
            results = [internals.finished(own) for own in pytree.tree_leaves(result) if isinstance(own, torch.Tensor)]
            self._communicator.check_access(results, [])
            self._outputs = [self._tape.storages.handle(own, self._tape.context()) for own in results]

        if dist.is_initialized():
            self._end(Report("raised", problem="this process has a process group; destroy it before you capture"))
        self._run(build_and_call)

    def _begin_tape(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        self._communicator.wait_for_all()
        module = getattr(function, "__self__", function)
        if isinstance(module, torch.nn.Module):
            self._tape.storages.names.learn(module)
        for name, argument in zip(_argument_names(function, len(args)), args, strict=True):
            tensors = list(tensors_in(pytree.tree_leaves(argument)))
            for index, tensor in enumerate(tensors):
                self._tape.add_argument(internals.finished(tensor), name if tensor is argument else f"{name}_{index}")
        self._tape.is_running = True

    def _run(self, function: Callable[[], None]) -> NoReturn:
        timer = threading.Timer(self._settings.deadline - time.monotonic(), self._stop, ["time limit"])
        timer.daemon = True
        timer.start()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        self._replace_parts_of_torch()
        try:
            with self._modes():
                begin_rank(functools.partial(function))
        except ChannelClosed:
            os._exit(1)
        except BaseException as error:
            self._fail(error)
        self._end(Report("finished"))

    def _replace_parts_of_torch(self) -> None:
        torch._dynamo.config.disable = True  # torch.compile would hide the operators, and changes no result.
        ProcessGroups(self._communicator).install()
        map_devices()
        allow_sync_batch_norm()
        if self._settings.shapes_only:
            internals.keep_first_buckets_of_ddp()
        self._cards.install()
        guard_other_threads(self._fail_in_thread)
        register_optimizer_step_pre_hook(lambda own, *_: setattr(self._tape, "optimizer", type(own).__name__))
        register_optimizer_step_post_hook(lambda *_: setattr(self._tape, "optimizer", None))
        apply = vars(torch.autograd.Function)["apply"].__func__

        def apply_and_note(cls: type, *args: Any, **kwargs: Any) -> Any:
            self._sites.note_custom_function()
            return apply(cls, *args, **kwargs)

        torch.autograd.Function.apply = classmethod(apply_and_note)  # type: ignore[method-assign,assignment]
        # A worker of a DataLoader inherits the modes.
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def _leave_to_parent(self) -> None:
        self._tape.is_running = False
        self._communicator.open_calls.clear()
        self._launcher.close()

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        faking = FakeTensorMode(allow_non_fake_inputs=True) if self._settings.shapes_only else contextlib.nullcontext()
        with faking, DeviceMapping(self._note_python_read), RankRecorder(self._communicator, self._tape):
            yield

    def _note_python_read(self, tensor: torch.Tensor, how: str) -> None:
        if internals.is_plain(tensor):
            self._communicator.check_access([tensor], [])
            self._tape.read_by_python(tensor, how)

    def _fail(self, error: BaseException) -> NoReturn:
        lines = list(traceback.walk_tb(error.__traceback__))[::-1]
        if self._settings.shapes_only and internals.needs_data(error):
            self._end(Report("needs data", describe(lines)))
        if isinstance(error, SystemExit):
            self._end(Report("raised", describe(lines), f"it exits with {error.code!r}"))
        details = _traceback_of(error)
        if self._tape.is_of_script:
            print(f"rank {os.environ['RANK']}: {details}", file=sys.stderr)
        summary = f"{type(error).__name__}: {error}".strip().removesuffix(":").partition("\n")[0]
        place = f"{error.filename}:{error.lineno}" if isinstance(error, SyntaxError) else describe(lines)
        self._end(Report("raised", place, summary if self._tape.is_of_script else details))

    def _fail_in_thread(self, error: BaseException) -> NoReturn:
        self._end(Report("raised", place_of(sys._getframe()), f"{type(error).__name__}: {error}"))

    def _stop(self, ending: Ending) -> NoReturn:
        """End the rank where it stands. Unwinding the script would run its handlers, which may communicate."""
        with self._communicator.lock:
            self._end(Report(ending, place_of(sys._current_frames()[self._main_thread])))

    def _end(self, report: Report) -> NoReturn:
        if os.getpid() != self._pid:
            os._exit(1)
        self._communicator.lock.acquire()  # A main thread that still runs stops at its next collective.
        self._tape.is_cut_short |= report.ending != "finished"
        self._tape.is_running = False
        misuses = list(self._communicator.misuses.values())
        report = report._replace(misuses=misuses, taped_calls=self._tape.call_count)
        gc.disable()  # It would walk through the tape again and again while the graph is built.
        reporter = threading.Thread(target=self._report, args=[report])
        _start_thread(reporter)  # A new thread is under none of the modes.
        reporter.join()
        os._exit(0)

    def _report(self, report: Report) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        with contextlib.suppress(ChannelClosed):
            self._launcher.send({"report": report})
            plan = self._launcher.receive()
            try:
                groups = list(self._communicator.groups.values())
                message = message_with_graph(self._tape, groups, self._outputs, plan, report, self._cards.has_own_seeds)
            except Exception as error:
                details = str(error) if isinstance(error, GraphSDKError) else traceback.format_exc()
                message = {"error": f"rank {os.environ['RANK']} cannot make its graph: {details}", "kind": "RunError"}
            self._launcher.send(message)


def _traceback_of(error: BaseException) -> str:
    """Return an error's traceback from the user's first line on, without the frames of the recorder."""
    frames = error.__traceback__
    while frames is not None and origin_of(frames.tb_frame.f_code.co_filename) is Origin.PLUMBING:
        frames = frames.tb_next
    details = traceback.TracebackException(type(error), error, frames)
    details.stack[:] = [own for own in details.stack if not is_of_graphsdk(own.filename)]
    return "".join(details.format()).rstrip()


def _argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """Return the names of the first parameters of a function, or of a module's forward."""
    if isinstance(function, torch.nn.parallel.DistributedDataParallel):
        function = function.module
    try:
        parameters = inspect.signature(
            function.forward if isinstance(function, torch.nn.Module) else function
        ).parameters
    except (TypeError, ValueError):
        parameters = {}  # type: ignore[assignment]
    names = [name for name, own in parameters.items() if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]
    return [names[index] if index < len(names) else f"input_{index}" for index in range(count)]

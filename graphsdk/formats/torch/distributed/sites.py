"""Where in the user's code an operator or a collective was called, as read from the stack."""

import enum
import functools
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

import torch

from graphsdk.errors import SourceLocation
from graphsdk.formats.torch.distributed import internals

_TORCH = os.path.dirname(torch.__file__) + os.sep
_GRAPHSDK = os.path.dirname(sys.modules["graphsdk"].__file__ or "") + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PACKAGE_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_SHAPE_PROPAGATION = "shape propagation"
# The parts of torch that place collectives themselves, by their paths within torch.
_PARALLEL_PARTS = {
    "distributed/fsdp/": "FSDP",
    "distributed/tensor/_sharding_prop.py": _SHAPE_PROPAGATION,
    "distributed/tensor/": "DTensor",
    "distributed/device_mesh.py": "DeviceMesh",
    "distributed/pipelining/": "the pipeline schedule",
    "distributed/optim/": "the optimiser",
    "distributed/checkpoint/": "the checkpoint",
    "nn/parallel/": "DDP",
}
_FILES_OF_COLLECTIVES = ("distributed_c10d.py", "_functional_collectives.py")
_ASSIGNMENT_OF_GROUP = re.compile(r"\s*(?:self\.)?(\w*group\w*) *=[^=]", re.IGNORECASE)
_MAX_CALLERS_SHOWN = 2
_CALLED_FROM = ", from "
_MAX_FORWARD_PLACES = 200_000


class Origin(enum.Enum):
    """Whose code a file holds."""

    SCRIPT = enum.auto()  # the script and the modules beside it
    LIBRARY = enum.auto()  # an installed package, such as transformers
    PLUMBING = enum.auto()  # torch, graphsdk and Python itself


class Site(NamedTuple):
    """Where an operator was called."""

    line: SourceLocation | None  # the innermost one outside torch
    part_of_torch: str | None  # such as "FSDP", if that made the call
    is_backward: bool

    @property
    def is_shape_propagation(self) -> bool:
        """DTensor first runs each operator on fake tensors, to find the shape of its result."""
        return self.part_of_torch == _SHAPE_PROPAGATION


@functools.cache
def origin_of(file: str) -> Origin:
    if file.startswith((_TORCH, _GRAPHSDK, "<frozen", "<eval_with_key")):
        return Origin.PLUMBING
    if any(folder in file for folder in _PACKAGE_FOLDERS):
        return Origin.LIBRARY
    return Origin.PLUMBING if file.startswith(_STANDARD_LIBRARY) else Origin.SCRIPT


@functools.cache
def _part_of_torch(file: str) -> str | None:
    return next((name for path, name in _PARALLEL_PARTS.items() if file.startswith(_TORCH + path)), None)


def is_of_graphsdk(file: str) -> bool:
    return file.startswith(_GRAPHSDK)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and its callers. Those of a process that `capture` has forked end where the rank begins."""
    while frame is not None and frame.f_code is not begin_rank.__code__:
        yield frame
        frame = frame.f_back


def begin_rank(function: functools.partial[None]) -> None:
    """Call a function whose callers are not shown in any place."""
    function()


def describe(lines: Iterable[tuple[FrameType, int]]) -> str:
    """Return the place for a stack, which is given from the innermost frame outward, with each frame's line."""
    shown: dict[tuple[str, int], str] = {}
    library = None
    for frame, line in lines:
        file = frame.f_code.co_filename
        is_only_the_start = bool(shown) and frame.f_code.co_name == "<module>"
        if origin_of(file) is Origin.SCRIPT and not is_only_the_start:
            shown.setdefault((file, line), f"{os.path.basename(file) if shown else file}:{line}")
        elif origin_of(file) is Origin.LIBRARY and not shown and library is None:
            library = f"{file.rpartition('-packages' + os.sep)[2]}:{line}"
    place = _CALLED_FROM.join(list(shown.values())[: _MAX_CALLERS_SHOWN + 1])
    return f"{place}, through {library}" if place and library else place or library or "no line of the script"


def place_of(frame: FrameType | None) -> str:
    return describe((own, own.f_lineno) for own in frames_from(frame))


def name_for_new_group() -> str:
    """Return the name of the variable that the script keeps the group in, if that says more than "group"."""
    frames = [own for own in frames_from(sys._getframe(1)) if origin_of(own.f_code.co_filename) is not Origin.PLUMBING]
    for frame in frames:
        assignment = _ASSIGNMENT_OF_GROUP.match(linecache.getline(frame.f_code.co_filename, frame.f_lineno))
        if assignment and assignment[1].lower() not in ("group", "groups", "new_group"):
            return assignment[1]
    return f"group of {os.path.basename(frames[0].f_code.co_filename)}:{frames[0].f_lineno}" if frames else "group"


class Sites:
    """Finds the site of the current call, and remembers those of a forward pass for its backward pass."""

    def __init__(self) -> None:
        # Both go by the numbers of autograd's nodes.
        self._forward_lines: dict[int, SourceLocation | None] = {}
        self._function_places: dict[int, str] = {}

    def current(self) -> Site:
        """Return the site of the operator that is being dispatched. A built-in backward has its forward's line."""
        frame: FrameType | None = sys._getframe(1)
        part = None
        is_in_layer = False  # DDP or a pipeline's schedule may call a layer, but does not make what that computes.
        while frame is not None and origin_of(frame.f_code.co_filename) is Origin.PLUMBING:
            is_in_layer |= frame.f_code is internals.CALL_OF_MODULE
            if not is_in_layer and part != _SHAPE_PROPAGATION:
                part = _part_of_torch(frame.f_code.co_filename) or part
            frame = frame.f_back
        line = None if frame is None else SourceLocation(frame.f_code.co_filename, frame.f_lineno)
        if not internals.is_in_backward():
            self._forward_lines.setdefault(internals.next_autograd_number() - 1, line)
            return Site(line, part, is_backward=False)
        number = internals.running_autograd_number()
        if number is not None and number not in self._function_places:
            line = self._forward_lines.get(number, line)
        return Site(line, part, is_backward=True)

    def note_custom_function(self) -> None:
        """Remember where the autograd.Function is called that is about to be applied."""
        if len(self._function_places) == _MAX_FORWARD_PLACES:
            self._function_places = dict(list(self._function_places.items())[_MAX_FORWARD_PLACES // 2 :])
        self._function_places[internals.next_autograd_number()] = place_of(sys._getframe(1))

    def current_place(self) -> str:
        """Return where the current call is made, as messages say it."""
        place = place_of(sys._getframe(1))
        number = internals.running_autograd_number()
        forward = None if number is None else self._function_places.get(number) or self._forward_lines.get(number)
        if forward is not None:
            place = f"{place.partition(_CALLED_FROM)[0]}, in the backward pass of {forward}"
        elif internals.is_in_backward():
            place += ", in the backward pass"
        part = self.current().part_of_torch
        return f"{place}, by {part}" if part else place


def called_function() -> str | None:
    """Return the name of the function of torch.distributed that the current collective comes from."""
    name = None
    for frame in frames_from(sys._getframe(1)):
        code = frame.f_code
        if origin_of(code.co_filename) is not Origin.PLUMBING or code.co_name == "_engine_run_backward":
            break
        is_public = not code.co_name.startswith("_") and code.co_name not in ("forward", "backward")
        if code.co_filename.endswith(_FILES_OF_COLLECTIVES) and is_public:
            name = code.co_name
    return name

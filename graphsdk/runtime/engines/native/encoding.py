"""Writing instructions as the words that core/instructions.h describes. Names and numbers are read from that file."""

import ctypes
import math
import re
import struct
from collections.abc import Mapping
from typing import Any

from graphsdk.ir import dtypes
from graphsdk.runtime.engines.native.build import SOURCES
from graphsdk.runtime.engines.native.views import Buffer, Sizes, View

_HEADER = re.sub(r"//.*", "", (SOURCES / "instructions.h").read_text(encoding="utf-8"))


def _enum(name: str, prefix: str = "") -> dict[str, int]:
    """Return an enum's members by their names, in lower case and without the prefix."""
    (body,) = re.findall(rf"enum {name} {{(.*?)}}", _HEADER, re.DOTALL)
    members = enumerate(re.findall(rf"{prefix}(\w+)(?: = (\d+))?,", body))
    return {member.lower(): int(value or position) for position, (member, value) in members}


LIMITS = _enum("Limits")
FORMATS = _enum("Format", "FORMAT_")  # A DataType's name is that of its format.
REDUCTIONS = _enum("Reduction", "REDUCTION_")
OPERATIONS = _enum("Operation", "STEP_")
STATUSES = _enum("Status", "STATUS_")
MAX_DIMS = LIMITS["max_dims"]

_OPCODES = {name: number for number, name in enumerate(re.findall(r"X\((\w+), \w+\)", _HEADER))}
# For each struct: the type and the name of each field, and its brackets if it is an array.
_FIELDS = {
    name: re.findall(r"(\w+) (\w+)(\[\w*\])?;", body)
    for body, name in re.findall(r"typedef struct {(.*?)} (\w+);", _HEADER, re.DOTALL)
}
_FORMAT_OF = {dtype: FORMATS.get(str(dtype), -1) for dtype in dtypes.DataType}  # Only a Copy takes the others.
_ZEROS = (0,) * MAX_DIMS
_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")


class Progress(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for _, name, _ in _FIELDS["Progress"])


class Bytecode:
    """The words of a program. An address has its region and final offset filled in once the buffers have places.

    Attributes:
        words: The instructions so far.
        addresses: For each address, its position among the words, its buffer, and the number of its instruction.
        most_tasks: The largest number of tasks of any instruction.
    """

    def __init__(self) -> None:
        self.words: list[int] = []
        self.addresses: list[tuple[int, Buffer, int]] = []
        self.most_tasks = 1
        self._count = 0

    def append(self, instruction: str, tasks: int, fields: Mapping[str, Any]) -> None:
        """Add an instruction. A Tensor or an Address is given as a View or None, and a Loop as its sizes."""
        start = len(self.words)
        self.words += (_OPCODES[instruction], 0, tasks)
        self._append_struct(instruction, fields)
        self.words[start + 1] = len(self.words) - start
        self.most_tasks = max(self.most_tasks, tasks)
        self._count += 1

    def _append_struct(self, name: str, fields: Mapping[str, Any]) -> None:
        words = self.words
        assert len(fields) == len(_FIELDS[name]), f"{name} has other fields than {', '.join(fields)}"
        for kind, field, brackets in _FIELDS[name]:
            value = fields[field]
            if kind == "int64_t":
                words.append(value)
            elif kind == "Address":
                assert value is None or value.is_contiguous, f"{name}.{field} must be contiguous"
                self._append_address(value)
            elif kind == "Tensor":
                self._append_tensor(value)
            elif kind == "double":
                words += _WORD.unpack(_DOUBLE.pack(value))
            elif kind == "Loop":
                words += (len(value), *_padded(value), math.prod(value[:-1]))
            else:
                assert brackets == "[]"
                for item in value:
                    self._append_struct(kind, item)

    def _append_address(self, view: View | None) -> None:
        if view is None:
            self.words += (0, 0)
            return
        view.check_bounds()
        self.addresses.append((len(self.words), view.buffer, self._count))
        self.words += (0, view.offset * view.dtype.itemsize)

    def _append_tensor(self, view: View | None) -> None:
        self._append_address(view)
        self.words += (0, *_ZEROS) if view is None else (_FORMAT_OF[view.dtype], *_padded(view.strides))


def _padded(numbers: Sizes) -> Sizes:
    assert len(numbers) <= MAX_DIMS
    return numbers + _ZEROS[len(numbers) :]

"""Parsing a pbtxt file into an ONNX model, whoever wrote it."""

import functools
import io
import re
from typing import Any, NamedTuple

import onnx
from google.protobuf import text_format

from graphsdk.errors import FileError, RuleError
from graphsdk.formats import schema
from graphsdk.support.files import PathLike, decode_text, read_bytes

_PLAIN_SCALAR = re.compile(r'(?P<field>\w+): (?:"(?P<text>[^"\\]*)"|(?P<integer>-?[1-9]\d{0,18}|0))')
_MESSAGE_START = re.compile(r"(?P<field>\w+) \{")
_MAX_PROBLEM_LENGTH = 200


class _OtherLayout(Exception):
    """The text does not have one field on each line."""


class _Line(NamedTuple):
    """What one line says."""

    field: str
    is_repeated: bool
    value: Any  # It is None if the line starts a message.


def read_model(path: PathLike) -> onnx.ModelProto:
    """Return the model in a pbtxt file, or raise FileError."""
    data = read_bytes(path, "graph file", schema.MAX_TEXT_BYTES)
    return parse_model(data, path, remedy="Use a file from save() or dump_to_file()")


def parse_model(data: bytes, path: PathLike, remedy: str) -> onnx.ModelProto:
    """Return the model in the text that was read from this path, or raise a FileError that ends with the remedy."""
    if data.startswith(b"digraph"):
        raise FileError(f"{path} is a picture for Graphviz, which cannot be loaded; save the graph as .pbtxt")
    try:
        return _parse(decode_text(data))
    except UnicodeError:
        problem = "it is not text"
    except (RuleError, text_format.ParseError) as error:
        problem = str(error)
    if len(problem) >= _MAX_PROBLEM_LENGTH:  # protobuf quotes the whole line, which may be the whole file.
        problem = f"{problem[:80]} ... {problem[-100:]}"
    raise FileError(f"{path} is not a whole ONNX pbtxt file: {problem}. {remedy}")


def _parse(text: str) -> onnx.ModelProto:
    try:
        model = _parse_line_by_line(text)
    except _OtherLayout:
        model = text_format.Parse(text, onnx.ModelProto(), max_recursion_depth=schema.MAX_TEXT_DEPTH)
    if not model.graph.node:
        raise RuleError("it holds no graph")
    return model


def _parse_line_by_line(text: str) -> onnx.ModelProto:
    """Parse the layout that protobuf prints, several times faster than its own parser does.

    Most lines occur many times, and each is parsed only once.
    """
    model = onnx.ModelProto()
    message: Any = model
    outer_messages: list[Any] = []
    parsed_lines: dict[tuple[type, str], _Line] = {}
    for line in map(str.strip, io.StringIO(text)):
        if line == "}" and outer_messages:
            message = outer_messages.pop()
            continue
        if not line or line[0] == "#":
            continue
        try:
            key = (type(message), line)
            parsed = parsed_lines.get(key)
            if parsed is None:
                parsed = parsed_lines[key] = _parse_line(message, line)
            field, is_repeated, value = parsed
            if value is None:
                if len(outer_messages) >= schema.MAX_TEXT_DEPTH:
                    raise RuleError(f"it nests more than {schema.MAX_TEXT_DEPTH} levels deep")
                outer, message = message, getattr(message, field)
                if is_repeated:
                    message = message.add()
                else:
                    message.SetInParent()
                outer_messages.append(outer)
            elif is_repeated:
                getattr(message, field).append(value)
            else:
                setattr(message, field, value)
        except (KeyError, ValueError, TypeError, AttributeError, text_format.ParseError):
            is_cut_last_line = outer_messages and text.rstrip().endswith(line) and not line.endswith("}")
            if is_cut_last_line:
                break
            raise _OtherLayout from None
    if outer_messages:
        raise RuleError("it is cut short, in the middle of the graph")
    return model


def _parse_line(message: Any, line: str) -> _Line:
    """Parse a stripped line inside a message. One that is not plain, such as a float, goes to protobuf's parser."""
    if match := _PLAIN_SCALAR.fullmatch(line):
        name, text, integer = match.groups()
        is_repeated, holds_bytes = _kind_of_field(message.DESCRIPTOR, name)
        if integer is not None:
            return _Line(name, is_repeated, int(integer))
        return _Line(name, is_repeated, text.encode() if holds_bytes else text)
    if match := _MESSAGE_START.fullmatch(line):
        is_repeated, _ = _kind_of_field(message.DESCRIPTOR, match["field"])
        return _Line(match["field"], is_repeated, None)

    ((field, value),) = text_format.Parse(line, type(message)(), max_recursion_depth=1).ListFields()
    if field.is_repeated:
        (value,) = value
    return _Line(field.name, field.is_repeated, value)


@functools.cache
def _kind_of_field(descriptor: Any, name: str) -> tuple[bool, bool]:
    """Return whether a field is repeated, and whether it holds bytes. An unknown field raises KeyError."""
    field = descriptor.fields_by_name[name]
    return field.is_repeated, field.type == field.TYPE_BYTES

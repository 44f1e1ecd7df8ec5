"""From the bytes of a pbtxt file to an ONNX model, whoever wrote it."""

import io
import re
from typing import Any

import onnx
from google.protobuf import text_format

from graphsdk.errors import FileError, RuleError
from graphsdk.formats import schema
from graphsdk.support.files import PathLike, decode_text, read_bytes

_SCALAR = re.compile(r'\s*(\w+): (?:"([^"\\]*)"|(-?[1-9]\d{0,18}|0))\s*')
_OPENING = re.compile(r"\s*(\w+) \{\s*")


class _OtherLayout(Exception):
    """The text is not one field a line."""


def read_model(path: PathLike) -> onnx.ModelProto:
    data = read_bytes(path, "graph file", schema.MAX_TEXT_BYTES)
    if data.startswith(b"digraph"):
        raise FileError(f"{path} is a picture for Graphviz, which cannot be loaded; save the graph as .pbtxt")
    try:
        text = decode_text(data)
        try:
            model = _parse_lines(text)
        except _OtherLayout:
            model = text_format.Parse(text, onnx.ModelProto(), max_recursion_depth=schema.MAX_TEXT_DEPTH)
        if not model.graph.node:
            raise RuleError("it holds no graph")
    except UnicodeError:
        problem = "it is not text"
    except (RuleError, text_format.ParseError) as error:
        problem = str(error) if len(str(error)) < 200 else f"{str(error)[:80]} ... {str(error)[-100:]}"
    else:
        return model
    raise FileError(f"{path} is not a whole ONNX pbtxt file: {problem}. Use a file from save() or dump_to_file()")


def _parse_lines(text: str) -> onnx.ModelProto:
    """The layout that protobuf prints, read several times faster than its own parser does.

    That parser still gets every line that is not plain, and any file in another layout.
    """
    model = onnx.ModelProto()
    stack: list[Any] = [model]
    understood: dict[tuple[type, str], tuple[str, bool, Any]] = {}
    for line in io.StringIO(text):
        message = stack[-1]
        line = line.strip()
        if line == "}" and len(stack) > 1:
            stack.pop()
            continue
        if not line or line[0] == "#":
            continue
        try:
            key = (type(message), line)
            name, repeated, value = understood.get(key) or understood.setdefault(key, _understand(message, line))
            if value is None:
                if len(stack) > schema.MAX_TEXT_DEPTH:
                    raise RuleError(f"it nests more than {schema.MAX_TEXT_DEPTH} levels deep")
                stack.append(getattr(message, name).add() if repeated else getattr(message, name))
                stack[-1].SetInParent()
            elif repeated:
                getattr(message, name).append(value)
            else:
                setattr(message, name, value)
        except (KeyError, ValueError, TypeError, AttributeError, text_format.ParseError):
            if len(stack) > 1 and text.rstrip().endswith(line) and not line.endswith("}"):
                break
            raise _OtherLayout from None
    if len(stack) > 1:
        raise RuleError("it is cut short, in the middle of the graph")
    return model


def _understand(message: Any, line: str) -> tuple[str, bool, Any]:
    """A line's field, whether that repeats, and its value; None where the line opens a message."""
    fields = message.DESCRIPTOR.fields_by_name
    if match := _OPENING.fullmatch(line):
        return match[1], fields[match[1]].is_repeated, None
    if match := _SCALAR.fullmatch(line):
        field, text = fields[match[1]], match[2]
        value = int(match[3]) if text is None else text.encode() if field.type == field.TYPE_BYTES else text
        return field.name, field.is_repeated, value
    ((field, value),) = text_format.Parse(line, type(message)(), max_recursion_depth=1).ListFields()
    if field.is_repeated:
        (value,) = value
    return field.name, field.is_repeated, value

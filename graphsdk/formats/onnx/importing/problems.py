"""The two ways in which an import fails: the model is invalid, or it uses what graphsdk does not support."""

import contextlib
from collections.abc import Iterator

from graphsdk.errors import FileError, GraphError

_MAX_NAMES_SHOWN = 5


class InvalidModel(Exception):
    """The model breaks ONNX's own rules. This ends the import at once, and the user gets a FileError."""


def require_valid(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidModel(problem)


@contextlib.contextmanager
def refusing_invalid_model(model_name: object) -> Iterator[None]:
    try:
        yield
    except InvalidModel as error:
        raise FileError(f"{model_name} is not a valid ONNX model: {error}. Copy or export it again") from None


class OnnxProblems:
    """All that graphsdk does not support in one model, with the places where each occurs."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = {}  # The inner dict is a set that keeps its order.

    def add(self, problem: str, place: str) -> None:
        self._places.setdefault(problem, {})[place] = None

    def raise_if_any(self, model_name: str) -> None:
        if not self._places:
            return
        lines = [f"cannot import {model_name}, because graphsdk does not support all that it uses:"]
        for problem, places in self._places.items():
            shown = ", ".join(list(places)[:_MAX_NAMES_SHOWN])
            if len(places) > _MAX_NAMES_SHOWN:
                shown += f" and {len(places) - _MAX_NAMES_SHOWN} more"
            lines += [f"- {problem}", f"    at {shown}"]
        lines.append("Export the model without these, or import its torch module with graphsdk.from_torch")
        raise GraphError("\n".join(lines))

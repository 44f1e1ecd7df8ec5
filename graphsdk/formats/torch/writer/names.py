"""Turning users' text into identifiers, string literals and comments that stay text, whatever it holds."""

import builtins
import keyword
import linecache
import re
import sys
import unicodedata
from collections.abc import Iterable, Set
from pathlib import PurePath

from graphsdk.errors import SourceLocation

# The modules of the runtime that generated code calls.
RUNTIME_MODULES = ("attention", "dropout", "experts", "fixed_point", "operators", "optimizers")

_GLOBALS = {"F", "Model", "SimpleNamespace", "math", "nn", "require", "self", "torch", *RUNTIME_MODULES}
# `entry` is the variable of comprehensions. Linters refuse I, O and l, which look like digits.
RESERVED_LOCALS = frozenset({*keyword.kwlist, *dir(builtins), *_GLOBALS, "entry", "I", "O", "l"})
# What nn.Module has, and what the generated classes set themselves.
RESERVED_ATTRIBUTES = frozenset(keyword.kwlist) | {
    *("T_destination", "add_module", "apply", "bfloat16", "buffers", "call_super_init", "children", "compile", "cpu"),
    *("cuda", "double", "dump_patches", "eval", "extra_repr", "float", "forward", "get_buffer", "get_extra_state"),
    *("get_parameter", "get_submodule", "half", "index", "ipu", "load_state_dict", "modules", "mtia", "named_buffers"),
    *("named_children", "named_modules", "named_parameters", "npu", "parameters", "rank", "register_backward_hook"),
    *("register_buffer", "register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"),
    *("register_full_backward_pre_hook", "register_load_state_dict_post_hook", "register_load_state_dict_pre_hook"),
    *("register_module", "register_parameter", "register_state_dict_post_hook", "register_state_dict_pre_hook"),
    *("requires_grad_", "set_extra_state", "set_submodule", "share_memory", "state_dict", "to", "to_empty", "train"),
    *("training", "type", "xpu", "zero_grad"),
}

_LONGEST_IDENTIFIER = 48
_LONGEST_COMMENT = 100
_ASSIGNMENT = re.compile(r"([\w.]+(?:, [\w.]+)*) [-+*/]?= ")


def identifier(text: str, default: str = "value") -> str:
    """Return an ASCII identifier that resembles the text. Of a long text, it keeps the end."""
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = re.sub(r"[^A-Za-z0-9]+", "_", ascii_text)[-_LONGEST_IDENTIFIER:].strip("_")
    if not name:
        return default
    if name[0].isdigit():
        return f"{default}_{name}"
    return name.lower() if name.isupper() and "_" in name else name  # Names like BY_RANK_1 are the module's own.


def free_name(hint: str, reserved: Set[str], taken: Set[str]) -> str:
    """Return the hint, or the first of hint_2, hint_3 and so on that is not taken."""
    name = f"{hint}_" if hint in reserved else hint
    number = 1
    while name in taken:
        number += 1
        name = f"{hint}_{number}"
    return name


def escaped(text: str) -> str:
    """Return the text with its control characters spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def string_literal(text: str) -> str:
    return '"' + escaped(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


class SourceLines:
    """Reads the user's lines, but only from modules that this process has loaded: a graph file can name any path."""

    def __init__(self) -> None:
        modules: Iterable[object] = list(sys.modules.values())
        self._loaded_files = {getattr(module, "__dict__", {}).get("__file__") for module in modules}

    def text(self, source: SourceLocation | None) -> str:
        """Return the code on a line, or "" if that is not known."""
        if source is None or not (source.file in self._loaded_files or source.file in linecache.cache):
            return ""
        return linecache.getline(source.file, source.line).partition("#")[0].strip()

    def assigned_names(self, source: SourceLocation | None) -> list[str]:
        """Return the variables that a line assigns to."""
        assignment = _ASSIGNMENT.match(self.text(source))
        return [target.rpartition(".")[2] for target in assignment[1].split(", ")] if assignment else []

    def comment(self, source: SourceLocation) -> str:
        """Return the comment that stands above the statements of a line."""
        text = self.text(source)
        place = f"{PurePath(source.file).name}:{source.line}".replace("#", "?")  # Tools read directives after a #.
        comment = escaped(f"# from {place}: {text}" if text else f"# from {place}")
        return comment if len(comment) <= _LONGEST_COMMENT else comment[: _LONGEST_COMMENT - 3] + "..."

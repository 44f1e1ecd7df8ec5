"""Recognising the files that GE dumps."""

import os
import re

from graphsdk.support.files import PathLike, as_path

# A node's domain follows its attributes, and graphsdk never puts this many bytes of weights into one node.
_HEAD_BYTES = 1 << 20
_GE_OPERATOR = re.compile(rb"""\bop_type\s*:\s*["']ge:""")
_DOMAIN = re.compile(rb"""\bdomain\s*:\s*["']\w""")


def is_dump(path: PathLike) -> bool:
    """Whether a file starts as GE's dumps do: with GE's operators, but without the domain that graphsdk gives them."""
    if not os.path.isfile(as_path(path)):  # What is read from a pipe would be gone.
        return False
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES).replace(b"\0", b"")  # This makes ASCII of UTF-16.
    except OSError:
        return False  # Whoever reads the file next says why that fails.
    return bool(_GE_OPERATOR.search(head)) and not _DOMAIN.search(head)

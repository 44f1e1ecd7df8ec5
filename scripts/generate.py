"""Write the files that follow from the code: the exports of graphsdk.ops, and three pages of the docs.

With --check it writes nothing, and fails if a file is out of date.
"""

import os
import sys
from pathlib import Path

from generators import exports

ROOT = Path(__file__).parents[1]
EXPORTS = "graphsdk/ops/__init__.py"


def render_pages():
    # These load the kernels and the rules for ONNX, which need the exports to be up to date.
    from generators import api_reference, operator_pages

    return {
        "docs/operators.md": operator_pages.render_reference(),
        "docs/operator-support.md": operator_pages.render_support(),
        "docs/api.md": api_reference.render(),
    }


def update(texts, is_check):
    """Write the files whose text has changed, and return their names."""
    stale = [name for name, text in texts.items() if not (ROOT / name).exists() or (ROOT / name).read_text() != text]
    if stale and is_check:
        sys.exit(f"out of date: {', '.join(stale)}; run `python scripts/generate.py`")
    for name in stale:
        (ROOT / name).write_text(texts[name])
        print(f"wrote {name}", flush=True)
    return stale


def main(is_check):
    if update({EXPORTS: exports.render()}, is_check):
        # This process has imported the old exports, so a new one writes the pages.
        os.execv(sys.executable, [sys.executable, *sys.argv])
    update(render_pages(), is_check)


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["--check"]):
        sys.exit(__doc__)
    main(is_check=bool(sys.argv[1:]))

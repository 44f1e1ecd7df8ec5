"""Write the files that follow from the code: the exports of graphsdk.ops, and three pages of the docs.

With --check it writes nothing, and fails if a file is out of date.
"""

import sys
from pathlib import Path

from generators import api_reference, exports, operator_pages

ROOT = Path(__file__).parents[1]
FILES = {
    "graphsdk/ops/__init__.py": exports.render,
    "docs/operators.md": operator_pages.render_reference,
    "docs/operator-support.md": operator_pages.render_support,
    "docs/api.md": api_reference.render,
}


def main(is_check):
    stale = []
    for name, render in FILES.items():
        path, text = ROOT / name, render()
        if not path.exists() or path.read_text() != text:
            stale.append(name)
            if not is_check:
                path.write_text(text)
                print(f"wrote {name}")
    if stale and is_check:
        sys.exit(f"out of date: {', '.join(stale)}; run `python scripts/generate.py`")


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["--check"]):
        sys.exit(__doc__)
    main(is_check=bool(sys.argv[1:]))

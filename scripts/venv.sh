# Sourced. `ensure_venv [EXTRA]` makes or reuses .venv and sets VENV_PYTHON.

ROOT=$(CDPATH= cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)

ensure_venv() {
  local python
  for python in ${PYTHON:+"$PYTHON"} python3 python3.11 python3.12 python3.13 python; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      "$python" "$ROOT/scripts/bootstrap.py" "$@" || return
      VENV_PYTHON=$ROOT/.venv/bin/python
      return
    fi
  done
  echo "graphsdk needs Python 3.11 or newer. Install it, or name it: PYTHON=/path/to/python3.11" >&2
  return 1
}

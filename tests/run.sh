#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/../scripts/venv.sh"
ensure_venv dev
cd "$ROOT"
exec "$VENV_PYTHON" -m pytest --numprocesses 2 --dist worksteal "$@"

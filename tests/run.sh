#!/usr/bin/env bash
# Sets up .venv and runs the quick tests, which need no network. --slow runs the others instead, and --all both.
# Other arguments go to pytest.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/../scripts/venv.sh"

markers="not slow"
arguments=()
for argument in "$@"; do
  case $argument in
    --slow) markers=slow ;;
    --all) markers= ;;
    *) arguments+=("$argument") ;;
  esac
done

ensure_venv dev
cd "$ROOT"
export ORT_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_TELEMETRY=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# Hundreds of processes import the package, and would each compile it where Python is told not to keep bytecode.
"$VENV_PYTHON" -m compileall -q graphsdk
if [ "$markers" = "not slow" ]; then
  export HF_HUB_OFFLINE=1
fi
exec "$VENV_PYTHON" -m pytest --numprocesses 2 --dist worksteal -m "$markers" ${arguments[@]+"${arguments[@]}"}

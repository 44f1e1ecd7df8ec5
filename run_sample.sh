#!/usr/bin/env bash
# Sets up .venv and runs a sample. What it writes goes into the current directory.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/scripts/venv.sh"

usage() {
  cat <<'TEXT'
Usage: bash run_sample.sh [-t TARGET] [--rank-table FILE] [--local] [-- SAMPLE_ARGUMENT...]

Targets:
  sample          build the tensor-parallel block and dump it (the default)
  sample_and_run  also run it on the table's ranks, and compare with one device
  all_reduce      the README's first example
  pipeline        two stages joined by send and receive
  tp_dp           tensor and data parallelism on four ranks
  moe             an expert-parallel layer with real routing
  shard_layer     split a transformer layer automatically, and dump it before and after
  nanogpt         train a small GPT on a text, and generate; `-- --help` lists its arguments
  lora            fine-tune distilgpt2 with LoRA on two ranks; it downloads the model (350 MB)
  fixed_gru       train a recurrent classifier in fixed point, with the same bits on 1 and 2 ranks

For sample_and_run:
  --rank-table FILE  default: $RANK_TABLE_FILE, or else rank_tables/a2/rank_table_2p.json
  --local            run the ranks of all the table's servers on this machine
TEXT
}

refuse() {
  echo "run_sample.sh: $1" >&2
  usage >&2
  exit 2
}

target=sample
world=()
own=()
extra=
while [ $# -gt 0 ]; do
  case $1 in
    -h | --help) usage; exit ;;
    -t | --target | --rank-table)
      [ $# -gt 1 ] || refuse "$1 needs a value"
      if [ "$1" = --rank-table ]; then world+=("--rank-table=$2"); else target=$2; fi
      shift
      ;;
    --) shift; own=("$@"); break ;;
    --target=*) target=${1#*=} ;;
    --rank-table=* | --local) world+=("$1") ;;
    *) refuse "unknown argument '$1'" ;;
  esac
  shift
done

case $target in
  sample_and_run) command=(-m graphsdk sample ${world[@]+"${world[@]}"}) ;;
  sample) command=("$ROOT/samples/tp_block.py") ;;  # The graph is the same for every table.
  all_reduce | pipeline | tp_dp | moe | shard_layer | nanogpt | lora | fixed_gru)
    [ ${#world[@]} -eq 0 ] || refuse "the target $target has its own number of ranks"
    command=("$ROOT/samples/$target.py")
    [ $target != nanogpt ] || extra=samples
    [ $target != lora ] || extra=models
    ;;
  *) refuse "unknown target '$target'" ;;
esac

ensure_venv $extra
exec "$VENV_PYTHON" -P "${command[@]}" ${own[@]+"${own[@]}"}

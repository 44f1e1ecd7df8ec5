"""The README of an export, which says how to run it and what it lacks."""

from collections.abc import Sequence
from pathlib import Path

from graphsdk.errors import name_ranks
from graphsdk.exporting.sample import Sample
from graphsdk.formats.torch.standalone.manifest import Manifest, RankSpec, read_manifest, read_rank
from graphsdk.formats.torch.writer.names import escaped
from graphsdk.ir import Graph, dims, dtypes
from graphsdk.support.text import format_table
from graphsdk.version import __version__

_NO_FLOAT64 = "The graph has float64 tensors. An NPU has none, and HCCL reduces none, so run.py refuses that device."
_SCRIPT = """from export_runtime.rank import ExportedRank

rank = ExportedRank(FOLDER)
outputs = rank.run(inputs)"""
_UNPACKED = "The quantized weights are stored and used as float32."


def readme(manifest: Manifest, specs: Sequence[RankSpec], graphs: Sequence[Graph], sample: Sample | str) -> str:
    """Return the text of README.md. Users' names stand only in indented blocks, where Markdown leaves them alone."""
    ranks = "any number of ranks" if manifest.world_size is None else name_ranks(range(manifest.world_size))
    start = f"torchrun --nproc-per-node {_ranks_to_start(manifest)} run.py"
    lacking = _tensors_to_supply(specs)
    weights = " --weights FILE.safetensors" if lacking else ""
    commands = [f"{start} --verify"] if manifest.sample else []
    commands.append(f"{start}{weights}{' --input inputs.npz' if specs[0].inputs else ''} --out results")

    parts = [
        "# An exported model",
        f"graphsdk {__version__} wrote this folder, for {ranks}. It needs only torch, numpy and safetensors. "
        "`python run.py --help` lists the flags.",
        _block("\n".join(commands)),
        "To run it from a script of your own, with this folder on Python's path:",
        _block(_SCRIPT),
        "## Inputs and outputs",
        *_signatures(specs, graphs),
    ]
    if lacking:
        parts += [
            "## Tensors to supply",
            "The graph was exported without these. Pass safetensors files that hold them with `--weights`. A file may "
            "hold a tensor whole, or only the rank's part, and `{rank}` in its path stands for the rank. "
            "KV caches and an optimiser's moments start as zeros.",
            _block(format_table("name, and type of the whole", lacking, max_width=100)),
        ]
    if limits := _limits(manifest, graphs, sample):
        parts += ["## Limits", *limits]
    return "\n\n".join(parts) + "\n"


def _limits(manifest: Manifest, graphs: Sequence[Graph], sample: Sample | str) -> list[str]:
    """Return a paragraph for each thing that this export cannot do."""
    limits = [_NO_FLOAT64] if manifest.uses_float64 else []
    if any(type.dtype in dtypes.BLOCKS for graph in graphs for node in graph.walk() for type in node.types):
        limits.append(_UNPACKED)
    if isinstance(sample, str):
        reason, *error_lines = map(escaped, sample.split("\n"))
        limits.append(f"There is no sample for `--verify`, because {reason}")
        if error_lines:
            limits.append(_block("\n".join(error_lines)))
    return limits


def notes_on(folder: Path) -> list[str]:
    """Return what a command should tell of an export that it has just written."""
    manifest = read_manifest(folder)
    lacking = _tensors_to_supply([read_rank(folder, rank) for rank in range(manifest.world_size or 1)])
    notes = [_NO_FLOAT64] if manifest.uses_float64 else []
    if lacking:
        notes.append(f"The graph lacks {len(lacking)} tensors; {folder / 'README.md'} lists them.")
    if manifest.sample:
        notes.append(f"To try it: torchrun --nproc-per-node {_ranks_to_start(manifest)} {folder / 'run.py'} --verify")
    return notes


def _ranks_to_start(manifest: Manifest) -> int:
    return manifest.world_size or (manifest.sample.world_size if manifest.sample else 1)


def _block(text: str) -> str:
    return "\n".join(line and "    " + line for line in text.split("\n"))


def _signatures(specs: Sequence[RankSpec], graphs: Sequence[Graph]) -> list[str]:
    """Return a block for each set of ranks with the same file, inputs and outputs."""
    alike: dict[tuple[str, tuple[tuple[str, ...], ...]], list[int]] = {}
    for rank, (spec, graph) in enumerate(zip(specs, graphs, strict=True)):
        rows = [("input", escaped(node.name), str(node.type)) for node in graph.inputs]
        pairs = zip(graph.output_names, graph.outputs, strict=True)
        rows += [("output", escaped(name), str(value.type)) for name, value in pairs]
        alike.setdefault((spec.model, tuple(rows)), []).append(rank)
    return [
        _block(format_table(model if len(alike) == 1 else f"{model} on {name_ranks(ranks)}", rows))
        for (model, rows), ranks in alike.items()
    ]


def _tensors_to_supply(specs: Sequence[RankSpec]) -> list[tuple[str, str]]:
    """Return the name and the whole type of each."""
    rows = (
        (escaped(name), f"{tensor.dtype}{dims.show(tensor.whole_shape)}")
        for spec in specs
        for name, tensor in spec.tensors.items()
        if tensor.source == "supplied" and tensor.master_of is None
    )
    return list(dict.fromkeys(rows))

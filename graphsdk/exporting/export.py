"""`export_torch`."""

from collections.abc import Sequence
from pathlib import Path

from graphsdk.analysis.communication import trace_of
from graphsdk.errors import ConfigError
from graphsdk.exporting import ranks, readme, tensors
from graphsdk.exporting.folder import ExportFolder, writing_export
from graphsdk.exporting.runtime_files import runtime_files
from graphsdk.exporting.sample import Sample, make_sample
from graphsdk.formats.torch import writer
from graphsdk.formats.torch.standalone.manifest import InputSpec, Manifest, RankSpec, SampleSpec, to_json
from graphsdk.ir import Node, dtypes
from graphsdk.ir.graph import Graphs
from graphsdk.runtime.feeds import Feeds
from graphsdk.support.files import PathLike, as_path
from graphsdk.training.manual_splits import ManualSplits


def export_torch(
    graphs: Graphs,
    directory: PathLike,
    *,
    nproc: int | None = None,
    feeds: Feeds = None,
    sample: bool | None = None,
    split: ManualSplits | None = None,
) -> Path:
    """Write a folder that runs the graphs under torchrun, and needs only torch, numpy and safetensors.

    It holds each rank's model as the source of an `nn.Module`, its weights, and `run.py`. A graph without weights gives
    its code, and a README that lists the tensors to supply. docs/export.md describes the folder.

    Args:
        graphs: One Graph that every rank runs, a Program, or a list with a Graph for each rank.
        directory: The folder to write. An earlier export in it is replaced, unless you have edited that. Your other
            files in it stay.
        nproc: The number of ranks, for a single Graph. By default it runs on any number that its collectives allow.
        feeds: The inputs of the sample that `run.py --verify` runs, as `simulate` takes them. By default they are
            random.
        sample: Whether to save that sample, for which the graphs are run here. By default they are, unless their
            weights are missing or take more than 1 GiB.
        split: How you split variables by hand, as in `training.save_checkpoint`. Only checkpoints need it.

    Returns:
        The path of the folder.

    Raises:
        GraphError: An operator has no form in torch.
        CheckError: The ranks' collectives would hang or mismatch.
        FeedError: `feeds` does not fit the graphs' inputs.
        FileError: The folder cannot be written, or a file of yours would be lost. Nothing is changed then.
    """
    target = as_path(directory)
    if sample not in (None, True, False) or (sample is False and feeds is not None):
        raise ConfigError("sample must be True, False or None, and not False if there are feeds for it")
    world = ranks.checked_world(graphs, nproc, feeds)
    exported = world.graphs if world.is_fixed else world.graphs[:1]
    modules = {graph: writer.write_module(graph) for graph in dict.fromkeys(exported)}
    variables, checkpoint_problem = tensors.find_variables(world, split)

    with writing_export(target) as folder:
        for name, text in runtime_files().items():
            folder.write_text(name, text)
        model_files = _write_models(folder, [modules[graph] for graph in exported], world)
        specs = []
        for rank, graph in enumerate(exported):
            spec = RankSpec(
                model=model_files[rank],
                inputs=list(map(_input_spec, graph.inputs)),
                outputs=list(graph.output_names),
                groups=world.groups_of(rank),
                tensors=tensors.write_weights(folder, rank, modules[graph], variables),
            )
            folder.write_text(f"rank{rank}.json", to_json(spec))
            specs.append(spec)

        sample_or_reason = make_sample(graphs if world.is_from_shard else world.graphs, feeds, is_wanted=sample)
        sample_spec = sample_or_reason.write(folder) if isinstance(sample_or_reason, Sample) else None
        manifest = _manifest(world, sample_spec, checkpoint_problem)
        folder.write_text("README.md", readme.readme(manifest, specs, exported, sample_or_reason))
        folder.finish(manifest)
    return target


def _write_models(
    folder: ExportFolder, modules: Sequence[writer.ModuleSource], world: ranks.ExportedWorld
) -> list[str]:
    """Write the source files, and return the name of each rank's."""
    sources = writer.shared_sources([module.classes for module in modules], is_for_any_world=not world.is_fixed)
    by_rank = {}
    for text, own_ranks in sources.items():
        name = "model.py" if len(sources) == 1 else f"model_rank{own_ranks[0]}.py"
        folder.write_text(name, text)
        by_rank.update(dict.fromkeys(own_ranks, name))
    return [by_rank[rank] for rank in range(len(modules))]


def _input_spec(node: Node) -> InputSpec:
    shape = node.type.shape
    return InputSpec(node.name, str(node.type.dtype), None if shape is None else list(shape))


def _manifest(world: ranks.ExportedWorld, sample: SampleSpec | None, checkpoint_problem: str | None) -> Manifest:
    """Return what describes the export. The folder adds the list of files."""
    graphs = dict.fromkeys(world.graphs)
    return Manifest(
        name=world.graphs[0].name,
        world_size=len(world.graphs) if world.is_fixed else None,
        groups=world.all_groups(),
        has_varying_shapes=not all(event.is_static for graph in graphs for event in trace_of(graph).events),
        uses_float64=any(type.dtype is dtypes.FP64 for graph in graphs for node in graph.walk() for type in node.types),
        checkpoint_problem=checkpoint_problem,
        sample=sample,
        files={},
    )

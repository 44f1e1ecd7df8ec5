"""Exported models on a fake CUDA device, on which torch refuses to mix in a tensor of the CPU."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from exported_models import export, runtime
from scheme_models import Decoder, batch
from tiny_models import tiny_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import graphsdk as gs

CUDA, META = torch.device("cuda", 0), torch.device("meta")


class DeviceWatch(TorchDispatchMode):
    """Notes the device of each tensor that is made, and whether each tensor of a collective is contiguous."""

    def __init__(self):
        super().__init__()
        self.devices, self.contiguous = set(), []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **(kwargs or {}))
        if function.namespace == "c10d":
            self.contiguous += [own.is_contiguous() for own in tree_leaves(args) if isinstance(own, torch.Tensor)]
        self.devices |= {own.device for own in tree_leaves(results) if isinstance(own, torch.Tensor)}
        return results


def run_on_fake_cards(program, feed, rank, device):
    folder = export(program)
    manifest = runtime(folder, "manifest")
    spec, size = manifest.read_rank(folder, rank), len(program.graphs)
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        world = runtime(folder, "collectives").RankWorld(rank, size, device)
        groups = {name: members or range(size) for name, members in spec.groups.items()}
        world.make_groups(manifest.read_manifest(folder).groups, groups)
        with FakeTensorMode(), torch.no_grad():
            tensors = {name: empty(own.shape, own.dtype, device) for name, own in spec.tensors.items()}
            model = runtime(folder, "rank").model_class(folder / spec.model)(tensors, world)
            inputs = [empty(np.shape(feed[own.name]), own.dtype, device) for own in spec.inputs]
            with DeviceWatch() as watch:
                model(*inputs)
    finally:
        dist.destroy_process_group()
    return watch


def empty(shape, dtype, device):
    return torch.empty(shape, dtype=getattr(torch, dtype), device=device)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_language_model_with_its_cache(rank, tmp_path):
    program = gs.shard(gs.models.build_graph(tiny_model("llama", tmp_path), capacity=16), 2)
    watch = run_on_fake_cards(program, {"tokens": [[1, 2, 3]], "position": 0}, rank, CUDA)
    assert watch.devices == {CUDA} and watch.contiguous and all(watch.contiguous)


@pytest.mark.parametrize("rank", [0, 3])
def test_a_training_step(rank):
    """Without CUDA, torch has neither autograd nor `copy_` for fake GPU tensors, so the meta device serves."""
    program = gs.shard(Decoder(dropout=0).step(), tp=2, pp=2, microbatches=2, sequence_parallel=True)
    watch = run_on_fake_cards(program, batch(0), rank, META)
    assert watch.devices == {META} and watch.contiguous and all(watch.contiguous)

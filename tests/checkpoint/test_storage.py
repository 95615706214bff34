"""State to and from disk, without a Trainer."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from lightning_pipe import PipeError, export_checkpoint
from lightning_pipe.checkpoint import names, state
from lightning_pipe.checkpoint.file import FileWriter
from lightning_pipe.checkpoint.folder import FolderWriter
from lightning_pipe.checkpoint.lazy import open_checkpoint
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.reader import Reader
from lightning_pipe.checkpoint.writer import Save
from tests.checkpoint.models import assert_same

with_both_writers = pytest.mark.parametrize("writer", [FileWriter, FolderWriter], ids=["file", "folder"])


class DefaultGroup:
    """Or this process alone, if there is none."""

    def __init__(self):
        self.rank = dist.get_rank() if dist.is_initialized() else 0

    def gather_object(self, obj, what):
        values = self._all(obj)
        return None if self.rank else values

    def broadcast_object(self, obj, what):
        return self._all(obj)[0]

    def _all(self, value):
        if not dist.is_initialized():
            return [value]
        dist.all_gather_object(values := [None] * dist.get_world_size(), value)
        return values


def save(checkpoint, path, writer=FolderWriter):
    Save(checkpoint, writer(Location.of(path), {}), ranks := DefaultGroup()).write(ranks)


def load(path):
    return open_checkpoint(Location.of(path), weights_only=True)


@with_both_writers
def test_tensors_of_every_kind_come_back(tmp_path, writer):
    grid = torch.arange(12.0).view(3, 4)
    dtypes = (torch.bfloat16, torch.bool, torch.int64, torch.complex128, torch.float8_e4m3fn)
    weights = {str(dtype): grid.to(dtype) for dtype in dtypes} | {
        "scalar": torch.tensor(2.0),
        "empty": torch.empty(0, 3),
        "also empty": torch.empty(0, 3, dtype=torch.int8),
        "transposed": grid.T,
        "row": grid[1],
        "one of a column": grid[:1, 2],
        "expanded": grid[0].expand(2, 4),
        "sparse": grid.to_sparse(),
    }
    save({"state_dict": weights}, tmp_path / "a", writer)
    for mmap in (False, True) if writer is FileWriter else ():
        assert_same(torch.load(tmp_path / "a", mmap=mmap)["state_dict"], weights)
    export_checkpoint(tmp_path / "a", tmp_path / "a.ckpt")
    assert_same(torch.load(tmp_path / "a.ckpt")["state_dict"], weights)
    assert_same({name: value.clone() for name, value in load(tmp_path / "a")["state_dict"].items()}, weights)


def test_a_stored_tensor_reads_only_when_used_and_keeps_edits(tmp_path):
    save({"state_dict": {"a": torch.ones(2, 2), "b": torch.ones(3)}}, tmp_path)
    a, b = load(tmp_path)["state_dict"].values()
    a[0] = 5
    next(tmp_path.glob("shard-*")).unlink()
    assert copy.deepcopy(a).tolist() == torch.empty(2, 2).double().copy_(a).tolist() == [[5, 5], [1, 1]]
    assert (b.shape, b.dtype, len(b)) == ((3,), torch.float32, 3)
    torch.empty(3, device="meta").copy_(b)
    with pytest.raises(PipeError, match="shard-00000"):
        b.sum()


def test_a_folder_and_a_file_replace_each_other_and_other_files_stay(tmp_path):
    (path := tmp_path / "a.ckpt").write_text("a single file")
    save({"step": 1}, path)
    (path / "notes.txt").touch()
    save({"step": 2}, path)
    assert load(path) == {"step": 2}
    assert (path / "notes.txt").exists()
    (link := tmp_path / "last.ckpt").symlink_to(path)
    save({"step": 3}, link)
    assert (load(path), load(link)) == ({"step": 2}, {"step": 3})
    assert sorted(tmp_path.iterdir()) == [path, link]


def test_a_tensor_that_no_rank_has_is_an_error(tmp_path):
    with pytest.raises(PipeError, match="No rank has the data of `state_dict/a`"):
        save({"state_dict": {"a": torch.empty(2, device="meta")}}, tmp_path / "a")


def test_optimizer_state_follows_names_and_falls_back_on_positions():
    saved = {"state": {"a": 1, "b": 2, "c": 3}, "param_groups": [{"params": ["a", "b"]}, {"params": ["c"]}]}
    assert names.by_position(names.by_name(saved, [["b", "a"], ["c"]]))["state"] == {0: 2, 1: 1, 2: 3}
    assert names.by_name(saved, [["x", "y"], ["z"]])["state"] == {"x": 1, "y": 2, "z": 3}
    with pytest.raises(PipeError, match="`c` is in group 0"):
        names.by_name(saved, [["a", "c"], ["b"]])
    with pytest.raises(PipeError, match=r"groups of \[2, 1\] parameters"):
        names.by_name(saved, [["a"], ["c"]])


def linear(seed, axis=None):
    torch.manual_seed(seed)
    module = nn.Linear(5, 7, bias=False)
    if axis is not None:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        module.weight = nn.Parameter(distribute_tensor(module.weight.detach(), mesh, [Shard(axis)]))
    return module, torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)


def checkpoint_of(module, optimizer):
    saved = state.named_optimizer_state(module, optimizer, optimizer.state_dict())
    return {"state_dict": module.state_dict(), "optimizer_states": [saved]}


def reshard(folder, writer):
    module, optimizer = linear(0, axis=0)
    optimizer.state[module.weight]["momentum_buffer"] = 2 * module.weight.detach()
    save(checkpoint_of(module, optimizer), folder / "a", writer)
    export_checkpoint(folder / "a", file := folder / f"{dist.get_rank()}.ckpt")
    found = []
    for checkpoint in (load(folder / "a"), torch.load(file)):
        module, optimizer = linear(1, axis=1)
        state.load_module_state(module, checkpoint["state_dict"], strict=True)
        state.load_optimizer_state(module, optimizer, checkpoint["optimizer_states"][0])
        found.append((module.weight.full_tensor(), optimizer.state[module.weight]["momentum_buffer"].full_tensor()))
    return found


@with_both_writers
def test_dtensors_load_with_another_sharding(ranks, tmp_path, writer):
    weight = linear(0)[0].weight
    assert_same(ranks.run(2, reshard, tmp_path, writer), [[(weight, 2 * weight)] * 2] * 2)
    chunks = Reader(Location.of(tmp_path / "a")).manifest.tensors[0].chunks
    assert [chunk.sizes for chunk in chunks] == [(4, 5), (3, 5)]


def hand_over_state(path):
    module, optimizer = linear(0)
    if dist.get_rank() == 1:
        optimizer.state[module.weight]["nested"] = {"factors": [torch.ones(2), torch.ones(3)], "count": 7}
    save(checkpoint_of(module, optimizer), path)
    state.load_optimizer_state(module, optimizer, load(path)["optimizer_states"][0], lambda _: dist.get_rank() == 0)
    return list(optimizer.state.values())


def test_optimizer_state_is_saved_by_who_has_it_and_loaded_by_who_wants_it(ranks, tmp_path):
    expected = {"nested": {"factors": [torch.ones(2), torch.ones(3)], "count": 7}}
    assert_same(ranks.run(2, hand_over_state, tmp_path / "a"), [[expected], []])

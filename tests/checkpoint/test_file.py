"""The single file: an ordinary checkpoint to torch, and one with checksums and shares to the package."""

import itertools
import os
import random
import shutil
import subprocess
import sys
import threading
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from lightning_pipe import PipeError
from lightning_pipe.checkpoint import checksums, writer
from lightning_pipe.checkpoint.archive import Archive
from lightning_pipe.checkpoint.file import FileWriter
from lightning_pipe.checkpoint.lazy import read_box
from lightning_pipe.checkpoint.location import Location
from lightning_pipe.checkpoint.reader import Reader
from lightning_pipe.checkpoint.shares import LocalShard
from lightning_pipe.checkpoint.snapshots import Snapshots
from lightning_pipe.cli import main
from lightning_pipe.weights.shards import box_of
from tests.checkpoint import models
from tests.checkpoint.models import FOLDER, assert_same, fit, joined
from tests.checkpoint.stores import register_store
from tests.checkpoint.test_failures import flip
from tests.checkpoint.test_scale import Counting
from tests.checkpoint.test_storage import load, save

WITHOUT_THE_PACKAGE = """
import sys
sys.modules["lightning_pipe"] = sys.modules["lightning_pipe_hook"] = None
import torch
torch.save(torch.load(sys.argv[1]), sys.argv[2])
"""


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "a.ckpt"
    return path, joined(ranks.run(2, fit, 2, path))


def test_a_process_without_the_package_loads_what_one_device_would_have_saved(saved, tmp_path):
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_PACKAGE, saved[0], tmp_path / "copy"], env=environment, check=True
    )
    (trainer := models.one_device(max_steps=2)).fit(models.build(), models.loader())
    trainer.save_checkpoint(tmp_path / "one")
    found, expected = torch.load(tmp_path / "copy"), torch.load(tmp_path / "one")
    assert found.keys() == {"lightning_pipe", *expected}
    assert list(found["state_dict"]) == list(expected["state_dict"])
    torch.testing.assert_close(found["state_dict"], expected["state_dict"])
    [optimizer], [reference] = found["optimizer_states"], expected["optimizer_states"]
    torch.testing.assert_close(optimizer["state"], reference["state"])
    assert optimizer["param_groups"] == reference["param_groups"]
    assert found["state_dict"]["embed.weight"].data_ptr() == found["state_dict"]["head.weight"].data_ptr()
    assert os.listdir(saved[0].parent) == ["a.ckpt"]


def test_inspect_and_export_take_the_file(saved, tmp_path, capsys):
    path, state = saved
    assert main(["inspect", str(path)]) == 0
    assert all(part in output for output in [capsys.readouterr().out] for part in ("2 pipeline", "checksums match"))
    assert main(["export", str(path), str(tmp_path / "a.safetensors")]) == 0
    assert_same(
        load_file(tmp_path / "a.safetensors"), {name: value for name, value in state.items() if ":" not in name}
    )


def data_start(path, name):
    with zipfile.ZipFile(path) as archive:
        return path.read_bytes().index(archive.read(f"archive/{name}"))


def last_chunk(path):
    return Reader(Location.of(path)).manifest.tensors[-1].chunks[0]


DAMAGE = {
    "a tensor": (lambda path: flip(path, last_chunk(path).start), "momentum_buffer` does not match its checksum"),
    "the objects": (lambda path: flip(path, data_start(path, "lightning_pipe/objects.pt") + 99), "is damaged"),
    "the manifest": (lambda path: flip(path, data_start(path, "lightning_pipe/manifest.json") + 99), "is damaged"),
    "the end": (lambda path: os.truncate(path, path.stat().st_size - 200), "Cannot load"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_on_every_rank_and_by_inspect(ranks, saved, tmp_path, damage):
    harm, complaint = DAMAGE[damage]
    harm(path := shutil.copy(saved[0], tmp_path / "a.ckpt"))
    for error in ranks.errors(2, fit, 3, None, path):
        assert str(path) in error
        assert complaint in error
    assert main(["inspect", str(path)]) == 1


def test_inspect_verifies_what_only_torch_reads(saved, tmp_path):
    flip(path := shutil.copy(saved[0], tmp_path / "a.ckpt"), data_start(saved[0], "data.pkl") + 99)
    assert main(["inspect", str(path)]) == 1


def read_on_resuming(path):
    with mock.patch.object(Reader, "_read_chunk", autospec=True, side_effect=Reader._read_chunk) as read:
        state = fit(2, resume=path)
    return sum(call.args[-1].nbytes for call in read.call_args_list), sum(each.nbytes for each in state.values())


def test_a_rank_reads_only_its_share(ranks, saved):
    for read, share in ranks.run(2, read_on_resuming, saved[0]):
        assert 0 < read <= share < sum(each.nbytes for each in saved[1].values())


def test_a_file_at_a_url_is_read_by_parts(tmp_path):
    weights = {str(index): torch.full((1000,), index) for index in range(8)}
    save({"state_dict": weights}, tmp_path / "a", FileWriter)
    (folder := tmp_path / "store").mkdir()
    (store := register_store(folder)).pipe_file("run/a", (tmp_path / "a").read_bytes())
    store.counts.clear()
    assert torch.equal(load("store://run/a")["state_dict"]["5"].clone(), weights["5"])
    assert store.counts["bytes"] < 3 * weights["5"].nbytes


def test_a_file_that_was_written_anew_is_read_as_any_other(saved, tmp_path):
    torch.save(torch.load(saved[0]) | {"epoch": 7}, tmp_path / "edited")
    assert load(tmp_path / "edited")["epoch"] == 7
    with zipfile.ZipFile(saved[0]) as source, zipfile.ZipFile(tmp_path / "repacked", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    assert_same(load(tmp_path / "repacked")["state_dict"], torch.load(saved[0])["state_dict"])


def test_the_file_and_the_folder_replace_each_other(ranks, tmp_path):
    for steps, form in enumerate((FOLDER, {}, FOLDER), 1):
        ranks.run(2, fit, steps, path := tmp_path / "a.ckpt", path if steps > 1 else None, form)
        assert (load(path)["global_step"], path.is_dir(), os.listdir(tmp_path)) == (steps, bool(form), ["a.ckpt"])


def save_apart(folder):
    """As if each rank had a disk of its own."""
    with mock.patch.object(Location, "is_file", lambda self: dist.get_rank() == 0 and os.path.isfile(self.path)):
        fit(1, folder / "a.ckpt")


def test_a_rank_that_cannot_see_the_file_stops_the_save(ranks, tmp_path):
    assert all("all nodes share" in error for error in ranks.errors(2, save_apart, tmp_path))
    assert not os.listdir(tmp_path)


def test_other_tensors_keep_their_class_and_their_views_and_large_ones_are_stored_once(tmp_path):
    grid, large = torch.arange(6.0).view(2, 3), torch.rand(100_000)
    others = {"grid": grid, "column": grid[:, 1], "parameter": torch.nn.Parameter(grid + 1), "large": large}
    save({"callbacks": others}, path := tmp_path / "a", FileWriter)
    for found in (torch.load(path)["callbacks"], load(path)["callbacks"]):
        assert_same(found, others)
        assert found["column"].data_ptr() == found["grid"][0, 1].data_ptr()
        assert isinstance(found["parameter"], torch.nn.Parameter)
    assert path.stat().st_size < 1.1 * large.nbytes


@pytest.mark.parametrize("seed", range(8))
def test_boxes_of_any_shape_make_up_the_tensor_and_its_checksum(tmp_path, seed):
    draw, whole, path = random.Random(seed), torch.randn(5, 4, 6), tmp_path / "a"
    cuts = [[0, *draw.sample(range(1, size), draw.randint(0, 1)), size] for size in whole.shape]
    boxes = [list(zip(*spans)) for spans in itertools.product(*map(itertools.pairwise, cuts))]
    slots, barrier = [None] * len(boxes), threading.Barrier(len(boxes), timeout=60)

    def write(rank):
        (starts, ends), ranks = boxes[rank], Counting(rank, slots, barrier)
        own = LocalShard(whole[tuple(map(slice, starts, ends))], tuple(whole.shape), starts)
        snapshots = Snapshots() if seed % 2 else None
        writer.Save({"state_dict": {"a": own}}, FileWriter(Location.of(path), {}), ranks, snapshots=snapshots).write(
            ranks
        )

    with ThreadPoolExecutor(len(boxes)) as threads, mock.patch.object(writer, "BLOCK", 28):
        list(threads.map(write, range(len(boxes))))
    assert_same(torch.load(path)["state_dict"]["a"], whole)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    box = read_box(load(path)["state_dict"]["a"], (1, 1, 2), torch.empty(3, 2, 3))
    assert_same(box, box_of(whole, (1, 1, 2), (3, 2, 3)))


@pytest.mark.parametrize("count", [0, 1, 2, 255, 100_003])
def test_zeros_are_skipped_as_zlib_sums_them(count):
    assert checksums.after_zeros(zlib.crc32(b"start"), count) == zlib.crc32(b"start" + bytes(count))


def test_an_archive_may_be_larger_than_32_bits(tmp_path):
    archive, size = Archive(), 5 << 30
    archive.add("version", b"3\n")
    archive.reserve("hole", size).crc32 = checksums.combined(size, [])
    archive.add("behind", b"found")
    with open(path := tmp_path / "sparse", "wb") as file:
        for position, data in archive.writes():
            os.pwrite(file.fileno(), data, position)
    with zipfile.ZipFile(path) as found:
        assert (found.getinfo("archive/hole").file_size, found.read("archive/behind")) == (size, b"found")
    assert torch.PyTorchFileReader(str(path)).get_record("behind") == b"found"
    path.unlink()


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(PipeError, match="There is no checkpoint at"):
        load(tmp_path / "a")

import random
from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

from lightning_pipe.batch.splitting import Uncuttable, split_batch, weighed
from lightning_pipe.errors import PipeConfigError

Pair = namedtuple("Pair", "x y")
PLAIN = SimpleNamespace()


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    note: str


def column(rows, *shape, dtype=torch.float32):
    """Row r is filled with r, so that a batch of any rows can be built without slicing."""
    return torch.stack([torch.full(shape, row, dtype=dtype) for row in rows])


def boxes(rows):
    return [{"boxes": torch.full((row % 3, 4), float(row)), "image_id": torch.tensor(row)} for row in rows]


def images(rows):
    return [torch.full((3, 8 + row, 8), float(row)) for row in rows]


KINDS = {
    "tensor": lambda rows: column(rows, 5),
    "inputs and labels": lambda rows: [column(rows, 2), column(rows, dtype=torch.int64)],
    "like inputs and targets": lambda rows: [column(rows, 2), column(rows, 2)],
    "tuple with constants": lambda rows: (column(rows, 4), None, 0.5, "task", torch.tensor(7)),
    "detection": lambda rows: (images(rows), boxes(rows)),
    "detection by zip": lambda rows: tuple(zip(*zip(images(rows), boxes(rows)))),
    "pinned detection": lambda rows: [images(rows), boxes(rows)],
    "strings": lambda rows: [f"row {row}" for row in rows],
    "text pairs": lambda rows: ([f"q{row}" for row in rows], [f"a{row}" for row in rows]),
    "ragged lists": lambda rows: {"ids": [[row] * (row + 20) for row in rows], "y": column(rows)},
    "numpy": lambda rows: {"x": column(rows, 3).numpy(), "scale": np.float32(2)},
    "namedtuple": lambda rows: Pair(column(rows, 2), column(rows, 2)),
    "dataclass": lambda rows: Frozen(column(rows, 2), "shared"),
    "user dict": lambda rows: UserDict(x=column(rows, 2), deep={"y": column(rows), "none": []}),
    "read-only mapping": lambda rows: MappingProxyType({"x": column(rows, 2)}),
    "multi-crop": lambda rows: [[column(rows, 1, size, size) for size in [4] * 2 + [2] * 10], column(rows)],
    "sparse": lambda rows: column(rows, 3).to_sparse(),
}


def plain(value):
    """A form that compares types and values with ==."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.layout, value.shape, value.to_dense().tolist()
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    if isinstance(value, (list, tuple)):
        return type(value), [plain(item) for item in value]
    if hasattr(value, "items"):
        return type(value), {key: plain(item) for key, item in value.items()}
    return (Frozen, plain(vars(value))) if isinstance(value, Frozen) else value


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_each_microbatch_is_the_batch_of_its_rows(kind):
    rng, build = random.Random(kind), KINDS[kind]
    for rows, count in [(1, 4), (2, 2), (3, 2), *((rng.randint(1, 11), rng.randint(1, 6)) for _ in range(25))]:
        batch = build(range(rows))
        if "detection" in kind and rows == 3:  # as many images as channels, which has two readings
            continue
        shares = [share.tolist() for share in torch.arange(rows).tensor_split(min(rows, count))]
        microbatches = split_batch(PLAIN, batch, count)
        assert [plain(m.data) for m in microbatches] == [plain(build(share)) for share in shares]
        assert [(m.rows, m.weight) for m in microbatches] == [(len(share), len(share)) for share in shares]
        assert plain(batch) == plain(build(range(rows)))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("module", [PLAIN, SimpleNamespace(split_batch=lambda batch, count: batch.chunk(count))])
def test_a_write_to_a_microbatch_touches_nothing_else(module, count):
    batch, weight = torch.ones(4, 2), torch.ones(2, requires_grad=True)
    first, *others = split_batch(module, batch, count)
    losses = [(other.data * weight).sum() for other in others]
    first.data.mul_(2)
    for loss in losses:
        loss.backward()
    assert batch.eq(1).all()


def test_batch_encoding_keeps_its_per_row_encodings():
    hf = pytest.importorskip("transformers")
    encodings = [SimpleNamespace(word_ids=[row], n_sequences=1) for row in range(4)]
    batch = hf.BatchEncoding({"input_ids": column(range(4), 3)}, encoding=encodings)
    second = split_batch(PLAIN, batch, 2)[1].data
    assert second.input_ids[:, 0].tolist() == [2, 3]
    assert second.word_ids(0) == [2]
    assert len(batch.input_ids) == len(batch.encodings) == 4


@pytest.mark.parametrize(
    ("batch", "field"),
    [
        ({"x": torch.ones(8, 2), "table": torch.ones(5), "y": torch.ones(8)}, r"batch\['table'\] has shape \(5,\)"),
        ([torch.ones(8, 2), torch.ones(3, 2)], r"batch\[1\] has shape \(3, 2\)"),
        ({"x": torch.ones(8), "meta": {"names": ["a", "b"]}}, r"batch\['meta'\]\['names'\] has 2 items"),
        ({"a": [torch.ones(8, 2), torch.ones(8)], "b": [torch.ones(4, 2), torch.ones(4)]}, r"batch\['b'\]\[0\]"),
        (Pair(pack_sequence([torch.ones(1)]), torch.ones(1)), r"batch\.x is a PackedSequence"),
        ((torch.ones(4), SimpleNamespace(inner={"t": torch.ones(4)})), r"batch\[1\] is a SimpleNamespace"),
        (SimpleNamespace(texts=["a", "b"]), "batch is a SimpleNamespace"),
    ],
)
def test_what_has_other_rows_is_named_unless_nothing_is_split(batch, field):
    with pytest.raises(Uncuttable, match=field):
        split_batch(PLAIN, batch, 2)
    assert len(split_batch(PLAIN, batch, 1)) == 1


@pytest.mark.parametrize(
    "batch",
    [
        ([torch.ones(2, 5), torch.ones(2, 5)], torch.ones(2)),
        (images(range(3)), ["a", "b", "c"]),
        {"tokens": [torch.ones(5), torch.ones(5)]},
        [{"x": torch.ones(8, 2)}, {"x": torch.ones(8, 2)}],
    ],
)
def test_a_batch_with_two_readings_is_not_cut(batch):
    with pytest.raises(Uncuttable, match="could be one per row, or could each hold all the rows"):
        split_batch(PLAIN, batch, 2)


@pytest.mark.parametrize("batch", [3, "prompt", {"seed": torch.tensor(1)}, torch.ones(0, 2)])
def test_a_batch_without_rows_is_one_microbatch_with_weight(batch):
    [whole] = split_batch(PLAIN, batch, 4)
    assert (plain(whole.data), whole.weight) == (plain(batch), 1)


class Splitter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        self.pieces = split_batch(self, batch, 4)
        return self.weight * 1

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.pieces = split_batch(self, batch, 4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def split_in_trainer(loaders, run="fit"):
    module = Splitter()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    getattr(L.Trainer(accelerator="cpu", max_steps=1, **quiet), run)(module, loaders)
    return module.pieces


def loader(rows):
    return DataLoader(TensorDataset(torch.arange(rows), torch.arange(rows)), batch_size=rows)


def test_several_loaders_give_each_microbatch_the_same_fraction():
    pieces = split_in_trainer({"a": loader(12), "b": loader(6)})
    assert [piece.data["a"][0].tolist() for piece in pieces] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], [10, 11]]
    assert [piece.data["b"][1].tolist() for piece in pieces] == [[0, 1], [2, 3], [4], [5]]
    assert [piece.weight for piece in pieces] == [4, 4, 2, 2]
    with pytest.warns(UserWarning, match="fewer than 4 parts"):
        assert len(split_in_trainer([loader(8), loader(5)])) == 1


def test_evaluation_loaders_make_one_batch_only_if_combined():
    together = split_in_trainer(CombinedLoader([loader(8), loader(4)], "min_size"), "validate")
    assert [[len(part[0]) for part in piece.data] for piece in together] == [[2, 1]] * 4
    samples = DataLoader([{"x": torch.ones(8), "y": 0}] * 2, batch_size=2, collate_fn=list)
    in_turn = split_in_trainer([samples, samples], "validate")
    assert [[row["x"].shape for row in piece.data] for piece in in_turn] == [[(8,)]] * 2


def test_the_default_collate_function_settles_two_views_of_two_rows():
    samples = [([torch.full((5,), row), torch.full((5,), -row)], row) for row in (1, 2)]
    pieces = split_in_trainer(DataLoader(samples, batch_size=2))
    assert [[view[:, 0].tolist() for view in piece.data[0]] for piece in pieces] == [[[1], [-1]], [[2], [-2]]]


def test_sequences_of_one_length_are_not_cut_along_time():
    pieces = split_in_trainer(DataLoader([torch.ones(9), torch.ones(9)], batch_size=2, collate_fn=list))
    assert [[len(row) for row in piece.data] for piece in pieces] == [[9], [9]]


def test_rows_of_a_custom_split_are_the_sizes_that_it_divided():
    def time_major(batch, count):
        return [{"table": batch["table"], "x": x} for x in batch["x"].tensor_split(count, dim=1)]

    batch = {"table": torch.ones(5), "x": torch.ones(6, 7, 2)}
    assert [m.rows for m in split_batch(SimpleNamespace(split_batch=time_major), batch, 3)] == [3, 2, 2]

    def graph(nodes, graphs):
        return SimpleNamespace(x=torch.ones(nodes, 2), y=torch.ones(graphs))

    module = SimpleNamespace(split_batch=lambda batch, count: [graph(4, 2), graph(9, 1)])
    assert [m.weight for m in split_batch(module, graph(13, 3), 2)] == [2, 1]


@pytest.mark.parametrize("returned", [None, [], [1, 2, 3], torch.ones(2), {"x": 1}])
def test_a_bad_custom_split_is_refused(returned):
    with pytest.raises(PipeConfigError, match="list of 1 to 2 batches"):
        split_batch(SimpleNamespace(split_batch=lambda batch, count: returned), torch.ones(4), 2)


@pytest.mark.parametrize("weigh", [torch.sum, lambda mask: int(mask.sum()), lambda mask: mask.numpy().sum()])
def test_custom_weights_may_be_zero(weigh):
    microbatches = weighed(SimpleNamespace(microbatch_weight=weigh), split_batch(PLAIN, torch.tensor([3, 4, 0, 0]), 2))
    assert [(m.rows, m.weight, type(m.weight)) for m in microbatches] == [(2, 7, float), (2, 0, float)]


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), None, "3", torch.ones(2)])
def test_a_bad_weight_is_refused(weight):
    with pytest.raises(PipeConfigError, match="microbatch_weight"):
        weighed(SimpleNamespace(microbatch_weight=lambda _: weight), split_batch(PLAIN, torch.ones(4), 2))

"""What reading changes in a dataset is seen on every rank, as on one device."""

import multiprocessing
import threading
from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_pipe.errors import PipeError
from lightning_pipe.trainer.data import state as data_state
from tests.trainer.helpers import Net, assert_parity, outcome
from tests.trainer.test_data import SAMPLES, numbered


class Curriculum(Dataset):
    def __init__(self):
        self.served, self.scale = 0, 1.0

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.served += 1
        x, y, _ = numbered()[index]
        return x * self.scale, y


class CountedByWorkers(Curriculum):
    def __init__(self):
        self.shared, self.scale = multiprocessing.get_context("fork").Value("i"), 1.0

    served = property(lambda self: self.shared.value, lambda self, value: setattr(self.shared, "value", value))


class CurriculumStream(Curriculum, IterableDataset):
    def __iter__(self):
        return map(self.__getitem__, range(SAMPLES))


class Paced(Net):
    """The counter sets the learning rate of every stage, and the loss."""

    def __init__(self, data, each_batch):
        super().__init__(4)
        self.data, self.each_batch, self.pace = data, each_batch, 1

    def follow(self):
        self.seen.append(self.data.served)
        self.pace = 1 + self.data.served / SAMPLES
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.05 / self.pace

    def on_train_batch_start(self, *_):
        if self.each_batch:
            self.follow()
            self.data.scale *= 0.9

    def on_train_epoch_end(self):
        self.follow()

    def loss(self, batch):
        return super().loss(batch) * self.pace


def follow_a_curriculum(new_trainer, kind):
    data, has_workers = kind(), kind is CountedByWorkers
    module, trainer = Paced(data, not has_workers), new_trainer(max_epochs=2)
    options = {"num_workers": 1, "multiprocessing_context": "fork"} if has_workers else {}
    trainer.fit(module, DataLoader(data, 4, **options))
    return module.seen, outcome(trainer, module)


@pytest.mark.parametrize("kind", [Curriculum, CurriculumStream, CountedByWorkers])
def test_hooks_that_read_the_datasets_counter(ranks, kind):
    seen, _ = assert_parity(ranks, 2, {"num_microbatches": 2}, follow_a_curriculum, kind)[1]
    assert seen[-1] == 2 * SAMPLES


class Holder:
    def __init__(self, **state):
        vars(self).update(state)


def mirrored(build, *reads):
    """The reader's and another rank's copies, after the reader alone has run each of `reads`."""
    reader, other = build(), build()
    watch = data_state.Watch(reader)
    for read in reads:
        with watch.watching():
            read(reader)
        data_state.apply(watch.changes, other)
    return reader, other


LONG = data_state.MOST_ITEMS + 1
EDITS = {
    "append": (lambda: [1], lambda state: state.append(2)),
    "item": (lambda: [1, 2], lambda state: state.__setitem__(0, 3)),
    "long list": (lambda: [*range(LONG)], lambda state: state.extend([7, 8])),
    "long queue": (lambda: deque(range(LONG), LONG), lambda state: state.append(7)),
    "long dict": (lambda: dict.fromkeys(range(LONG)), lambda state: state.update({len(state): 1})),
    "item of a long list": (lambda: [0] * LONG, lambda state: state.__setitem__(9, state[9] + 1)),
    "long array": (lambda: np.zeros(LONG), lambda state: state.__setitem__(9, state[9] + 1)),
    "counter": (lambda: Counter(a=1), lambda state: state.update("ab")),
    "removal": (lambda: dict.fromkeys(range(20)), lambda state: state.popitem()),
    "set": (lambda: {0}, lambda state: state.add(len(state))),
    "nested": (lambda: {"a": ([0],)}, lambda state: state["a"][0].append(1)),
    "array": (lambda: np.zeros(3), lambda state: state.__iadd__(1)),
    "tensor": (lambda: torch.zeros(3), lambda state: state[1].add_(1)),
}


@pytest.mark.parametrize("name", EDITS)
def test_containers_change_in_place(name):
    first, edit = EDITS[name]
    states = []

    def build():
        states.append(first())
        return DataLoader(Holder(inner=Holder(state=states[-1])))

    mirrored(build, *[lambda loader: edit(loader.dataset.inner.state)] * (data_state.FIRST_READS + 2))
    reader, other, untouched = (each.tolist() if hasattr(each, "tolist") else each for each in (*states, first()))
    assert other == reader != untouched


def test_attributes_come_and_go_and_shared_objects_stay_shared():
    def switch(data):
        del data.old
        data.current, data.new = data.parts[1], torch.arange(10**7)[:2]

    def count(data):
        data.current.count += 1

    _, other = mirrored(lambda: Holder(old=0, parts=[Holder(count=0), Holder(count=0)]), switch, count)
    assert (vars(other).keys(), other.new.tolist()) == ({"parts", "current", "new"}, [0, 1])
    assert [part.count for part in other.parts] == [0, 1]


def test_a_collate_functions_and_a_classs_counters():
    def build():
        calls = 0

        class Counted(Curriculum):
            total = 0

        def collate(step):
            nonlocal calls
            calls, Counted.total = calls + step, Counted.total + step
            return calls

        return DataLoader(Counted(), collate_fn=collate)

    _, other = mirrored(build, lambda loader: loader.collate_fn(5))
    assert (other.collate_fn(0), other.dataset.total) == (5, 5)


@pytest.mark.parametrize("item", [threading.Lock, lambda: np.zeros(data_state.LARGE_CHANGES // 3, np.uint8)])
def test_state_that_cannot_be_sent_cannot_be_read(item):
    def read(data):
        data.cache.append(item())
        data.count, data.file = data.count + 1, threading.Lock()

    _, other = mirrored(lambda: Holder(cache=[], count=0, file=None), *[read] * 4)
    assert (other.count, other.file) == (4, None)
    for use in (len, list, lambda cache: cache[0], lambda cache: cache.count(0)):
        with pytest.raises(PipeError, match=r"`loader\.cache` changes as the data is read.*is_global_zero"):
            use(other.cache)

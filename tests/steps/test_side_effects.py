"""What a step sends, logs or stores through a library happens once per batch, with the whole batch's values."""

import contextlib
import functools
import io
import logging
import os
import queue
import random
import sqlite3
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch.nn.functional as F

from tests.parity.case import SCHEDULED, Case
from tests.parity.plain import table
from tests.parity.whole import Classifier
from tests.steps.helpers import assert_matches, assert_order

slow = pytest.mark.slow
tracker = types.SimpleNamespace(history=[])


class Writer:
    def add(self, value):
        tracker.history.append(float(value))


class Sends(Classifier):
    """Subclasses send the loss somewhere, and read back all that has arrived there."""

    def on_fit_start(self):
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "losses")
        self.open()

    def open(self):
        tracker.history.clear()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.send(loss.item())
        return loss

    def arrived(self):
        return tracker.history

    def on_train_end(self):
        self.seen = {str(index): float(value) for index, value in enumerate(self.arrived())}
        assert self.seen
        self.folder.cleanup()


class Tracks(Sends):
    def send(self, loss):
        tracker.history.append(loss)


class TracksLate(Tracks):
    def send(self, loss):
        if self.global_step == 4:
            super().send(loss)


class HasWriters(Sends):
    def open(self):
        super().open()
        self.writers = [Writer()]

    def send(self, loss):
        for writer in self.writers:
            writer.add(loss)


class Inserts(Sends):
    def open(self):
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table losses(loss)")

    def send(self, loss):
        with self.database:
            self.database.execute("insert into losses values(?)", [float(loss)])

    def arrived(self):
        with contextlib.closing(self.database):
            return [loss for (loss,) in self.database.execute("select * from losses")]


class InsertsByCursor(Inserts):
    def open(self):
        super().open()
        self.cursor = self.database.cursor()

    def send(self, loss):
        self.cursor.execute("insert into losses values(?)", [float(loss)])


class Queues(Sends):
    def open(self):
        self.queue = queue.SimpleQueue()

    def send(self, loss):
        self.queue.put(loss)

    def arrived(self):
        return [self.queue.get() for _ in range(self.queue.qsize())]


class RunsCommand(Sends):
    def send(self, loss):
        if self.global_step == 3:
            subprocess.check_call(f"echo 1 >> {self.path}", shell=True)

    def arrived(self):
        return self.path.read_text().split()


class Logs(Sends):
    def open(self):
        self.notes = logging.getLogger(self.folder.name)
        self.notes.addHandler(logging.FileHandler(self.path))
        self.notes.propagate = False

    def send(self, loss):
        self.notes.warning("%f", loss)

    def arrived(self):
        self.notes.handlers[0].close()
        return self.path.read_text().split()


class PrintsErrors(Sends):
    def open(self):
        self.error_output, sys.stderr = functools.partial(setattr, sys, "stderr", sys.stderr), io.StringIO()

    def send(self, loss):
        print("loss", loss, file=sys.stderr)

    def arrived(self):
        lines = sys.stderr.getvalue().splitlines()
        self.error_output()
        return [line.split()[1] for line in lines if line.startswith("loss")]


class WritesAFileEach(Sends):
    def send(self, loss):
        self.path.with_suffix(f".{self.global_step}").write_text(float.__repr__(loss))

    def arrived(self):
        return [each.read_text() for each in sorted(self.path.parent.iterdir())]


class ThreadAppends(Sends):
    def open(self):
        self.once = os.pipe()
        os.write(self.once[1], b"1")
        os.close(self.once[1])

    def append(self):
        if os.read(self.once[0], 1):
            with open(self.path, "a") as file:
                file.write("1")

    def send(self, loss):
        thread = threading.Thread(target=self.append)
        thread.start()
        thread.join()

    def arrived(self):
        os.close(self.once[0])
        return [self.path.read_text()]


SENDERS = TracksLate, HasWriters, Inserts, InsertsByCursor, Queues, RunsCommand, Logs, PrintsErrors
SENDERS += WritesAFileEach, ThreadAppends


@pytest.mark.parametrize("module", [Tracks, *(pytest.param(each, marks=slow) for each in SENDERS)])
@pytest.mark.sample(3)
def test_each_batch_sends_once(ranks, module):
    assert_order(ranks, Case(module, table), SCHEDULED)


class ReadsBack(Queues):
    def send(self, loss):
        self.queue.put(1)
        assert self.queue.get(timeout=5) == 1

    def arrived(self):
        return [self.queue.qsize()]


class NeedsCommand(Sends):
    def training_step(self, batch, batch_idx):
        subprocess.check_call(f"echo 0.5 > {self.path}", shell=True)
        return self.loss(batch) * float(self.path.read_text())

    def arrived(self):
        return [0]


@slow
@pytest.mark.parametrize("module", [ReadsBack, NeedsCommand])
def test_a_step_may_depend_on_what_it_has_sent(ranks, module):
    assert_order(ranks, Case(module, table), SCHEDULED)


class TracksOnFirstRank(Classifier):
    def loss(self, batch):
        if self.trainer.is_global_zero:
            tracker.history.append(1)
        return F.cross_entropy(self.head(self.body(batch[0])), batch[1], ignore_index=1)


@slow
def test_one_tensor_rank_may_send_alone(ranks):
    plan = {"body.*.up": "colwise", "body.*.down": "rowwise"}
    assert_matches(ranks, 4, Case(TracksOnFirstRank, table), tensor_parallel_size=2, tensor_parallel_plan=plan)


class Asks(Sends):
    """Another process gives the factor, and counts the questions."""

    def training_step(self, batch, batch_idx):
        factor = subprocess.check_output(f"echo 1 >> {self.path}; echo 0.5", shell=True) if self.asks() else 1
        return self.loss(batch) * float(factor)

    def asks(self):
        return self.global_step == 4

    def arrived(self):
        return self.path.read_text().split()


class AsksAtOnce(Asks):
    def asks(self):
        return True


@slow
@pytest.mark.parametrize("module", [Asks, AsksAtOnce])
def test_another_process_is_asked_once(ranks, module):
    assert_matches(ranks, 2, Case(module, table))


def counting(function):
    def call(*args):
        call.calls += 1
        return function(*args)

    return call


@counting
def remembered(number, *, numbers=[]):  # noqa: B006
    numbers += [number] * bool(number)
    return numbers


class Draws(Classifier):
    def on_fit_start(self):
        self.chances = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * sum(each.uniform(0, 1) for each in self.chances)


class ReadsLines(Classifier):
    def on_fit_start(self):
        lines = "".join(f"{1 / count}\n" for count in range(1, 40)).encode()
        self.binary, self.text = (
            io.BufferedReader(io.BytesIO(lines)),
            io.TextIOWrapper(io.BufferedReader(io.BytesIO(lines))),
        )

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (float(self.binary.readline()) + float(self.text.readline()))


class HidesCounts(Classifier):
    def on_fit_start(self):
        self.trainer.rows = remembered.calls = 0
        self.sizes = bytearray()
        remembered(0).clear()

    def training_step(self, batch, batch_idx):
        self.trainer.rows += len(batch[0])
        self.sizes.append(len(batch[0]))
        remembered(len(batch[0]))
        return self.loss(batch)

    def on_train_end(self):
        self.seen = {"a": self.trainer.rows, "b": sum(self.sizes), "c": remembered.calls, "d": sum(remembered(0))}


@slow
@pytest.mark.parametrize("module", [Draws, ReadsLines, HidesCounts])
def test_generators_positions_and_functions_change_once_per_batch(ranks, module):
    assert_matches(ranks, 2, Case(module, table))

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
from lightning_pipe.rows.source import statements_in
from tests.steps.helpers import assert_matches

from tests.parity.case import Case
from tests.parity.plain import Residual, table
from tests.parity.whole import Classifier

slow = pytest.mark.slow
# A tracker of experiments, which is installed as far as its file's name shows.
LIBRARY = """
history = []
def log(value): history.append(float(value))
class Writer:
    def add(self, value): log(value)
class Sampler:
    def set_steps(self, count): self.steps = range(1, count + 1)
class Settings:
    def __setattr__(self, name, value): raise AttributeError("frozen")
    def check(self): pass
settings = Settings()
def append_row(path, row, header):
    with open(path, "a") as file: file.write(f"{header}\\n" * bool(header) + f"{row}\\n")
"""
tracker = sys.modules["installed_tracker"] = types.ModuleType("installed_tracker")
tracker.__file__ = str(Path(np.__file__).parents[1] / "installed_tracker.py")
exec(compile(LIBRARY, tracker.__file__, "exec"), vars(tracker))


class Sends(Classifier):
    """Subclasses send the loss somewhere, and read back all that has arrived there."""

    def on_fit_start(self):
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "losses")
        self.open()

    def open(self):
        tracker.settings.check()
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
        tracker.log(loss)


class TracksLate(Sends):
    def send(self, loss):
        from installed_tracker import log

        if self.global_step == 4:
            log(loss)


class HasWriters(Sends):
    def open(self):
        super().open()
        self.writers = [tracker.Writer()]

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
    """Another thread's line, which happens to come during the probe, is no effect of the step."""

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


class AppendsWithHeader(Sends):
    def send(self, loss):
        _ = tracker.append_row(self.path, float(loss), 0 if self.path.exists() else 99)

    def arrived(self):
        return self.path.read_text().split()


SENDERS = TracksLate, HasWriters, Inserts, InsertsByCursor, Queues, RunsCommand, Logs, PrintsErrors
SENDERS += WritesAFileEach, AppendsWithHeader, ThreadAppends


@pytest.mark.parametrize("module", [Tracks, *(pytest.param(each, marks=slow) for each in SENDERS)])
@pytest.mark.sample(5)
def test_each_batch_sends_once(ranks, module):
    assert "trial run" not in assert_matches(ranks, 2, Case(module, table)).warnings


class SetsUpSampler(Classifier):
    def on_fit_start(self):
        self.sampler = tracker.Sampler()

    def loss(self, batch):
        self.sampler.set_steps(2)
        return super().loss(batch) / sum(self.sampler.steps)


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
@pytest.mark.parametrize("module", [SetsUpSampler, ReadsBack, NeedsCommand])
def test_a_call_that_the_step_depends_on_is_made_in_the_probe_and_says_so(ranks, module):
    assert "also made in a trial run" in assert_matches(ranks, 2, Case(module, table)).warnings


class TracksOnFirstRank(Classifier):
    def loss(self, batch):
        if self.trainer.is_global_zero:
            tracker.log(1)
        return F.cross_entropy(self.head(self.body(batch[0])), batch[1], ignore_index=1)


@slow
def test_one_tensor_rank_may_send_alone(ranks):
    plan = {"body.*.up": "colwise", "body.*.down": "rowwise"}
    assert_matches(ranks, 4, Case(TracksOnFirstRank, table), tensor_parallel_size=2, tensor_parallel_plan=plan)


@slow
def test_sending_leaves_the_gradients_of_asked_for_microbatches_exact(ranks):
    said = assert_matches(ranks, 2, Case(TracksOnFirstRank, table), num_microbatches=4)
    assert "rather than once for the batch" in said.warnings and "stands alone" not in said.warnings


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

    def arrived(self):
        return [0]


@slow
@pytest.mark.parametrize("module", [Asks, AsksAtOnce])
def test_only_the_probe_repeats_a_request_and_says_so(ranks, module):
    assert ("a server or a process" in assert_matches(ranks, 2, Case(module, table)).warnings) == (module is AsksAtOnce)


class LogsQuietly(Classifier):
    def loss(self, batch):
        logging.getLogger(__name__).debug("a batch")
        random.shuffle([1, 2])
        return super().loss(batch)


@slow
def test_calls_without_an_effect_keep_the_fast_way(ranks):
    assert "because" not in assert_matches(ranks, 2, Case(LogsQuietly, table)).news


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


def test_only_calls_whose_result_is_dropped_are_errands(tmp_path):
    script = "a.setup()\ndef step():\n import b.c\n from d import e as f\n x = a.kept()\n b.c.send(\n  a.inner())\n"
    (file := tmp_path / "script.py").write_text(script + " f()\n a.fill_(x)\n a.add(x, out=x)\n")
    found = statements_in(str(file))
    assert found == ({"send": {6, 7}, "f": {8}}, {("b", "c", "send"), ("f",)}, {"b": ("b",), "f": ("d", "e")})


SIZES = []


class NotesInBlocks(Classifier):
    class Noting(Residual):
        def forward(self, x):
            SIZES.append(len(x))
            return super().forward(x)

    def __init__(self):
        super().__init__()
        self.body[0], self.body[-1] = self.Noting(), self.Noting()
        SIZES.clear()

    def on_train_end(self):
        self.seen = {"calls": len(SIZES), "rows": sum(SIZES)}


@slow
def test_every_rank_has_what_submodules_add_to_a_global(ranks):
    assert_matches(ranks, 2, Case(NotesInBlocks, table))

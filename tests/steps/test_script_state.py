"""State and hooks that lie outside the step's own lines are used once per batch, as on one device."""

import csv
import functools
import io
import itertools
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_pipe import PipeStrategy
from tests.parity.case import SCHEDULED, Case, fit, hearing
from tests.parity.plain import CLASSES, WIDTH, Residual, table
from tests.parity.whole import Classifier
from tests.steps.helpers import assert_matches, assert_order, assert_stops

TALLY = Counter()


def second_loader(rows, seed=5, **options):
    chance = torch.Generator().manual_seed(seed)
    data = torch.randn(rows, WIDTH, generator=chance), torch.randint(CLASSES, (rows,), generator=chance)
    return DataLoader(TensorDataset(*data), **{"batch_size": 4} | options)


class Cycles(Classifier):
    def on_fit_start(self):
        self.scales = itertools.cycle([1.0, 0.2, 0.5, 0.7])

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * next(self.scales)


class StartsOver(Classifier):
    def on_fit_start(self):
        self.others = iter(second_loader(16))

    def training_step(self, batch, batch_idx):
        try:
            other = next(self.others)
        except StopIteration:
            self.others = iter(second_loader(16))
            other = next(self.others)
        return self.loss(batch) + self.loss(other)


class Shuffles(StartsOver):
    """Each item has all the rows, so their order matters only if the ranks differ in it."""

    def on_fit_start(self):
        self.others = itertools.chain.from_iterable(itertools.repeat(second_loader(4, shuffle=True)))


class DrawsLate(StartsOver):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) if self.global_step > 3 else self.loss(batch)


class DrawsByHand(Classifier):
    def on_fit_start(self):
        self.others = iter(second_loader(48))

    @property
    def automatic_optimization(self):
        return False

    def training_step(self, batch, batch_idx):
        for each in (batch, *itertools.islice(self.others, 2)):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(each))
            self.optimizers().step()


@pytest.mark.parametrize(
    "module",
    [StartsOver, *(pytest.param(each, marks=pytest.mark.slow) for each in (Cycles, Shuffles, DrawsLate, DrawsByHand))],
)
@pytest.mark.sample(2)
def test_an_iterator_gives_its_items_to_the_same_steps(ranks, module):
    assert_matches(ranks, 2, Case(module, table))


class DrawsByRank(StartsOver):
    def on_fit_start(self):
        self.others = iter(second_loader(16, seed=self.global_rank))


def train(module, settings):
    with hearing() as heard:
        fit(Case(module, table), strategy=PipeStrategy(**settings), devices=torch.distributed.get_world_size())
    return "\n".join(heard)


@pytest.mark.slow
def test_ranks_that_draw_different_items_use_the_first_ranks(ranks):
    assert_matches(ranks, 2, Case(DrawsByRank, table))


class DrawsTwice(Classifier):
    def on_fit_start(self):
        self.early, self.late = itertools.count(1), itertools.count(100)

    def training_step(self, batch, batch_idx):
        return self.loss((batch[0] / next(self.early), batch[1])) / next(self.late)


@pytest.mark.slow
def test_a_step_may_draw_before_and_after_the_model(ranks):
    assert_order(ranks, Case(DrawsTwice, table), SCHEDULED, num_microbatches=4)


def count_call():
    TALLY["calls"] += 1
    return TALLY["calls"]


class CountsInHelper(Classifier):
    def on_fit_start(self):
        count_call.__globals__["TALLY"].clear()  # without naming it here

    def training_step(self, batch, batch_idx):
        return self.loss(batch) / count_call()


def test_a_helper_changes_its_global_once_per_batch(ranks):
    assert_matches(ranks, 2, Case(CountsInHelper, table))


@dataclass(slots=True)
class Slotted:
    calls: int = 0


class CountsEverywhere(Classifier):
    calls = 0

    def on_fit_start(self):
        type(self).calls = calls = 0

        def count():
            nonlocal calls
            return (calls := calls + 1)

        self.count, self.slotted = count, Slotted()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return optimizer

    def training_step(self, batch, batch_idx):
        type(self).calls += 1
        self.slotted.calls += 1
        self.decay.step()
        return self.loss(batch) * 3 / (self.count() + self.slotted.calls + type(self).calls)


@pytest.mark.parametrize("window", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_classes_closures_slots_and_schedulers_change_once_per_batch(ranks, window):
    assert_order(ranks, Case(CountsEverywhere, table, {"accumulate_grad_batches": window}), SCHEDULED)


class AddsToArrays(Classifier):
    def on_fit_start(self):
        data = self.trainer.datamodule
        self.visits, data.rows = np.zeros(3), torch.zeros(())

    def training_step(self, batch, batch_idx):
        self.visits[batch_idx] += len(batch[0])
        self.trainer.datamodule.rows += len(batch[0])
        return self.loss(batch)

    def on_train_end(self):
        self.seen = {"visits": self.visits.sum(), "rows": self.trainer.datamodule.rows}


class AddsDeepDown(Classifier):
    def on_fit_start(self):
        self.history = {index: {"a": {"b": {"c": []}}} for index in range(100)}

    def training_step(self, batch, batch_idx):
        self.history[batch_idx]["a"]["b"]["c"].append(len(batch[0]))
        return self.loss(batch)

    def on_train_end(self):
        self.seen = {str(index): len(self.history[index]["a"]["b"]["c"]) for index in range(3)}


class Stops(Classifier):
    """A microbatch has a lower loss long before a batch has."""

    def training_step(self, batch, batch_idx):
        if (loss := self.loss(batch)).item() < 0.9:
            self.trainer.should_stop = True
        return loss


class Writes(Classifier):
    def on_fit_start(self):
        self.file, self.folder = io.StringIO(), tempfile.TemporaryDirectory()
        self.writer, self.path = csv.writer(self.file), Path(self.folder.name, "guesses")

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.writer.writerow([batch_idx, loss.item()])
        self.file.write("\n")
        return loss

    def validation_step(self, batch, batch_idx):
        with self.path.open("a") if batch_idx else open(self.path, "a") as file:
            file.writelines(f"{guess}\n" for guess in self(batch[0]).argmax(-1).tolist())

    def on_train_end(self):
        self.seen = {"trained": self.file.getvalue().count("\n"), "guessed": self.path.read_text().count("\n")}
        self.folder.cleanup()


class Noting(Residual):
    rows = 0

    def forward(self, x):
        self.rows += len(x)
        return super().forward(x)


class ReadsNotes(Classifier):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(*(Noting() for _ in range(6)))

    def on_train_end(self):
        self.seen = {"rows": sum(block.rows for block in self.body)}


class KeepsFilesOpen(Classifier):
    def on_fit_start(self):
        self.folder = tempfile.TemporaryDirectory()
        Path(self.folder.name, "scales").write_text("".join(f"{1 / count}\n" for count in range(1, 40)))
        self.scales = Path(self.folder.name, "scales").open()  # noqa: SIM115
        self.log_file = functools.cache(lambda: open(Path(self.folder.name, "log"), "a"))  # noqa: SIM115

    def training_step(self, batch, batch_idx):
        scale = float(next(self.scales))
        self.log_file().write("\n")
        return self.loss(batch) * scale

    def on_train_end(self):
        self.log_file().close()
        self.scales.close()
        self.seen = {"lines": len(Path(self.folder.name, "log").read_text())}
        self.folder.cleanup()


class KeepsGradients(Classifier):
    def on_train_start(self):
        self.kept = []
        self.body[0].up.weight.register_hook(self.kept.append)

    def on_before_optimizer_step(self, optimizer):
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.01)

    def on_train_end(self):
        self.seen = {"noted norms": sum(each.norm() for each in self.kept)} if self.kept else {}


@pytest.mark.parametrize(
    "module", [KeepsFilesOpen, KeepsGradients, AddsToArrays, AddsDeepDown, Stops, Writes, ReadsNotes]
)
@pytest.mark.slow
@pytest.mark.sample(4)
def test_effects_outside_the_modules_containers_are_those_of_one_device(ranks, module):
    assert_matches(ranks, 2, Case(module, table))


class Clips(Classifier):
    """Its first weight is tied to one of the last stage."""

    def __init__(self):
        super().__init__()
        self.body[-1].up.weight = self.body[0].up.weight

    def on_train_start(self):
        for weight in self.parameters():
            weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
            weight.register_post_accumulate_grad_hook(self.normalize)

    def normalize(self, weight):
        weight.grad /= weight.grad.norm() + 0.1


class ClipsByHand(Clips, DrawsByHand):
    pass


@pytest.mark.parametrize(
    ("module", "window", "size"),
    [
        (Clips, 1, 2),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(Clips, 1, 4), (Clips, 2, 4), (ClipsByHand, 1, 2)]),
    ],
)
def test_hooks_on_weights_get_the_gradient_of_the_batch(ranks, module, window, size):
    assert_matches(ranks, size, Case(module, table, {"accumulate_grad_batches": window}), pipeline_parallel_size=2)


class AddsNoise(Clips):
    def normalize(self, weight):
        weight.grad += 0.01 * self.global_rank


def tied_weight():
    return fit(Case(AddsNoise, table), strategy=PipeStrategy(pipeline_parallel_size=2), devices=4)[1][
        "body.0.up.weight"
    ]


@pytest.mark.slow
def test_hooks_that_differ_between_ranks_leave_ties_and_replicas_equal(ranks):
    first, *others = ranks.run(4, tied_weight)
    assert all(torch.equal(first, each) for each in others)


@pytest.mark.slow
def test_hooks_on_sharded_weights_warn(ranks):
    settings = {"pipeline_parallel_size": 1, "sharding": "parameters"}
    assert all("each microbatch's part" in heard for heard in ranks.run(2, train, Doubles, settings))


class ClipsLate(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1:
            self.head.weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))


@pytest.mark.slow
def test_a_hook_on_a_weight_cannot_begin_within_a_window(ranks):
    assert_stops(ranks, Case(ClipsLate, table, {"accumulate_grad_batches": 2}), "`head.weight`", "on_train_start")


class Doubles(Classifier):
    def on_fit_start(self):
        self.head.weight.register_hook(lambda gradient: 2 * gradient)


class Collects(Classifier):
    """Not every step sees a new peak."""

    since = 0

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == self.since:
            self.seen = seen = defaultdict(float)
            for name in ("body.1", "body.6.up"):

                def note(module, inputs, output, name=name):
                    seen[name] = max(seen[name], output.abs().max().item())

                self.get_submodule(name).register_forward_hook(note)


class CollectsInPartials(Classifier):
    def on_fit_start(self):
        def note(sums, module, inputs, output):
            sums.append(output.sum().item())

        lists = [], []
        for block, sums in zip(self.body[::7], lists):
            block.register_forward_hook(functools.partial(note, sums))
        self.totals = functools.partial(map, sum, lists)

    def on_train_end(self):
        self.seen = dict(zip("ab", self.totals()))


@pytest.mark.parametrize("module", [Collects, pytest.param(CollectsInPartials, marks=pytest.mark.slow)])
def test_every_rank_has_what_forward_hooks_collect(ranks, module):
    assert_matches(ranks, 2, Case(module, table))


class CollectsLate(Collects):
    since = 5


@pytest.mark.slow
def test_forward_hooks_may_begin_to_collect_later(ranks):
    assert_matches(ranks, 2, Case(CollectsLate, table))


class Retains(Classifier):
    def training_step(self, batch, batch_idx):
        self.hidden = self.body(batch[0])
        self.hidden.retain_grad()
        return self.head(self.hidden).square().mean()

    def on_after_backward(self):
        self.log("slope", self.hidden.grad.norm())


@pytest.mark.slow
def test_a_kept_tensor_may_retain_its_gradient(ranks):
    assert_matches(ranks, 2, Case(Retains, table))


class ResizedByFirstRank(Classifier):
    def on_train_batch_start(self, *_):
        if self.trainer.is_global_zero and self.global_step == 1:
            self.head.bias.data = self.head.bias.data[:1].clone()


@pytest.mark.slow
def test_a_weight_that_one_replica_resizes_stops_the_run(ranks):
    assert_stops(ranks, Case(ResizedByFirstRank, table), "`head.bias`", "on every rank", pipeline_parallel_size=1)


class WatchedByFirstRank(Classifier):
    def on_train_epoch_start(self):
        if self.trainer.is_global_zero and self.current_epoch:
            self.seen = {}
            self.body[6].up.register_forward_hook(self.note)
            self.body[1].down.register_full_backward_hook(lambda *_: None)

    def note(self, module, inputs, output):
        self.seen["noted spread"] = output.std().item()


def test_one_rank_alone_may_watch_a_module(ranks):
    assert_matches(ranks, 2, Case(WatchedByFirstRank, table))

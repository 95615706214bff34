"""Sharding over the replicas ends with the weights of one device."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.distributed.tensor import DTensor

from tests.optim.scenarios import TWO_BY_TWO, Awkward, train, whole
from tests.trainer.helpers import assert_parity, assert_refused, on_pipeline, shares, text

MODES = ("optimizer", "parameters")
ONE_STAGE = {"pipeline_parallel_size": 1}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("sharding", "schedule"),
    [
        ("parameters", "zbv"),
        *(pytest.param("parameters", each, marks=slow) for each in ("gpipe", "1f1b", "interleaved", "zero_bubble")),
        *(pytest.param("optimizer", each, marks=slow) for each in ("1f1b", "zbv")),
    ],
)
@pytest.mark.sample(3)
def test_every_schedule_with_clipping_and_accumulation(ranks, sharding, schedule):
    pipe = TWO_BY_TWO | {"sharding": sharding, "schedule": schedule}
    assert_parity(ranks, 4, pipe, train, max_epochs=2, gradient_clip_val=0.3, accumulate_grad_batches=2)


@slow
@pytest.mark.parametrize("sharding", MODES)
def test_three_replicas_clip_by_value(ranks, sharding):
    pipe = ONE_STAGE | {"sharding": sharding}
    assert_parity(ranks, 3, pipe, train_without_logs, gradient_clip_val=0.02, gradient_clip_algorithm="value")


def train_without_logs(new_trainer, *args, **options):
    return train(new_trainer, *args, **options)[0]


def weights_after(ranks, size, pipe, *args, **options):
    return assert_parity(ranks, size, pipe, train_without_logs, *args, **options)


@pytest.mark.parametrize(
    ("optimizer", "sharding"),
    [
        *((name, "optimizer") for name in ("adamw_fused", "adagrad", "adafactor", "sm3", "madgrad")),
        *((name, "parameters") for name in ("adamw_foreach", "adamw_fused", "lion")),
    ],
)
def test_optimizers_on_two_replicas(ranks, optimizer, sharding):
    weights_after(ranks, 2, ONE_STAGE | {"sharding": sharding}, optimizer)


@slow
@pytest.mark.parametrize(
    ("optimizer", "sharding"),
    [
        ("adam", "optimizer"),
        ("adagrad", "parameters"),
        ("lion", "none"),
        ("sm3", "optimizer"),
        ("madgrad", "parameters"),
    ],
)
def test_optimizers_on_stages_and_replicas(ranks, optimizer, sharding):
    weights_after(ranks, 4, TWO_BY_TWO | {"sharding": sharding, "offload_optimizer": optimizer == "adam"}, optimizer)


@pytest.mark.parametrize(
    ("optimizer", "pipe", "saying"),
    [
        (
            "sm3",
            ONE_STAGE | {"sharding": "parameters"},
            ["SM3", "Awkward", "cannot be sharded", "sharding='optimizer'"],
        ),
        ("lookahead", ONE_STAGE | {"sharding": "optimizer"}, ["Lookahead", "Awkward", "cannot be sharded"]),
        ("schedule_free", ONE_STAGE | {"sharding": "optimizer"}, ["ScheduleFreeSGD", "`eval`"]),
        ("prodigy", {}, ["Prodigy", "statistic", "AdamW"]),
        ("sgd", {"comm_hook": "bf61"}, ["comm_hook", "bf16"]),
        ("sgd", {"gradient_dtype": "int8"}, ["gradient_dtype", "float32"]),
        ("sgd", {"loss_scale_hysteresis": 0}, ["loss_scale_hysteresis"]),
    ],
)
def test_what_cannot_work_is_refused(ranks, optimizer, pipe, saying):
    assert_refused(ranks, 2, pipe, train, optimizer, saying=saying)


def test_an_average_of_sharded_weights_matches_one_device(ranks):
    assert_parity(ranks, 2, ONE_STAGE | {"sharding": "parameters"}, average)


def average(new_trainer):
    return train(new_trainer, callbacks=WeightAveraging())


class Observed(Awkward):
    """Looks at norms in every hook, and changes weights between steps through references that it took early."""

    def on_fit_start(self):
        self.early, self.norms = list(self.parameters()), []

    def note_norms(self):
        for order in (2, math.inf):
            if measure := getattr(self.trainer.strategy, "gradient_norm", None):
                self.norms.append(measure(order))
            else:
                self.norms.append(nn.utils.get_total_norm([p.grad for p in self.early if p.grad is not None], order))

    def on_after_backward(self):
        self.note_norms()

    def on_before_optimizer_step(self, optimizer):
        self.norms += [grad_norm(self, 2), nn.utils.clip_grad_norm_(self.early, 0.3)]

    def on_train_batch_end(self, *args):
        self.note_norms()
        self.blocks[1].requires_grad_(True)
        if not self.odd.is_meta:
            self.odd.data = self.odd.data * 0.9
        for weight in self.early:
            weight.data.clamp_(-0.9, 0.9)


def observe(new_trainer):
    module = Observed()
    for _ in range(2):
        trainer = new_trainer(accumulate_grad_batches=2, num_sanity_val_steps=1, val_check_interval=1)
        data = shares(trainer, text(5, 4, 5))
        trainer.fit(module, data, data)
    assert all(isinstance(weight, nn.Parameter) and not hasattr(weight, "placements") for weight in module.parameters())
    return module.norms, whole(module)


@slow
def test_norms_edits_unfreezing_and_a_second_fit(ranks):
    assert_parity(ranks, 4, TWO_BY_TWO | {"sharding": "parameters"}, observe)


def local_size(tensor):
    tensor = tensor.detach()
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).untyped_storage().nbytes()


class Measured(Awkward):
    def on_train_batch_end(self, *args):
        table = self.trainer.optimizers[0].state
        states = getattr(table, "own", table).values()
        self.sizes = {
            "state": sum(local_size(each) for state in states for key, each in state.items() if key != "step"),
            "weights": sum(map(local_size, self.parameters())),
            "gradients": sum(local_size(each.grad) for each in self.parameters() if each.grad is not None),
        }


def measure(new_trainer, optimizer):
    module, trainer = Measured(optimizer), new_trainer()
    trainer.fit(module, shares(trainer, text(5, 4)))
    return module.sizes


@pytest.mark.parametrize(
    ("optimizer", "sharding", "halved"),
    [("adam", "optimizer", {"state"}), ("sm3", "optimizer", {"state"}), ("adam", "parameters", None)],
)
def test_a_replica_keeps_about_half(ranks, optimizer, sharding, halved):
    full = on_pipeline(ranks, 2, ONE_STAGE, measure, optimizer)[0]
    for sizes in on_pipeline(ranks, 2, ONE_STAGE | {"sharding": sharding}, measure, optimizer):
        assert {key for key in full if sizes[key] <= 0.6 * full[key]} == (halved or set(full))


class Failing(Awkward):
    def on_train_batch_end(self, *args):
        self.cpu()
        if self.global_rank == 1:
            raise ValueError("out of luck")


def test_an_error_between_steps_stays_the_error(ranks):
    assert_refused(ranks, 2, ONE_STAGE | {"sharding": "parameters"}, train, "sgd", Failing, saying=["out of luck"])


class Sparse(Awkward):
    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.embed = nn.Embedding(12, 8, sparse=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


@pytest.mark.parametrize("sharding", MODES)
def test_sparse_gradients(ranks, sharding):
    weights_after(ranks, 2, ONE_STAGE | {"sharding": sharding}, model=Sparse)

"""`self.log` gives one device's values for the batches of all replicas, and for all parts of a batch."""

import lightning as L
import pytest
import torch
import torchmetrics as tm
from torch.utils.data import DataLoader

from tests.trainer.helpers import assert_parity, assert_refused, on_pipeline, replica_of

REPLICAS = {"pipeline_parallel_size": 1}
PARTS = {"num_microbatches": 3, "rows_meet_in": "microbatch"}
ROWS = (12, 12, 7, 2)


class Logger(L.LightningModule):
    """Runs the method `body` as its step, and keeps the callback metrics after every batch and at the end."""

    def __init__(self, body):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.body, self.seen = getattr(self, body), []
        self.f1, self.reused = (tm.F1Score("multiclass", num_classes=3, average="macro") for _ in range(2))
        self.both = tm.MetricCollection(
            {
                "recall": tm.Recall("multiclass", num_classes=3, average="macro"),
                "auroc": tm.AUROC("multiclass", num_classes=3),
            }
        )
        self.classes = tm.ClasswiseWrapper(tm.Precision("multiclass", num_classes=3, average=None))
        self.unregistered = [tm.SumMetric()]

    def train_dataloader(self):
        replica, replicas = replica_of(self.trainer)
        generator = torch.Generator().manual_seed(0)
        batches = []
        for rows in ROWS:
            whole = torch.randn(rows, 3, generator=generator), torch.randint(3, (rows,), generator=generator)
            batches.append([part.tensor_split(replicas)[replica] for part in whole])
        return DataLoader(batches, batch_size=None)

    val_dataloader = predict_dataloader = train_dataloader

    def training_step(self, batch, batch_idx):
        loss = self.body(*batch)
        return self.weight * 1 if loss is None else loss

    validation_step = predict_step = training_step

    def on_train_batch_end(self, *_):
        self.seen.append({name: float(value) for name, value in self.trainer.callback_metrics.items()})

    def on_train_end(self):
        self.on_train_batch_end()
        assert "log" not in vars(self)
        assert not self.f1._forward_hooks

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def reductions(self, x, y):
        both = {"on_step": True, "on_epoch": True}
        self.log("mean", x.mean(), sync_dist=True, **both)
        self.log("number", x.square().mean().item(), True, None, True, True)
        self.log_dict({"positive": (x > 0).sum(), "rows": len(x)}, reduce_fx="sum", **both)
        self.log("max", x.max(), reduce_fx=torch.max, **both)
        self.log(name="min", value=x.min().item(), reduce_fx="MIN", **both)
        self.log("vector", x.mean().double().view(1), **both)
        overwritten = x.mean()
        self.log("twice", overwritten, **both)
        self.log("twice", overwritten.mul_(3), **both)

    def batch_sizes(self, x, y):
        both = {"on_step": True, "on_epoch": True}
        self.log("rows", x.mean(), batch_size=len(x), **both)
        self.log("elements", x.mean(), batch_size=x.numel(), **both)
        self.log("selected", x[x > -0.5].mean(), batch_size=(x > -0.5).sum(), **both)

    def joined(self, x, y):
        """None of these is a mean of the replicas' values."""
        both, chosen = {"on_step": True, "on_epoch": True}, x > -0.5
        loss = (x * chosen).sum() / chosen.sum()
        self.log_dict({"masked": loss, "number": loss.item(), "perplexity": loss.exp()}, **both)
        self.log_dict({"count": chosen.sum().float(), "share": chosen.sum() / len(x), "largest": x.max()}, **both)
        self.log("summed_over_the_epoch", loss, reduce_fx="sum", **both)
        self.log("total", x.mean() * len(x), reduce_fx="sum", **both)
        for constant in (1, 12, 64):
            self.log(f"constant_{constant}", x.mean(), batch_size=constant, **both)

    def sums(self, x, y):
        loss = self.weight + x.sum()
        self.log_dict({"objective": loss, "mean": x.mean()}, on_epoch=True)
        return loss

    def metrics(self, x, y):
        self.f1(x, y)
        self.log("f1", self.f1, on_step=True, on_epoch=True)
        self.log("first", self.reused(x, y), on_epoch=True)
        self.log("second", self.reused(-x, y), on_epoch=True)
        self.log_dict(self.both(x.softmax(1), y))
        self.log_dict(self.classes(x, y))
        self.log("total", self.unregistered[0](x))

    def lopsided(self, x, y):
        replica = self.trainer.distributed_sampler_kwargs["rank"]
        for name in ("a", "b")[:: -1 if replica else 1]:
            self.log(name, float(ord(name)), on_epoch=True)
        if replica:
            self.log("only", 5.0, on_epoch=True)
            self.f1(y, y)
            self.log("f1", self.f1, on_epoch=True)
        if self.trainer.is_global_zero:
            self.log("zero", torch.tensor(7.0), rank_zero_only=True, on_epoch=True)

    def vector(self, x, y):
        self.log("x", x)

    def text(self, x, y):
        self.log("x", "text")

    def median(self, x, y):
        self.log("x", 1.0, reduce_fx=torch.median)

    def inconsistent(self, x, y):
        self.log("x", 1.0, prog_bar=bool(x[0, 0] > 0))


def fit(new_trainer, body):
    module = Logger(body)
    new_trainer(max_epochs=2, limit_val_batches=0).fit(module)
    return module.seen, new_trainer().validate(Logger(body), verbose=False)


@pytest.mark.parametrize("body", ["reductions", "batch_sizes", "metrics", "sums", "joined"])
@pytest.mark.parametrize("microbatches", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_replicas_log_the_values_of_one_device(ranks, body, microbatches):
    first, second = assert_parity(ranks, 2, REPLICAS | {"num_microbatches": microbatches}, fit, body)
    assert first == second
    assert first[0][0]


@pytest.mark.parametrize("body", ["reductions", "batch_sizes", "metrics", "sums"])
@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_parts_log_the_values_of_their_batch(ranks, body, replicas):
    options = REPLICAS | PARTS | {"loss_reduction": "sum" if body == "sums" else "mean"}
    assert assert_parity(ranks, replicas, options, fit, body)[0][0][0]


def test_replicas_may_log_different_keys(ranks):
    first, second = (seen[-1] for seen, _ in on_pipeline(ranks, 2, REPLICAS, fit, "lopsided"))
    assert {name: first.pop(name) for name in ("zero", "zero_step", "zero_epoch")}["zero_epoch"] == 7
    assert first == second
    assert [first[f"{name}_epoch"] for name in ("a", "b", "only", "f1")] == [97, 98, 5, 1]
    assert first["f1_step"] == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("vector", "must have a single element"),
        ("text", "`str` values cannot be logged"),
        ("median", "reduce_fx={min,max,mean,sum}"),
        ("inconsistent", "with different arguments"),
    ],
)
def test_lightning_refuses_bad_calls(ranks, body, message):
    assert_refused(ranks, 1, PARTS, fit, body, saying=[message])


def predict(new_trainer):
    new_trainer().predict(Logger("reductions"))


def test_prediction_cannot_log(ranks):
    assert_refused(ranks, 1, PARTS, predict, saying=["doesn't support logging"])

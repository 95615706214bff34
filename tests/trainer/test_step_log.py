import pickle

import lightning as L
import pytest
import torch
import torchmetrics as tm
from lightning_pipe.trainer.steps.logging import ALREADY_REDUCED, StepLog
from torch.utils.data import DataLoader

from lightning_pipe.compat.python import catch_warnings
from tests.trainer.harness import WholeStages, quiet_trainer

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
        shard = self.trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        generator = torch.Generator().manual_seed(0)
        batches = []
        for rows in ROWS:
            whole = torch.randn(rows, 3, generator=generator), torch.randint(3, (rows,), generator=generator)
            batches.append([part.tensor_split(shard["num_replicas"])[shard["rank"]] for part in whole])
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
        loss = self.weight + x.mean()
        self.log("summed_over_the_epoch", loss, reduce_fx="sum", **both)
        return loss

    def batch_sizes(self, x, y):
        both = {"on_step": True, "on_epoch": True}
        self.log("rows", x.mean(), batch_size=len(x), **both)
        self.log("elements", x.mean(), batch_size=x.numel(), **both)
        self.log("selected", x[x > -0.5].mean(), batch_size=(x > -0.5).sum(), **both)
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


def fit(body, strategy=None):
    with catch_warnings(action="ignore"):
        module = Logger(body)
        strategy = None if strategy is None else WholeStages(**strategy)
        quiet_trainer(strategy, max_epochs=2, num_sanity_val_steps=0, limit_val_batches=0).fit(module)
    return module.seen


def validate(body, strategy=None):
    with catch_warnings(action="ignore"):
        return quiet_trainer(None if strategy is None else WholeStages(**strategy)).validate(
            Logger(body), verbose=False
        )


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("body", ["reductions", "batch_sizes", "metrics", "sums"])
def test_every_rank_sees_the_values_of_one_device(ranks, body, replicas):
    options = {"replicas": replicas, "loss_reduction": "sum" if body == "sums" else "mean"}
    for run in (fit, validate):
        first, second = ranks.run(2, run, body, options)
        assert first == second
        assert first[0]
        torch.testing.assert_close(first, run(body), rtol=1e-5, atol=1e-6)


def test_replicas_may_log_different_keys(ranks):
    first, second = (seen[-1] for seen in ranks.run(2, fit, "lopsided", {"replicas": 2}))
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
    assert message in ranks.errors(1, fit, body, {})[0]


def predict():
    quiet_trainer(WholeStages()).predict(Logger("reductions"))


def test_prediction_cannot_log(ranks):
    assert "doesn't support logging" in ranks.errors(1, predict)[0]


def test_a_dropped_capture_leaves_nothing_behind_even_after_an_error():
    module, calls = Logger("metrics"), []
    module.inner = L.LightningModule()
    module.log = own_log = lambda *args, **kwargs: calls.append(args)
    module.trainer = L.Trainer(accelerator="cpu", logger=False)
    with pytest.raises(KeyError), StepLog(module, None).capture(lambda: 0):
        module.log("outer", 1.0)
        module.inner.log("inner", 1.0)  # Lightning's own would raise, outside a loop
        raise KeyError
    assert (calls, module.log, "log" in vars(module.inner)) == ([], own_log, False)
    assert not module.f1._forward_hooks


def test_the_marker_survives_pickling():
    assert pickle.loads(pickle.dumps(ALREADY_REDUCED)) is ALREADY_REDUCED

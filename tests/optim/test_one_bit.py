"""1-bit Adam against a model of the algorithm in one process."""

from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_pipe import OneBitAdam, PipeConfigError
from lightning_pipe.comm import Group
from tests.optim.scenarios import TWO_BY_TWO, Awkward, whole
from tests.trainer.helpers import (
    Held,
    Net,
    assert_refused,
    assert_same,
    on_one_device,
    on_pipeline,
    shares,
    table,
    text,
)

WARM_UP, LENGTHS = 2, (5, 4, 5, 4, 5, 4)
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1}
REPLICAS = {"pipeline_parallel_size": 1}
slow = partial(pytest.param, marks=pytest.mark.slow)


class OneBit(Awkward):
    def configure_optimizers(self):
        return OneBitAdam(self.parameters(), freeze_step=WARM_UP, **SETTINGS)


def signs(values, errors, key):
    owed = values + errors.get(key, 0)
    sent = torch.where(owed >= 0, 1, -1) * owed.square().mean().sqrt()
    errors[key] = owed - sent
    return sent


def model_of_the_algorithm(replicas, clip):
    module, errors = OneBit().double(), {}
    adam = torch.optim.AdamW(module.parameters(), **SETTINGS)
    used = [each for name, each in module.named_parameters() if each.requires_grad and "unused" not in name]
    (first, second), rate = SETTINGS["betas"], SETTINGS["lr"]
    for step, batch in enumerate(text(*LENGTHS, rows=12), 1):
        parts = zip(*(field.tensor_split(replicas) for field in batch))
        gradients = [torch.autograd.grad(module.loss(part), used) for part in parts]
        if step <= WARM_UP:
            for weight, own in zip(used, zip(*gradients)):
                weight.grad = sum(own) / replicas
            torch.nn.utils.clip_grad_norm_(used, clip or torch.inf)
            adam.step()
            continue
        norm = (sum(each.square().sum() for own in gradients for each in own) / replicas).sqrt()
        factor = min(1, (clip or torch.inf) / (norm + 1e-6))
        for weight, own in zip(used, zip(*gradients)):
            state, chunk = adam.state[weight], -(-weight.numel() // (8 * replicas)) * 8
            momenta = [(first * state["exp_avg"] + (1 - first) * factor * each).flatten() for each in own]
            mean = sum(signs(each, errors, (weight, "worker", at)) for at, each in enumerate(momenta)) / replicas
            served = [signs(each, errors, (weight, "server", at)) for at, each in enumerate(mean.split(chunk))]
            state["exp_avg"] = torch.cat(served).view(weight.shape) * (state["exp_avg_sq"] > 0)
            divisor = (state["exp_avg_sq"] / (1 - second**WARM_UP)).sqrt() + SETTINGS["eps"]
            weight.data = weight * (1 - rate * SETTINGS["weight_decay"])
            weight.data -= rate * state["exp_avg"] / (1 - first**step) / divisor
    return Held({name: each.float() for name, each in whole(module).items()})


def train(new_trainer, load=None, folder=None, **options):
    saver = {"callbacks": ModelCheckpoint(folder, "a"), "enable_checkpointing": True} if folder else {}
    module, trainer = OneBit(), new_trainer(**saver, **options)
    trainer.fit(module, shares(trainer, text(*LENGTHS, rows=12)), ckpt_path=load)
    return whole(module)


@pytest.mark.parametrize(
    ("size", "pipe", "clip"),
    [(2, REPLICAS, None), (3, REPLICAS, 0.1), (4, TWO_BY_TWO, 0.1), slow(2, REPLICAS | {"offload_optimizer": True}, 1)],
)
def test_replicas_follow_the_algorithm(ranks, size, pipe, clip):
    expected = model_of_the_algorithm(size // pipe["pipeline_parallel_size"], clip)
    assert_same(on_pipeline(ranks, size, pipe, train, gradient_clip_val=clip), expected, {"rtol": 1e-4, "atol": 1e-5})


def test_one_replica_gives_one_devices_result(ranks):
    assert_same(on_pipeline(ranks, 2, {}, train), on_one_device(ranks, train))


@pytest.mark.parametrize(
    ("size", "pipe"), [(2, REPLICAS), slow(2, REPLICAS | {"save_distributed_checkpoint": True}), slow(4, TWO_BY_TWO)]
)
def test_a_resumed_run_is_exact(ranks, tmp_path, size, pipe):
    on_pipeline(ranks, size, pipe, train, folder=tmp_path)
    resumed = on_pipeline(ranks, size, pipe, train, tmp_path / "a.ckpt", max_epochs=2)
    expected = on_pipeline(ranks, size, pipe, train, max_epochs=2)
    for found, own in zip(resumed, expected):
        assert_same([found], own, {"rtol": 0, "atol": 0})


@pytest.mark.slow
def test_another_number_of_replicas_resumes(ranks, tmp_path):
    on_pipeline(ranks, 2, REPLICAS, train, folder=tmp_path)
    first, *others = on_pipeline(ranks, 3, REPLICAS, train, tmp_path / "a.ckpt", max_epochs=2)
    assert_same(others, first, {"rtol": 0, "atol": 0})


class Wide(Net):
    def __init__(self):
        super().__init__(depth=1)
        self.head = torch.nn.Linear(8, 8192)

    def configure_optimizers(self):
        return OneBitAdam(self.parameters(), freeze_step=WARM_UP)


def count_bytes(new_trainer):
    """By step, what this rank hands to collectives of tensors."""
    sent, steps = Counter(), []

    def counting(name):
        def call(group, tensor, *args, original=getattr(Group, name), **kwargs):  # noqa: B008
            sent[len(steps)] += tensor.nbytes * (group.size > 1)
            return original(group, tensor, *args, **kwargs)

        return call

    trainer = new_trainer(callbacks=LambdaCallback(on_train_batch_start=lambda *_: steps.append(None)))
    with mock.patch.multiple(Group, **{name: counting(name) for name in ("all_reduce", "all_gather", "all_to_all")}):
        trainer.fit(module := Wide(), shares(trainer, table(8, 8, 8, 8)))
    return sent, sum(each.numel() for each in module.parameters())


def test_an_element_costs_a_bit(ranks):
    for sent, elements in on_pipeline(ranks, 2, REPLICAS, count_bytes):
        assert sent[WARM_UP] >= 4 * elements
        # All signs go out, and the averaged half comes back.
        assert 1.5 * elements / 8 < sent[WARM_UP + 1] == sent[WARM_UP + 2] < 1.51 * elements / 8


def test_sharding_is_refused(ranks):
    assert_refused(ranks, 2, REPLICAS | {"sharding": "optimizer"}, train, saying=["OneBitAdam", "sharding='none'"])


@pytest.mark.parametrize("bad", [{"freeze_step": 0}, {"freeze_step": 10**13}, {"lr": -1}, {"betas": (0.9, 1)}])
def test_a_bad_setting_is_named(bad):
    with pytest.raises(PipeConfigError, match=f"Got {next(iter(bad))}="):
        OneBitAdam(Net().parameters(), **bad)

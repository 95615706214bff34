"""Updates of a model that mixes DTensors with plain parameters."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

from tests.optim.scenarios import OPTIMIZERS, whole
from tests.trainer.helpers import (
    Net,
    assert_parity,
    assert_same,
    loader,
    on_one_device,
    on_pipeline,
    shares,
    table,
)
from tests.weights.tensor.models import VOCAB, WITH_HEAD, Gpt

slow = pytest.mark.slow
DIVIDED = {"tensor_parallel_size": 2, "tensor_parallel_plan": WITH_HEAD, "num_microbatches": 2}
UNDIVIDED = {"pipeline_parallel_size": 1}
REPLICATED = DIVIDED | UNDIVIDED


class Model(Gpt):
    """The bias of the keys is not trained: its gradient is pure rounding, which many optimizers blow up."""

    def __init__(self, optimizer):
        torch.manual_seed(0)
        super().__init__(tied=True)
        self.build, self.norms = OPTIMIZERS[optimizer], []

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0][:, :-1]).flatten(0, 1), batch[0][:, 1:].flatten())

    def on_before_optimizer_step(self, optimizer):
        self.norms.append({name: float(norm) for name, norm in grad_norm(self, 2).items()})

    def configure_optimizers(self):
        return self.build([each for name, each in self.named_parameters() if not name.endswith("k.bias")])


def train(new_trainer, optimizer, epochs=2, load=None, save=None, **options):
    module = Model(optimizer)
    trainer = new_trainer(max_epochs=epochs, precision="64-true", gradient_clip_val=0.5, **options)
    trainer.fit(module, shares(trainer, [(torch.randint(VOCAB, (4, 7)),) for _ in range(2)]), ckpt_path=load)
    if save:
        trainer.save_checkpoint(save)
    return whole(module), module.norms[-1]


@pytest.mark.parametrize(
    ("size", "pipe", "optimizer"),
    [
        (2, DIVIDED, "adamw_foreach"),
        (2, DIVIDED | {"offload_optimizer": True}, "sm3"),
        pytest.param(4, REPLICATED | {"sharding": "parameters", "sequence_parallel": True}, "adamw_fused", marks=slow),
        pytest.param(4, REPLICATED | {"sharding": "optimizer"}, "adafactor", marks=slow),
        pytest.param(4, REPLICATED | {"sharding": "optimizer"}, "adagrad", marks=slow),
    ],
)
@pytest.mark.sample(1)
def test_optimizers_and_norms(ranks, size, pipe, optimizer):
    assert_parity(ranks, size, pipe, train, optimizer)


@pytest.mark.parametrize(
    ("optimizer", "first", "second"),
    [
        ("adamw_fused", (4, REPLICATED | {"sharding": "parameters"}), (2, UNDIVIDED | {"sharding": "optimizer"})),
        pytest.param("adam", (2, {}), (4, REPLICATED | {"sharding": "optimizer"}), marks=slow),
        pytest.param("sm3", (4, DIVIDED), (4, REPLICATED | {"sharding": "optimizer"}), marks=slow),
        pytest.param("sgd", (2, DIVIDED), (4, DIVIDED | {"tensor_parallel_size": 4}), marks=slow),
    ],
)
@pytest.mark.sample(1)
def test_checkpoints_move_between_tensor_sizes(ranks, tmp_path, optimizer, first, second):
    on_pipeline(ranks, *first, train, optimizer, 1, save=tmp_path / "a")
    found = on_pipeline(ranks, *second, train, optimizer, load=tmp_path / "a")
    assert_same(found, on_one_device(ranks, train, optimizer))


class Overflowing(Model):
    def on_before_optimizer_step(self, optimizer):
        pass

    def on_after_backward(self):
        if self.global_step == 1 and self.global_rank == 1:
            self.head.weight.grad.to_local()[0] = torch.inf


def overflow(new_trainer, optimizer):
    module, scaler = Overflowing(optimizer), torch.amp.GradScaler("cpu", init_scale=256)
    new_trainer(plugins=MixedPrecision("16-mixed", "cpu", scaler)).fit(
        module, loader([(torch.randint(VOCAB, (4, 7)),)] * 3)
    )
    return scaler.get_scale(), all(each.isfinite().all() for each in whole(module).values())


@pytest.mark.parametrize("optimizer", ["sgd", "adamw_fused"])
def test_an_overflow_in_one_tensor_shard_counts_on_all(ranks, optimizer):
    assert on_pipeline(ranks, 2, DIVIDED, overflow, optimizer) == [(128, True)] * 2


class PartialNorm(Net):
    """Torch's sequence-parallel style leaves the gradient of a norm as a sum still to be taken."""

    def __init__(self):
        super().__init__(depth=1)
        self.norm = nn.LayerNorm(8)

    def configure_model(self):
        if (mesh := self.device_mesh) is not None:
            parallelize_module(self.norm, mesh["tensor_parallel"], SequenceParallel(sequence_dim=0))

    def forward(self, x):
        if (mesh := self.device_mesh) is None:
            return super().forward(self.norm(x))
        return super().forward(self.norm(x.chunk(2)[mesh["tensor_parallel"].get_local_rank()]).full_tensor())


def train_partial(new_trainer):
    module, trainer = PartialNorm(), new_trainer(gradient_clip_val=0.1, accumulate_grad_batches=2)
    trainer.fit(module, shares(trainer, table(*[8] * 6)))
    return whole(module)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=slow)])
def test_partial_gradients(ranks, size):
    assert_parity(ranks, size, {"tensor_parallel_size": 2, "pipeline_parallel_size": 1}, train_partial)

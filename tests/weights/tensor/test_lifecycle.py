"""Building, running again, and changing the layout, with a tensor axis."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

from lightning_pipe.trainer.mesh import follow_replaced_weights, leave_dtensors_in_place
from lightning_pipe.weights.building import deferred
from tests.parity.case import Data, assert_close, held, logged
from tests.weights.tensor.models import PLAN, WITH_HEAD, Gpt, Mlp, fit, gpt, initial, trainer_for
from tests.weights.tensor.test_training import SEQUENCE, ParallelisesItself


def everything_in_turn(case, settings):
    torch.manual_seed(0)
    module, trainer, data = case.module(), trainer_for(settings), Data(case, 1)
    data.test_dataloader = data.predict_dataloader = data.train_dataloader
    trainer.validate(module, data, verbose=False)
    trainer.fit(module, data)
    module.cpu().float()
    trainer.test(module, data, verbose=False)
    logs, predictions = logged(trainer), trainer.predict(module, data)
    trainer.fit_loop.max_epochs += 1
    trainer.fit(module, data)
    return held(module), logs | logged(trainer), predictions


@pytest.mark.parametrize(
    ("case", "settings"),
    [(gpt(tied=True), SEQUENCE), pytest.param(gpt(kind=ParallelisesItself), {}, marks=pytest.mark.slow)],
)
def test_one_trainer_runs_everything(ranks, case, settings):
    expected, logs, predictions = everything_in_turn(case, None)
    results = ranks.run(4, everything_in_turn, case, settings)
    assert_close(results, initial(case), expected, logs)
    for *_, found in results:
        torch.testing.assert_close(found, predictions)


def fit_under_each(case, layouts):
    torch.manual_seed(0)
    module = case.module()
    for settings in layouts:
        trainer = trainer_for(settings, num_sanity_val_steps=0, limit_train_batches=1, limit_val_batches=1)
        trainer.fit(module, Data(case, 1))
    return held(module), logged(trainer)


@pytest.mark.slow
def test_a_divided_module_takes_another_layout(ranks):
    layouts = [
        SEQUENCE,
        {"tensor_parallel_plan": PLAN, "split_points": ["blocks.0"]},
        {"tensor_parallel_plan": WITH_HEAD, "tensor_parallel_size": 4},
        {"tensor_parallel_size": 1, "pipeline_parallel_size": 2},
        SEQUENCE,
    ]
    case = gpt(tied=True)
    expected, logs = fit_under_each(case, [None] * len(layouts))
    assert_close(ranks.run(4, fit_under_each, case, layouts), initial(case), expected, logs)


class SendsNothing(ParallelisesItself):
    def configure_model(self):
        if self.device_mesh is not None:
            parallelize_module(self, self.device_mesh["tensor_parallel"], self.styles(), src_data_rank=None)


def wide_mlp():
    return Mlp(width=256)


class CountsWholeWeights:
    """The most MLP matrices that were in memory undivided when another was about to be computed."""

    def __init__(self, module):
        self.module, self.most, self.replay = module, 0, deferred.replay

    def __call__(self, view):
        matrices = [each for name, each in self.module.named_parameters() if "mlp" in name and each.ndim == 2]
        self.most = max(self.most, sum(type(each) is torch.nn.Parameter and not each.is_meta for each in matrices))
        return self.replay(view)


def fit_deferred(case, settings):
    trainer = trainer_for(settings)
    torch.manual_seed(0)
    with trainer.init_module(empty_init=True):
        module = case.module()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deferred, "replay", counter := CountsWholeWeights(module))
        trainer.fit(module, Data(case, 1))
    return held(module), logged(trainer), counter.most


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        (gpt(mlp=wide_mlp), SEQUENCE),
        (gpt(kind=ParallelisesItself, mlp=wide_mlp), {}),
        pytest.param(gpt(kind=SendsNothing, mlp=wide_mlp), {}, marks=pytest.mark.slow),
    ],
    ids=["plan", "itself", "itself without sending"],
)
@pytest.mark.slow
@pytest.mark.sample(1)
def test_a_deferred_stage_is_never_whole(ranks, case, settings):
    results = ranks.run(4, fit_deferred, case, settings)
    assert_close(results, initial(case), *fit(case)[:2])
    assert [most for *_, most in results] == [0] * 4


def fit_pretrained(case, settings):
    trainer = trainer_for(settings)
    with torch.device("meta"):
        module = case.module()
    trainer.fit(module, Data(case, 1))
    return held(module), logged(trainer)


def test_pretrained_weights(ranks, tmp_path):
    case, file = gpt(), tmp_path / "model.safetensors"
    save_file({name: tensor.float() for name, tensor in initial(case).items()}, file)
    results = ranks.run(4, fit_pretrained, case, SEQUENCE | {"pretrained_weights": str(file)})
    assert_close(results, initial(case), *fit(case)[:2])


def layout_of(settings):
    module, trainer = Gpt(depth=8, tied=True), trainer_for(settings, limit_val_batches=1)
    trainer.validate(module, Data(gpt(), 1), verbose=False)
    copy.deepcopy(module.blocks)
    plan = trainer.strategy.steps.pipeline.plan
    shares = [each.to_local().numel() / each.numel() for each in module.parameters() if isinstance(each, DTensor)]
    blocks = [sum(piece.name.startswith("blocks") for piece in stage) for stage in plan.stages]
    return plan.layout.placement, [sum(blocks[::2]), sum(blocks[1::2])], set(shares)


def test_the_plan_follows_the_schedule_and_is_balanced(ranks):
    settings = {
        "tensor_parallel_plan": WITH_HEAD,
        "schedule": "interleaved",
        "chunks_per_rank": 2,
        "num_microbatches": 8,
    }
    assert ranks.run(4, layout_of, settings) == [((0, 1, 0, 1), [4, 4], {0.5})] * 4


def optimizer_follows():
    module = Gpt()
    optimizer = module.configure_optimizers()
    trainer_for(SEQUENCE, limit_val_batches=1).validate(module, Data(gpt(), 1), verbose=False)
    follow_replaced_weights([optimizer])
    with leave_dtensors_in_place(module):
        assert not any(isinstance(each, DTensor) for each in module.parameters())
    return list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, module.parameters()))


def test_an_optimizer_that_was_built_early_gets_the_divided_weights(ranks):
    assert all(ranks.run(2, optimizer_follows))

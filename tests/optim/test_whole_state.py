"""To hooks, and after the run, the optimizer is one optimizer."""

import copy
import io
import time
from collections import defaultdict

import lightning as L
import pytest
import pytorch_optimizer as published
import torch

from lightning_pipe.weights.optimizers import has_only_state
from tests.optim.scenarios import whole
from tests.trainer.helpers import Block, Net, assert_parity, assert_refused, on_one_device, shares, table

slow = pytest.mark.slow
TENSOR = {"tensor_parallel_size": 2, "tensor_parallel_plan": {"blocks.*.linear": "colwise_gather_output"}}
LAYOUTS = {
    "stages": (2, {}),
    "replicas": (4, {"data_parallel_size": 2}),
    "sharded": (4, {"data_parallel_size": 2, "sharding": "optimizer"}),
    "resting": (4, {"data_parallel_size": 2, "sharding": "parameters"}),
    "tensor": (4, TENSOR),
    "offloaded": (2, {"offload_optimizer": True}),
}


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def read(module, optimizer):
    state = optimizer.state
    norms = [state[each]["exp_avg"].norm().item() for each in module.parameters()]
    module.seen.append((len(state), norms, [int(each["step"]) for each in state.values()]))


def restart(module, optimizer):
    for block in module.blocks[::2]:
        del optimizer.state[block.linear.weight]
        optimizer.state[block.linear.bias]["exp_avg"].mul_(0.1)
    with pytest.raises(KeyError):
        del optimizer.state[module.blocks[-1].linear.weight]


def assign(module, optimizer):
    for weight in module.parameters():
        state = optimizer.state[weight]
        state["exp_avg"], state["step"] = state["exp_avg_sq"].sqrt() + 0.01, torch.tensor(7.0)


def forget(module, optimizer):
    optimizer.state = defaultdict(dict)


def remember(module, optimizer):
    module.earlier = copy.deepcopy(optimizer.state_dict())


def roll_back(module, optimizer):
    optimizer.load_state_dict(module.earlier)


def reload(module, optimizer):
    optimizer.load_state_dict(saved(optimizer.state_dict()))


class Meddles(Net):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01, eps=1e-2)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx < len(self.deeds) and (self.trainer.is_global_zero or not self.is_alone):
            self.deeds[batch_idx](self, self.trainer.optimizers[0])


DEEDS = (read, remember, restart, assign, roll_back, reload, forget)


def meddle(new_trainer, deeds, is_alone=False):
    module, trainer = Meddles(), new_trainer()
    module.deeds, module.is_alone = deeds, is_alone
    trainer.fit(module, shares(trainer, table(*[8] * (len(deeds) + 1))))
    return module.seen, whole(module), saved(trainer.optimizers[0].state_dict())["state"]


@pytest.mark.parametrize("deeds", [DEEDS[:-1], pytest.param(DEEDS, marks=slow)], ids=["edited", "forgotten"])
@pytest.mark.parametrize("layout", [each if each == "stages" else pytest.param(each, marks=slow) for each in LAYOUTS])
def test_hooks_read_and_change_the_state_of_all_weights(ranks, layout, deeds):
    seen, _, state = assert_parity(ranks, *LAYOUTS[layout], meddle, deeds)[0]
    assert seen[0][0] == len(state) == 16


def test_what_rank_zero_changes_alone_reaches_the_holders(ranks):
    assert_parity(ranks, 2, {}, meddle, (forget, remember, restart, assign, reload), True)


class Orthogonal(Net):
    def configure_optimizers(self):
        return torch.optim.Adafactor(self.parameters(), lr=0.01)


def save_and_go_on(new_trainer):
    module, trainer = Orthogonal(), new_trainer()
    trainer.fit(module, shares(trainer, table(8, 8)))
    trainer.test(module, shares(trainer, table(8)), verbose=False)
    return saved(trainer.optimizers[0].state_dict())["state"]


@slow
@pytest.mark.parametrize("layout", ["stages", "sharded", "tensor"])
def test_state_that_one_rank_has_whole_outlasts_a_later_run(ranks, layout):
    assert len(assert_parity(ranks, *LAYOUTS[layout], save_and_go_on)[0]) == 16


class Averaging(torch.optim.Optimizer):
    """A wrapper that keeps an average of the weights outside its `state`."""

    def __init__(self, inner):
        self.inner, self.means = inner, {}

    def __getattr__(self, name):
        return getattr(vars(self)["inner"], name)

    def step(self, closure=None):
        loss = self.inner.step(closure)
        for weight in self.param_groups[0]["params"]:
            mean = self.means.setdefault(weight, torch.zeros_like(weight.data))
            mean += 0.5 * (weight.data - mean)
        return loss


class Wraps(L.Callback):
    def on_fit_start(self, trainer, module):
        trainer.optimizers = [Averaging(each) for each in trainer.optimizers]

    def on_train_epoch_end(self, trainer, module):
        for weight, mean in trainer.optimizers[0].means.items():
            weight.data.copy_(mean)


def average(new_trainer):
    module, trainer = Net(), new_trainer(max_epochs=2, callbacks=[Wraps()])
    trainer.fit(module, shares(trainer, table(8, 8)))
    [optimizer] = trainer.optimizers
    return whole(module), saved([list(optimizer.means.values()), optimizer.state_dict()["state"]])


@pytest.mark.parametrize("layout", ["stages", pytest.param("sharded", marks=slow)])
def test_a_wrapper_may_keep_copies_of_the_weights(ranks, layout):
    assert_parity(ranks, *LAYOUTS[layout], average)


class CopiesFirst(Averaging):
    def step(self, closure=None):
        self.means = self.means or {weight: weight.data.clone() for weight in self.param_groups[0]["params"]}
        return super().step(closure)


def average_from_the_start(new_trainer):
    """The last block runs first, so the first plan moves weights."""
    module, trainer = Net(), new_trainer(max_epochs=2)
    module.forward = lambda x: module.head(torch.nn.Sequential(*reversed(module.blocks))(x))
    module.configure_optimizers = lambda: CopiesFirst(torch.optim.SGD(module.parameters(), lr=0.1))
    trainer.fit(module, shares(trainer, table(8, 8)))
    return whole(module), saved(list(trainer.optimizers[0].means.values()))


def test_a_wrappers_copies_follow_the_first_plan(ranks):
    assert_parity(ranks, 2, {}, average_from_the_start)


def test_only_an_optimizer_with_nothing_beside_its_state_lets_weights_move():
    weights = list(Net().parameters())
    scheduled = torch.optim.AdamW(weights)
    torch.optim.lr_scheduler.ExponentialLR(scheduled, 0.9)
    hooked, wrapper = torch.optim.SGD(weights), Averaging(torch.optim.SGD(weights))
    hooked.register_step_post_hook(print)
    wrapper.step()
    assert [has_only_state(each) for each in (scheduled, published.Lion(weights), hooked, wrapper)] == [
        True,
        True,
        False,
        False,
    ]


class Sleepy(Block):
    def forward(self, x):
        time.sleep(0.02)
        return super().forward(x)


class Idle(torch.optim.Optimizer):
    def step(self, closure=None):
        return closure()


class StepsInBackward(Net):
    """Its first blocks take longer than their operations suggest, so a timed plan would move weights."""

    def __init__(self):
        super().__init__()
        self.blocks[0], self.blocks[1] = Sleepy(), Sleepy()
        self.own = {weight: torch.optim.SGD([weight], lr=0.05, momentum=0.9) for weight in self.parameters()}
        for weight in self.own:
            weight.register_post_accumulate_grad_hook(self.update)

    def update(self, weight):
        self.own[weight].step()
        self.own[weight].zero_grad()

    def configure_optimizers(self):
        return Idle(self.parameters(), {})


def step_in_backward(new_trainer, splits=(None,)):
    module = StepsInBackward()
    for split in splits:
        trainer = new_trainer({"split_points": split})
        trainer.fit(module, shares(trainer, table(*[8] * (2 if split else 10))))
    return whole(module)


@slow
def test_a_timed_plan_leaves_weights_with_the_optimizers_of_their_hooks(ranks):
    assert_parity(ranks, 2, {}, step_in_backward)


@slow
def test_a_later_run_does_not_take_weights_from_such_optimizers(ranks):
    splits = ["blocks.5"], ["blocks.2"]
    assert on_one_device(ranks, step_in_backward, splits)
    assert_refused(ranks, 2, {}, step_in_backward, splits, saying=["steps itself has state for `blocks."])

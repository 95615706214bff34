"""Networks that a checkpoint pickles whole, although no rank has all their weights."""

import copy
import sys
from unittest import mock

import lightning as L
import pytest
import torch
from torch import nn

from lightning_pipe import export_checkpoint
from lightning_pipe.checkpoint.reader import Reader
from tests.checkpoint import models
from tests.checkpoint.models import FILE, FOLDER, assert_same, joined, own_state
from tests.checkpoint.test_lightning import Marking

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(models.WIDTH, models.WIDTH)
        self.register_buffer("scale", torch.rand(models.WIDTH), persistent=False)

    def forward(self, x):
        return self.scale * self.cell(x[None])[0][0]


class Given(models.Model):
    def __init__(self, body, spare):
        super().__init__(blocks=0)
        self.hparams.clear()
        self.save_hyperparameters()
        self.hparams.optimizer, self.blocks = "sgd", body

    def on_save_checkpoint(self, checkpoint):
        checkpoint["hyper_parameters"] = {name: self.hparams[name] for name in ("body", "spare")}


def given(seed):
    torch.manual_seed(seed)
    body = nn.ModuleList([*(models.Block(0.0) for _ in range(4)), Recurrent()])
    body[0].linear.bias.requires_grad_(False)
    body[3].linear.weight.no_decay = True
    return Given(body, nn.Linear(2, 2))


def train(path, strategy, **options):
    trainer = models.trainer(strategy, max_steps=2, use_distributed_sampler=False, **options)
    trainer.fit(given(0), models.loader())
    trainer.save_checkpoint(path)


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        (FILE, {}),
        (FOLDER, {}),
        (FILE, {"plugins": [Marking()]}),
        ({"data_parallel_size": 2, "sharding": "parameters"}, {}),
    ],
    ids=["file", "folder", "plugin", "sharded weights"],
)
def test_a_network_among_the_hyperparameters_comes_back_trained(ranks, tmp_path, strategy, options):
    ranks.run(2, train, path := tmp_path / "a.ckpt", strategy, **options)
    models.one_device(max_steps=2).fit(expected := given(0), models.loader())
    tokens = torch.arange(4)
    torch.testing.assert_close(Given.load_from_checkpoint(path, weights_only=False)(tokens), expected(tokens))
    if path.is_dir():
        export_checkpoint(path, path := tmp_path / "one.ckpt", weights_only=False)
    checkpoint = torch.load(path, weights_only=False)
    body, spare = checkpoint["hyper_parameters"].values()
    torch.testing.assert_close(body.state_dict(), expected.blocks.state_dict())
    torch.testing.assert_close(body[4](torch.ones(2, 8)), expected.blocks[4](torch.ones(2, 8)))
    assert_same(spare.state_dict(), expected.hparams.spare.state_dict())
    assert [type(each) for each in body.parameters()] == [nn.Parameter] * 12
    assert [each.requires_grad for each in body[0].parameters()] == [True, False]
    assert vars(body[3].linear.weight) == {"no_decay": True}
    assert body[3].linear.weight.data_ptr() == checkpoint["state_dict"]["blocks.3.linear.weight"].data_ptr()
    with mock.patch.dict(sys.modules, {name: None for name in sys.modules if name.startswith("lightning_pipe")}):
        torch.load(path, weights_only=False)


class Look(L.Callback):
    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.body = {name: each.clone() for name, each in checkpoint["hyper_parameters"]["body"].state_dict().items()}


def resume(path):
    module, trainer = given(1), models.trainer(max_steps=2)
    with mock.patch.object(Reader, "_read_chunk", autospec=True, side_effect=Reader._read_chunk) as read:
        trainer.fit(module, models.loader(), ckpt_path=path, weights_only=False)
    names = {call.args[1].paths[0][1] for call in read.call_args_list if call.args[1].paths[0][0] == "state_dict"}
    models.trainer(None, [look := Look()], max_steps=2).fit(
        given(1), models.loader(), ckpt_path=path, weights_only=False
    )
    return own_state(module), names, look.body


def test_a_resume_reads_such_a_network_only_if_it_is_used(ranks, tmp_path):
    ranks.run(2, train, path := tmp_path / "a.ckpt", FILE)
    results, expected = ranks.run(2, resume, path), torch.load(path, weights_only=False)
    assert_same(joined(state for state, _, _ in results), dict(expected["state_dict"]))
    for state, read, body in results:
        assert read <= state.keys()
        assert_same(body, dict(expected["hyper_parameters"]["body"].state_dict()))


class Lagging(L.Callback):
    """Keeps a copy of the model, and saves it as an object."""

    def on_train_start(self, trainer, module):
        self.blocks = copy.deepcopy(module.blocks)

    def state_dict(self):
        return {"blocks": self.blocks}


def test_a_callbacks_copy_of_the_network_is_saved_whole(ranks, tmp_path):
    ranks.run(2, models.fit, 1, path := tmp_path / "a.ckpt", callbacks=[Lagging()])
    found = torch.load(path, weights_only=False)["callbacks"]["Lagging"]["blocks"]
    assert_same(found.state_dict(), models.build().blocks.state_dict())

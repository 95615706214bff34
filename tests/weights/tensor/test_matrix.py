"""A small GPT is built, trained, saved and reloaded, for every pair of layout, precision and architecture choices."""

from functools import partial
from itertools import combinations, product

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from tests.parity.case import Data, held
from tests.weights.tensor.models import WITH_HEAD, Attention, Gpt, Mlp, fit, gpt, initial, trainer_for

CHOICES = (
    [(1, 1), (1, 2), (2, 1), (2, 2)],  # stages and tensor shards
    ["global", "local", "sparse"],
    ["bf16", "fp16"],
    [False, True],  # tied head
    [False, True],  # fused softmax
    [False, True],  # fused GELU
)
BITS = ["0100", "0111", "1011", "0110", "1001", "1011", "1001", "0110", "1100", "1101", "0010", "0000"]
ROWS = [
    (layout, kind, *(choices[int(bit)] for choices, bit in zip(CHOICES[2:], bits)))
    for (layout, kind), bits in zip(product(*CHOICES[:2]), BITS)
]


def test_the_rows_cover_all_pairs():
    for first, second in combinations(range(len(CHOICES)), 2):
        assert {(row[first], row[second]) for row in ROWS} == set(product(CHOICES[first], CHOICES[second]))


class Coarse(Gpt):
    """It starts from the same weights in every precision, and takes steps that bf16 does not round away."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.bfloat16().float()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)


def trainer_of(settings, precision):
    if precision == "bf16":
        return trainer_for(settings and settings | {"gradient_dtype": "float32"}, precision="bf16-true")
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=2)
    return trainer_for(settings, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])


def train_save_reload(case, settings, precision, path):
    torch.manual_seed(0)
    module, trainer, data = case.module(), trainer_of(settings, precision), Data(case, 1)
    trainer.fit(module, data)
    scale = trainer.precision_plugin.scaler.get_scale() if precision == "fp16" else None
    trainer.save_checkpoint(path)
    outputs = trainer.predict(module, data.train_dataloader())
    torch.manual_seed(5)
    fresh = case.module()
    reloaded = trainer_of(settings, precision).predict(fresh, data.train_dataloader(), ckpt_path=path)
    torch.testing.assert_close(reloaded, outputs, rtol=0, atol=0)
    return held(module), held(fresh), scale


def distance(first, second):
    return sum((first[name] - second[name]).square().sum() for name in second).sqrt()


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "kind", "precision", "tied", "fused_softmax", "fused_gelu"), ROWS)
@pytest.mark.sample(2)
def test_train_save_reload(ranks, tmp_path, layout, kind, precision, tied, fused_softmax, fused_gelu):
    case = gpt(kind=Coarse, tied=tied, attention=partial(Attention, kind, fused_softmax), mlp=partial(Mlp, fused_gelu))
    stages, shards = layout
    settings = {"tensor_parallel_size": shards} | ({"tensor_parallel_plan": WITH_HEAD} if shards > 1 else {})
    results = ranks.run(stages * shards, train_save_reload, case, settings, precision, tmp_path / "split.ckpt")
    expected, _, scale = train_save_reload(case, None, precision, tmp_path / "whole.ckpt")
    found, reloaded = ({name: tensor for each in results for name, tensor in each[index].items()} for index in (0, 1))
    torch.testing.assert_close(reloaded, found, rtol=0, atol=0)
    assert found.keys() == expected.keys()
    assert {each for *_, each in results} == {scale}
    # Rounding differs with the order of sums, so the yardstick is what the precision costs on one device.
    exact = fit(case)[0]
    assert distance(found, exact) <= 2 * distance(expected, exact) < distance(exact, initial(case))

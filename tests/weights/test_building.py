"""A deferred build gives what an ordinary one gives, and allocates only what a rank keeps."""

import copy
import gc
import io
import math
import weakref
from unittest import mock

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from lightning_pipe import PipeStrategy
from lightning_pipe.compat import internals
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.weights import transfer
from lightning_pipe.weights.building.context import deferring
from lightning_pipe.weights.building.deferred import UnbuiltTensor, allocate, value_of
from lightning_pipe.weights.building.resetting import reset_meta_tensors
from tests.trainer.harness import quiet_trainer

WIDTH = 48


def tensors_of(module):
    return dict(module.named_parameters()) | dict(module.named_buffers())


def held(module):
    return {name: each.detach().clone() for name, each in tensors_of(module).items() if not each.is_meta}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Allocations(TorchDispatchMode):
    """Counts the real storages that operations return, for as long as each lives."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        outputs = func(*args, **(kwargs or {}))
        for each in outputs if isinstance(outputs, (tuple, list)) else [outputs]:
            if type(each) is torch.Tensor and not each.is_meta:
                self.live[each.untyped_storage()] = each.untyped_storage().nbytes()
                self.peak = max(self.peak, sum(self.live.values()))
        return outputs


def peak_bytes(action):
    # Replay hides from dispatch modes, and must not hide from this one.
    visible = mock.patch.object(internals, "without_modes", torch._C.DisableTorchFunction)
    with visible, mock.patch.object(transfer, "PART_BYTES", 32768), Allocations() as allocations:
        gc.disable()  # what only a collection frees may stay for long
        try:
            action()
        finally:
            gc.enable()
    return allocations.peak


class Tagged(nn.Parameter):
    pass


class Handmade(nn.Parameter):
    def __new__(cls, data):
        return torch.Tensor._make_subclass(cls, data, True)


class Habits(nn.Module):
    """Ways in which constructors initialise weights."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(9))
        self.apply(lambda part: isinstance(part, nn.Linear) and nn.init.xavier_normal_(part.weight))
        first, second, third, fourth, fifth, sixth, seventh, eighth, ninth = self.layers
        nn.init.trunc_normal_(first.weight, std=1.0)
        nn.init.orthogonal_(second.weight)
        third.weight.data.mul_(1 / math.sqrt(12))
        fourth.weight.data = third.weight.data.t().contiguous() * 2
        with torch.no_grad():
            third.weight[:8].zero_()  # after it was read
            fifth.weight[:, ::2] = torch.randn(WIDTH, WIDTH // 2)
            fifth.weight[fifth.weight > 1] = 1
            sixth.weight /= sixth.weight.std().item()
            seventh.weight.copy_(torch.from_numpy(np.arange(WIDTH * WIDTH).reshape(WIDTH, WIDTH)))
            for row in eighth.weight:
                row /= row.norm()
                row += row.max()
        ninth.weight.detach().numpy()[0] = 7
        ninth.bias.data = torch.rand(2048)
        self.copies = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=True), 2)
        self.embedding, self.head = nn.Embedding(64, WIDTH, padding_idx=3), nn.Linear(WIDTH, 64)
        self.head.weight = self.embedding.weight
        self.own_stream = nn.Parameter(torch.randn(40, 40, generator=torch.Generator().manual_seed(5)))
        self.tagged, self.handmade = Tagged(torch.randn(40, 40)), Handmade(torch.randn(40, 40))
        self.legacy = nn.Parameter(first.weight.new(40, 40).normal_() + first.weight.new_tensor([2.0]))
        self.picked = nn.Parameter(torch.tensor([first.weight[0, 0].detach(), second.weight[1, 1].detach()]))
        self.lstm, self.half_precision = nn.LSTM(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH).bfloat16()
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
        self.features = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.Dropout())
        self.sized = nn.Linear(self.features(torch.rand(2, 16, 12, 12)).flatten(1).shape[1], 2)
        self.features.to(memory_format=torch.channels_last)
        self.wide_norm = nn.BatchNorm1d(1024)
        self.wide_norm(torch.randn(4, 1024))
        step = torch.tensor([1.0])
        self.register_buffer("stepped", torch.ones(2048) * step)
        step += 1
        angles = torch.outer(torch.arange(2048.0), 1 / 100 ** torch.linspace(0, 1, 4))
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles), persistent=False)
        self.register_buffer("mask", torch.ones(64, 64, dtype=torch.bool).tril().view(1, 64, 64), persistent=False)
        self.register_buffer("positions", torch.arange(2048).expand(2, -1), persistent=False)
        self.register_buffer("order", torch.randperm(2048)[torch.randint(2048, (2048,)).tolist()])


def hugging_face(name, **settings):
    import transformers

    config = transformers.AutoConfig.for_model(
        name, hidden_size=WIDTH, num_hidden_layers=2, num_attention_heads=4, vocab_size=64, **settings
    )
    return (transformers.AutoModel if name == "vit" else transformers.AutoModelForCausalLM).from_config(config)


BUILDERS = {
    "habits": Habits,
    "gpt2": lambda: hugging_face("gpt2", bos_token_id=0, eos_token_id=0),
    "llama": lambda: hugging_face("llama", intermediate_size=64),
    "vit": lambda: hugging_face("vit", intermediate_size=64),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_values_and_random_state_equal_an_ordinary_build(name):
    BUILDERS[name]()  # imports may draw
    torch.manual_seed(0)
    expected, expected_state = BUILDERS[name](), torch.get_rng_state()
    torch.manual_seed(0)
    with deferring():
        module = BUILDERS[name]()
    assert sum(isinstance(each, UnbuiltTensor) for each in module.parameters()) >= 10
    for tensor in reversed(tensors_of(module).values()):
        allocate(tensor)
    assert_same(tensors_of(module), tensors_of(expected))
    assert_same(torch.get_rng_state(), expected_state)
    for actual, wanted in zip(tensors_of(module).values(), tensors_of(expected).values()):
        assert (type(actual), actual.requires_grad) == (type(wanted), wanted.requires_grad)
        assert (actual.stride(), vars(actual)) == (wanted.stride(), vars(wanted))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_the_generator_jumps_past_large_fills(dtype):
    def build():
        torch.manual_seed(1)
        shape = (1025, 1027)
        filled = [torch.empty(shape, dtype=dtype).uniform_(), torch.empty(shape, dtype=dtype).normal_()]
        return [*filled, torch.randn(shape, dtype=dtype), torch.rand(shape, dtype=dtype), torch.randn(3)]

    built = []
    peak = peak_bytes(lambda: built.extend(deferring()(build)()))
    assert 0 < peak < built[0].nbytes / 20
    assert_same([value_of(each) for each in built], build())


def test_a_deferred_module_can_be_used_after_the_context():
    torch.manual_seed(0)
    expected, donor = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    torch.manual_seed(0)
    with deferring():
        layer = nn.Linear(WIDTH, WIDTH)
    assert repr(layer.weight) == repr(expected.weight)
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    assert_same(torch.load(io.BytesIO(file.getvalue())), expected.state_dict())
    clone = copy.deepcopy(layer).double()
    for each in (layer, expected):
        each(torch.ones(2, WIDTH)).sum().backward()
    assert_same(layer.weight.grad, expected.weight.grad)
    layer.load_state_dict(donor.state_dict())
    assert_same(value_of(layer.weight), donor.weight.data)
    assert isinstance(clone.weight, UnbuiltTensor)
    assert_same(value_of(clone.weight), expected.weight.data.double())


def test_weights_loaded_inside_the_context_are_kept(tmp_path):
    expected = BUILDERS["gpt2"]()
    expected.save_pretrained(tmp_path)
    torch.save(expected.state_dict(), tmp_path / "state.pt")
    with deferring():
        pretrained, loaded = type(expected).from_pretrained(tmp_path), BUILDERS["gpt2"]()
        loaded.load_state_dict(torch.load(tmp_path / "state.pt"))
        grown = type(expected).from_pretrained(tmp_path)
        grown.resize_token_embeddings(80, mean_resizing=False)
    for module in (pretrained, loaded):
        assert_same({name: value_of(each) for name, each in tensors_of(module).items()}, held(expected))
    assert_same(value_of(grown.lm_head.weight)[:64], expected.lm_head.weight.data)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_meta_build_is_initialised_by_the_model(name):
    expected = BUILDERS[name]()
    with torch.device("meta"):
        module = BUILDERS[name]()
    reset_meta_tensors(module, tensors_of(module))
    for key, wanted in tensors_of(expected).items():
        actual = allocate(tensors_of(module)[key])
        assert type(actual) is type(wanted)
        if wanted.dim() <= 1 or not wanted.is_floating_point():
            assert_same(actual, wanted)
        else:
            assert actual.std().item() == pytest.approx(wanted.std().item(), rel=0.15), key


class HalfReset(nn.Linear):
    def reset_parameters(self):
        self.weight.data[:4].zero_()
        self.bias.data.zero_()


class ScalingReset(nn.Linear):
    def reset_parameters(self):
        self.bias.data.zero_()
        self.weight.data.copy_(self.weight * 2)


@pytest.mark.parametrize("build", [lambda: HalfReset(8, 8), lambda: ScalingReset(8, 8)])
def test_a_meta_tensor_that_nothing_fills_is_an_error(build):
    with torch.device("meta"):
        module = nn.Sequential(nn.Linear(8, 8), build())
    with pytest.raises(PipeConfigError, match=r"`1.weight` is on the meta device.*init_module"):
        reset_meta_tensors(module, tensors_of(module))


def test_resetting_a_meta_tensor_spares_its_loaded_neighbours():
    layer = nn.Linear(8, 8)
    weight, before = layer.weight, layer.weight.detach().clone()
    layer.bias = nn.Parameter(torch.empty(8, device="meta"))
    reset_meta_tensors(layer, {"bias": layer.bias})
    assert layer.weight is weight
    assert_same(weight.data, before)
    assert 0 < allocate(layer.bias).abs().max() <= 8**-0.5


class Stack(L.LightningModule):
    def __init__(self, width=WIDTH, depth=8, build_now=True):
        super().__init__()
        self.sizes, self.blocks = (width, depth), None
        if build_now:
            self.build()

    def build(self):
        width, depth = self.sizes
        self.embedding = nn.Embedding(32, width)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))
        self.head = nn.Linear(width, 32, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("positions", torch.arange(32.0 * width).view(32, width).sin(), persistent=False)
        self.tables = {"offsets": [torch.ones(32, width).cumsum(0) / 32]}
        self.blocks.apply(lambda part: isinstance(part, nn.Linear) and nn.init.normal_(part.weight, std=0.1))

    def forward(self, ids):
        return self.head(self.blocks(self.embedding(ids) + self.positions[ids] + self.tables["offsets"][0][ids]))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch), (batch + 1) % 32)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Configured(Stack):
    def configure_model(self):
        if self.blocks is None:
            self.build()


def loader():
    return DataLoader(torch.arange(16), batch_size=8)


def trainer_for(strategy=None, **options):
    return quiet_trainer(strategy, max_epochs=1, num_sanity_val_steps=0, **options)


def place(trainer, module):
    """Split the module, and run no step."""
    trainer.validate(module, loader(), verbose=False)
    return held(module)


def built_on_layout(how, precision, settings):
    trainer = trainer_for(PipeStrategy(**settings), limit_val_batches=0, precision=precision)
    torch.manual_seed(0)
    with trainer.init_module(empty_init=True) if how == "init_module" else torch.device("meta"):
        module = Configured(build_now=False) if how == "configure_model" else Stack()
        if how == "meta":
            del module.positions, module.tables
    return place(trainer, module)


@pytest.mark.parametrize(
    ("how", "precision", "settings"),
    [
        ("init_module", "32-true", {}),
        ("init_module", "bf16-true", {"pipeline_parallel_size": 2, "split_points": ["blocks.1"]}),
        ("configure_model", "32-true", {"pipeline_parallel_size": 1}),
        ("configure_model", "64-true", {"pipeline_parallel_size": 2}),
    ],
)
def test_every_layout_starts_from_the_weights_of_one_device(ranks, how, precision, settings):
    torch.manual_seed(0)
    with trainer_for(precision=precision).precision_plugin.module_init_context():
        expected = held(Stack())
    shares = ranks.run(4, built_on_layout, how, precision, settings)
    assert set().union(*shares) == set(expected)
    for share in shares:
        assert_same(share, {name: expected[name] for name in share})
        assert (len(share) == len(expected)) == (settings.get("pipeline_parallel_size") == 1)


def test_a_meta_build_is_equal_on_every_layout(ranks):
    whole = ranks.run(4, built_on_layout, "meta", "32-true", {"pipeline_parallel_size": 1})
    for share in (*whole, *ranks.run(4, built_on_layout, "meta", "32-true", {})):
        assert_same(share, {name: whole[0][name] for name in share})
    assert len({whole[0][f"blocks.{index}.0.weight"].sum().item() for index in range(8)}) == 8


def fit_validate_fit(split):
    torch.manual_seed(0)
    module = Configured(build_now=False)
    for _ in range(2):
        trainer = trainer_for(PipeStrategy() if split else None)
        trainer.fit(module, loader())
        [metrics] = trainer.validate(module, loader(), verbose=False)
    return held(module), metrics


def test_configure_model_trains_as_on_one_device(ranks):
    expected, expected_metrics = fit_validate_fit(False)
    for share, metrics in ranks.run(4, fit_validate_fit, True):
        torch.testing.assert_close(share, {name: expected[name] for name in share})
        assert metrics == pytest.approx(expected_metrics, rel=1e-5)


def peak_of_building(seeded):
    trainer, shares = trainer_for(PipeStrategy(), limit_val_batches=0), []
    torch.manual_seed(0 if seeded else dist.get_rank())

    def build():
        with trainer.init_module(empty_init=True):
            module = Stack(width=256, depth=16)
        trainer.validate(module, loader(), verbose=False)
        shares.append(sum(each.nbytes for each in tensors_of(module).values() if not each.is_meta))

    return peak_bytes(build), shares[0]


@pytest.mark.parametrize("seeded", [True, False])
def test_a_rank_allocates_its_share_and_one_block(ranks, seeded):
    block, small_tensors = 4 * 256 * 256, 150_000
    for peak, share in ranks.run(4, peak_of_building, seeded):
        assert 3 * block < share < 6 * block
        assert share <= peak <= share + block + small_tensors

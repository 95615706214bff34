"""A 4-bit base from bitsandbytes trains as on one device, and a rank reads, packs and holds only its own layers."""

import copy
import warnings
from collections import Counter
from functools import partial

import bitsandbytes as bnb
import lightning as L
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

from lightning_pipe import PipeStrategy
from lightning_pipe.compat.bitsandbytes import named_scales, scales_of
from lightning_pipe.plan import costs
from lightning_pipe.trainer.building import building_context
from lightning_pipe.weights.building import record
from lightning_pipe.weights.building.deferred import UnbuiltTensor, value_of
from tests.parity.case import Base, Case, Data, assert_close, held, logged
from tests.weights.tensor.models import QUIET, assert_parity_in_16_bits

slow = pytest.mark.slow
WIDTH, DEPTH = 64, 4
ROWS = Case(None, lambda rows, index: torch.randn(rows, 3, WIDTH))


def without_repacking(module):
    """On some CPUs, bitsandbytes repacks a layer in evaluation, after which it cannot train."""
    for part in module.modules():
        if isinstance(part, bnb.nn.Linear4bit):
            part.support_avx512bf16_for_cpu = False
    return module


class Adapted(nn.Module):
    def __init__(self, repeats=1, **settings):
        super().__init__()
        self.base = without_repacking(bnb.nn.Linear4bit(WIDTH, WIDTH, bias=False, **{"quant_type": "nf4"} | settings))
        self.a, self.b = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)
        self.repeats = repeats

    def forward(self, x):
        for _ in range(self.repeats):
            x = x + (self.base(x) + self.b(self.a(x))).tanh() / self.repeats
        return x


class Stack(Base):
    """The Trainer packs the weights. The first block costs the most, so others leave its rank after the first batch."""

    def __init__(self, is_packed=False, repeats=1, **settings):
        super().__init__()
        self.is_packed, self.repeats, self.settings = is_packed, repeats, settings

    def configure_model(self):
        if not hasattr(self, "blocks"):
            self.blocks = nn.Sequential(*(Adapted(1 if i else self.repeats, **self.settings) for i in range(DEPTH)))
            if self.is_packed:
                self.blocks.to("cpu")

    def loss(self, batch):
        return self.blocks(batch).float().square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], lr=0.05, momentum=0.9)

    def on_train_start(self):
        self.first = packed_here(self)


def packed_here(module):
    """The names of the 4-bit weights that this rank holds. It holds all their scales, and no others."""
    weights = {name: each for name, each in module.named_parameters() if scales_of(each)}
    assert all(scale.is_meta == each.is_meta for each in weights.values() for scale in scales_of(each).values())
    return {name for name, each in weights.items() if not each.is_meta}


def trainer_for(settings, **options):
    warnings.simplefilter("ignore")
    where = {"devices": 1}
    if settings is not None:
        where = {"devices": dist.get_world_size(), "strategy": PipeStrategy(**{"num_microbatches": 2} | settings)}
    defaults = {"accelerator": "cpu", "max_epochs": 1, "use_distributed_sampler": False, "num_sanity_val_steps": 0}
    return L.Trainer(**QUIET | defaults | where | options)


def fit(make, settings=None, data=ROWS, seed=0, path=None, save=None, **options):
    """The weights, the logs, the packed weights at the start and the end, and the replayed writes by their names."""
    counts, run = Counter(), record.Write.run

    def counted(write, live):
        is_read = not hasattr(write.operator, "namespace")
        counts["read" if is_read else str(write.operator)] += 1
        run(write, live)

    batches = Data(data, 1)
    torch.manual_seed(dist.get_rank() if seed is None else seed)
    module, trainer = make(), trainer_for(settings, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(record.Write, "run", counted)
        trainer.fit(module, batches, ckpt_path=path)
    if save is not None:
        trainer.save_checkpoint(save)
    return held(module), logged(trainer), module.first, packed_here(module), counts


def assert_parity(results, make, **options):
    start, (expected, logs, *_) = fit(make, limit_train_batches=1, **options)[0], fit(make, **options)
    assert_close(results, start, expected, logs)


def assert_packed_once(results):
    """Each rank has packed the weights that it began with, and no others."""
    firsts = [first for _, _, first, _, _ in results]
    assert all(firsts)
    assert sum(map(len, firsts)) == len(set().union(*firsts))
    assert [counts["bitsandbytes.quantize_4bit.default"] for *_, counts in results] == list(map(len, firsts))


@pytest.mark.parametrize(
    "make", [Stack, partial(Stack, is_packed=True, quant_type="fp4", compress_statistics=False)], ids=["late", "early"]
)
@pytest.mark.slow
@pytest.mark.sample(1)
def test_a_rank_packs_only_its_own_layers(ranks, make):
    results = ranks.run(2, fit, make, {})
    assert_parity(results, make)
    assert_packed_once(results)


def test_scales_follow_a_weight_that_moves(ranks):
    results = ranks.run(2, fit, make := partial(Stack, repeats=8), {"schedule": "1f1b"})
    assert_parity(results, make)
    assert all(first != last for _, _, first, last, _ in results)


@slow
def test_unseeded_ranks_get_the_scales_of_the_first(ranks):
    assert_parity(ranks.run(4, partial(fit, seed=None), Stack, {"pipeline_parallel_size": 2}), Stack)


@slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_16_bits(ranks, precision):
    rounded = partial(fit, Stack, precision=precision)
    start = rounded(limit_train_batches=1)[0]
    exact = {name: each for name, each in fit(Stack)[0].items() if ".base." not in name}
    assert_parity_in_16_bits(ranks.run(2, rounded, {}), start, rounded()[0], exact)


@pytest.mark.parametrize("is_sharded", [pytest.param(True, marks=slow), False])
def test_resuming_is_exact(ranks, tmp_path, is_sharded):
    """The second run builds another base, so all of it must come from the checkpoint."""
    settings = {"save_distributed_checkpoint": is_sharded, "schedule": "1f1b", "split_points": ["blocks.2"]}
    ranks.run(2, partial(fit, save=tmp_path / "a.ckpt"), Stack, settings)
    resumed = ranks.run(2, partial(fit, seed=1, path=tmp_path / "a.ckpt", max_epochs=2), Stack, settings)
    for found, expected in zip(resumed, ranks.run(2, partial(fit, max_epochs=2), Stack, settings)):
        torch.testing.assert_close(found[:2], expected[:2], rtol=0, atol=0)


@slow
def test_a_checkpoint_opens_on_another_layout_but_not_with_another_quantization(ranks, tmp_path):
    fit(Stack, save=tmp_path / "a.ckpt")
    resume = partial(fit, seed=1, path=tmp_path / "a.ckpt", max_epochs=2)
    assert_parity(ranks.run(4, resume, Stack, {}), Stack, max_epochs=2)
    errors = ranks.errors(2, resume, partial(Stack, quant_type="fp4"), {})
    assert all("`blocks.0.base.weight` was saved with quant_type=nf4, not fp4" in each for each in errors), errors


class Filled(Stack):
    """What `pretrained_weights` does, on one device."""

    def configure_model(self):
        super().configure_model()
        self.load_state_dict(stored())


def stored():
    generator = torch.Generator().manual_seed(5)
    shapes = {"base": (WIDTH, WIDTH), "a": (2, WIDTH), "b": (WIDTH, 2)}
    names = {f"blocks.{index}.{key}.weight": shape for index in range(DEPTH) for key, shape in shapes.items()}
    return {name: torch.randn(shape, generator=generator) / 8 for name, shape in names.items()}


def test_pretrained_weights_are_packed_by_their_holders(ranks, tmp_path):
    save_file(stored(), tmp_path / "model.safetensors")
    results = ranks.run(2, fit, Stack, {"pretrained_weights": str(tmp_path)})
    assert_parity(results, Filled)
    assert_packed_once(results)
    assert [counts["read"] for *_, counts in results] == [DEPTH // 2] * 2


class Called(Stack):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            with torch.no_grad():
                self.seen = {"noted output": self.blocks(torch.ones(2, WIDTH)).sum()}


@slow
def test_one_rank_calls_the_whole_model_in_a_hook(ranks):
    assert_parity(ranks.run(2, fit, Called, {}), Called)


def fit_under_each(layouts):
    batches = Data(ROWS, 1)
    torch.manual_seed(0)
    module = Stack()
    for settings in layouts:
        (trainer := trainer_for(settings, limit_val_batches=0)).fit(module, batches)
        module.cpu().float()
    return held(module), logged(trainer), packed_here(module)


@slow
def test_a_split_module_takes_another_layout(ranks):
    layouts = [{"split_points": ["blocks.1"]}, {"split_points": ["blocks.3"]}, {"pipeline_parallel_size": 1}]
    expected, logs, _ = fit_under_each([None] * 3)
    assert_close(ranks.run(2, fit_under_each, layouts), fit(Stack)[0], expected, logs)


def planned_bytes():
    module, trainer = Stack(), trainer_for({"split_points": ["blocks.2"]}, max_steps=1, limit_val_batches=0)
    found = []
    module.on_train_batch_end = lambda *_: found.append(trainer.strategy.steps.pipeline.placement)
    trainer.fit(module, Data(ROWS, 1))
    tensors = found[0].weights.tensors
    return sum(tensors[name].numel() * tensors[name].element_size() for name in found[0].tree.units["blocks.0"].weights)


def test_a_block_counts_as_its_packed_weight_and_its_scales(ranks):
    packed, scales, tables, adapters = WIDTH**2 // 2, WIDTH**2 // 64 + 4 + 4, 4 * (16 + 256), 4 * 4 * WIDTH
    assert ranks.run(2, planned_bytes) == [packed + scales + tables + adapters] * 2


def test_a_packed_weight_is_priced_by_its_true_shape():
    layer = Adapted().to("cpu").base
    assert costs._product_flops(torch.ones(3, WIDTH), layer.weight.view(-1, 1), False) == 2 * 3 * WIDTH**2


@slow
def test_pretrained_weights_do_not_fill_a_packed_weight(ranks, tmp_path):
    """The shapes agree, but the scales would be those of the random weight."""
    (saved := Stack(is_packed=True)).configure_model()
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    errors = ranks.errors(2, fit, partial(Stack, is_packed=True), {"pretrained_weights": str(tmp_path)})
    assert all("`blocks.0.base.weight` is packed into 4 bits already" in each for each in errors), errors


def test_a_deferred_layer_is_copied_and_cast_without_being_computed(monkeypatch):
    def build():
        torch.manual_seed(0)
        return Adapted().to("cpu")

    with monkeypatch.context() as patch:
        patch.setattr(record.Write, "run", None)
        with building_context(L.pytorch.plugins.Precision(), None):
            built = build()
        twin = copy.deepcopy(built).to("cpu").double()
    assert isinstance(twin.base.weight, bnb.nn.Params4bit)
    assert isinstance(twin.base.weight, UnbuiltTensor)
    assert twin.base.quant_state is twin.base.weight.quant_state is not built.base.quant_state
    found, expected = ({"packed": each.base.weight, **named_scales(each)} for each in (twin, build()))
    assert all(torch.equal(value_of(found[name]), expected[name]) for name in expected)


class Qlora(Stack):
    def __init__(self, folder, dtype=torch.float32):
        super().__init__()
        self.folder, self.stored_dtype = folder, dtype

    def configure_model(self):
        import peft

        lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        base = peft.prepare_model_for_kbit_training(load_4bit(self.folder, self.stored_dtype))
        self.model = without_repacking(peft.get_peft_model(base, lora)).train()

    def loss(self, batch):
        return self.model(**batch).loss


def load_4bit(folder, dtype=torch.float32):
    import transformers as hf

    config = hf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu", dtype=dtype)


def save_llama(folder):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 4}
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, initializer_range=0.1, **sizes)).save_pretrained(folder)


@slow
@pytest.mark.parametrize("is_stored_packed", [False, True])
@pytest.mark.sample(1)
def test_transformers_and_peft(ranks, tmp_path, is_stored_packed):
    from tests.parity.hub import text

    save_llama(folder := tmp_path / "whole")
    if is_stored_packed:
        load_4bit(folder).save_pretrained(folder := tmp_path / "packed")
    make, data = partial(Qlora, folder), Case(None, text)
    results = ranks.run(2, fit, make, {}, data)
    assert_parity(results, make, data=data)
    if not is_stored_packed:
        assert_packed_once(results)
    # Beside its layers, one rank reads the embedding and the other the head.
    assert [counts["read"] for *_, counts in results] == [len(first) + 1 for _, _, first, _, _ in results]


@slow
def test_transformers_and_peft_in_16_bits(ranks, tmp_path):
    from tests.parity.hub import text

    save_llama(tmp_path)
    rounded = partial(fit, partial(Qlora, tmp_path, torch.bfloat16), data=Case(None, text), precision="bf16-mixed")
    exact = fit(partial(Qlora, tmp_path), data=Case(None, text))[0]
    exact = {name: each for name, each in exact.items() if "lora" in name}
    assert_parity_in_16_bits(ranks.run(2, rounded, {}), rounded(limit_train_batches=1)[0], rounded()[0], exact)

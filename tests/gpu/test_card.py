"""What one real card can show. The simulated device runs these with stand-ins, and at small sizes."""

import importlib.util
from contextlib import nullcontext
from functools import partial

import lightning as L
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.gpu import kernels
from tests.gpu.devices import compiling, host_waits, is_simulated
from tests.gpu.models import Gpt, Language, batches, documents
from tests.gpu.test_limit import Llama, measure
from tests.gpu.test_training import distance
from tests.parity.case import SCHEDULED, held, watching
from tests.trainer.helpers import WIDTH, Net, loader, merged, on_one_device, on_pipeline, table

SPARE = pytest.mark.spare


def require(package):
    """On a card. The simulated device has a stand-in."""
    if not is_simulated() and importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")


def train(new_trainer, model, data, context):
    module, trainer = model(), new_trainer(precision="bf16-mixed")
    start = held(module)
    with context(), watching(trainer.strategy) as conduct:
        trainer.fit(module, loader(data))
    return held(module), start, conduct.orders.get(0)


def assert_near_in_bf16(ranks, model, data, context=nullcontext):
    """Under a split backward pass. The bound is a sixteenth of the update, far above what rounding explains."""
    expected, start, _ = on_one_device(ranks, train, model, data, context)
    found = on_pipeline(ranks, 2, {"schedule": "zbv", "num_microbatches": 4}, train, model, data, context)
    assert distance(merged(each for each, *_ in found), expected) < distance(start, expected) / 16
    assert [order for *_, order in found] == [SCHEDULED] * 2


def compiled_gpt(is_whole):
    module = Gpt(width=64)
    for block in () if is_whole else module.blocks:
        block.compile()
    module.features = torch.compile(module.features) if is_whole else module.features
    return module


@SPARE
@pytest.mark.parametrize("is_whole", [False, True], ids=["blocks", "whole"])
def test_compiled_in_bf16(ranks, is_whole):
    require("triton")
    assert_near_in_bf16(ranks, partial(compiled_gpt, is_whole), batches(), compiling)


def fused():
    gating = kernels.Gate if is_simulated() else importlib.import_module("tests.gpu.triton_kernels").Gate
    return Net(4, partial(kernels.Overwriting, WIDTH, gating))


@SPARE
def test_triton_in_bf16(ranks):
    require("triton")
    assert_near_in_bf16(ranks, fused, table(8, 8))


def flash_of_torch():
    return nullcontext() if is_simulated() else sdpa_kernel(SDPBackend.FLASH_ATTENTION)


def flash_attn():
    return kernels.as_flash_attention() if is_simulated() else nullcontext()


@SPARE
def test_the_flash_attention_of_torch_in_bf16(ranks):
    require("transformers")
    if not is_simulated() and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("it needs Ampere or a later card")
    assert_near_in_bf16(ranks, partial(Language, attention="sdpa"), documents("plain"), flash_of_torch)


@SPARE
@pytest.mark.parametrize("kind", ["packed", "padded"])
def test_flash_attn_in_bf16(ranks, kind):
    require("transformers"), require("flash_attn")
    assert_near_in_bf16(ranks, Language, documents(kind), flash_attn)


class Waits(L.Callback):
    """Those of the last batch."""

    def on_train_batch_start(self, *_):
        self.watch = host_waits()
        self.found = self.watch.__enter__()

    def on_train_batch_end(self, *_):
        self.watch.__exit__(None, None, None)


def waits(new_trainer, attention, kind):
    trainer = new_trainer(precision="bf16-mixed", callbacks=[seen := Waits()])
    with kernels.as_flash_attention() if attention.startswith("flash") else nullcontext():
        trainer.fit(Language(attention=attention), loader(documents(kind, steps=8)))
    return seen.found


@pytest.mark.parametrize(
    ("attention", "kind"),
    [
        ("sdpa", "padded"),
        pytest.param("sdpa", "plain", marks=SPARE),
        pytest.param("sdpa", "packed", marks=SPARE),
        pytest.param("flash_attention_2", "packed", marks=SPARE),
    ],
)
def test_the_host_waits_no_more_often_than_on_one_device(ranks, record_property, attention, kind):
    """Ranks that share a card would wait for each transfer, so a single card has one stage."""
    require("transformers")
    if attention.startswith("flash") and not is_simulated():
        pytest.skip("its stand-in would wait")
    expected = on_one_device(ranks, waits, attention, kind)
    found = on_pipeline(ranks, min(ranks.cards, 2), {"num_microbatches": 4}, waits, attention, kind)
    record_property("figures", f"{[len(each) for each in found]} waits, against {len(expected)}")
    assert expected, "transformers reads from its mask, so the count is blind"
    assert max(map(len, found)) <= len(expected), found


class Larger(Llama):
    """So that the workspaces of cuBLAS are small beside it."""

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 4}

    @staticmethod
    def batch():
        return (torch.randint(512, (16, 512)),)


def memory(new_trainer):
    torch.cuda.empty_cache()
    predicted, allocated, *_ = measure(new_trainer, Llama if is_simulated() else Larger, precision="bf16-mixed")
    return predicted, allocated, torch.cuda.max_memory_reserved()


@SPARE
def test_predicted_memory_with_the_caching_allocator(ranks, record_property):
    require("transformers")
    found = on_pipeline(ranks, 2, {}, memory)
    mebibytes = "; ".join(" / ".join(f"{each / 2**20:.1f}" for each in rank) for rank in found)
    record_property("figures", f"MiB predicted / allocated / reserved: {mebibytes}")
    assert all(predicted > 0.9 * allocated for predicted, allocated, _ in found)
    assert max(each[0] for each in found) < 1.25 * max(each[1] for each in found)

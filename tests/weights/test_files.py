"""What a constructor reads from safetensors files costs a rank only its share."""

import shutil
import threading

import lightning as L
import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from lightning_pipe.weights.building.context import deferring
from lightning_pipe.weights.building.deferred import UnbuiltTensor, fingerprint, value_of
from lightning_pipe.weights.building.files import reading_later
from tests.weights.test_building import assert_same, peak_bytes, place, trainer_for
from tests.weights.test_placement import bytes_held


def small_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, tie_word_embeddings=True, **sizes))


class Loading(L.LightningModule):
    def __init__(self, folder, way):
        super().__init__()
        self.folder, self.way = folder, way

    def configure_model(self):
        from transformers import AutoModelForCausalLM

        if self.way == "from_pretrained":
            self.model = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
        else:
            self.model = small_llama()
            self.model.load_state_dict(load_file(self.folder / "model.safetensors"), strict=False)

    def validation_step(self, batch):
        pass


def cost_of_loading(folder, way):
    module, trainer, shares = Loading(folder, way), trainer_for("pipe", limit_val_batches=0), []
    torch.manual_seed(dist.get_rank())
    peak = peak_bytes(lambda: shares.append(place(trainer, module)))
    with open("/proc/self/maps") as maps:
        return shares[0], peak, bytes_held(module), str(folder) in maps.read()


@pytest.mark.parametrize("way", ["from_pretrained", "load_state_dict"])
def test_each_rank_reads_only_its_share(ranks, tmp_path, way):
    model = small_llama().bfloat16()
    model.save_pretrained(tmp_path)
    stored = {f"model.{name}": each.detach().float() for name, each in model.named_parameters()}
    whole = sum(each.nbytes for each in stored.values())
    results = ranks.run(4, cost_of_loading, tmp_path, way)
    for share, peak, nbytes, is_mapped in results:
        names = share.keys() & stored.keys()
        assert_same({name: share[name] for name in names}, {name: stored[name] for name in names})
        # The second share is the copy that `place` returns.
        assert nbytes <= 0.35 * whole and peak <= 2 * nbytes + 0.1 * whole
        assert not is_mapped
    assert set().union(*(share for share, *_ in results)) >= stored.keys()


@pytest.fixture
def file(tmp_path):
    (tmp_path / "files").mkdir()
    tensors = {"a": torch.randn(64, 32), "b": torch.randn(64, 32), "small": torch.randn(3), "ids": torch.arange(4096)}
    save_file(tensors, tmp_path / "files" / "any.safetensors")
    return tmp_path / "files" / "any.safetensors", tensors


def test_tensors_and_slices_outlive_their_file(file):
    path, tensors = file
    with deferring(), reading_later():
        loaded = load_file(path)
        with safe_open(path, "pt") as opened:
            part = opened.get_slice("a")[8:56, 2:]
        layer = nn.Linear(32, 64, bias=False)
        layer.load_state_dict({"weight": loaded["b"]})
    shutil.rmtree(path.parent)
    assert {name for name, each in loaded.items() if isinstance(each, UnbuiltTensor)} == {"a", "b"}
    assert isinstance(part, UnbuiltTensor) and isinstance(layer.weight, UnbuiltTensor)
    assert fingerprint(loaded["a"]) != fingerprint(loaded["b"])
    assert_same({name: value_of(each) for name, each in loaded.items()}, tensors)
    assert_same([value_of(part), value_of(layer.weight)], [tensors["a"][8:56, 2:], tensors["b"]])


def test_other_threads_and_later_code_read_at_once(file):
    path, _ = file
    loaded = []
    with deferring(), reading_later():
        thread = threading.Thread(target=lambda: loaded.append(load_file(path)))
        thread.start()
        thread.join()
    loaded.append(load_file(path))
    assert [type(each["a"]) for each in loaded] == [torch.Tensor] * 2

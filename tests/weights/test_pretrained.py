"""Each rank reads its own weights from safetensors files."""

import json
import warnings
from collections import ChainMap
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader

from lightning_pipe import PipeStrategy
from lightning_pipe.compat.python import catch_warnings
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import Options
from lightning_pipe.weights.building import record
from lightning_pipe.weights.building.context import deferring
from lightning_pipe.weights.building.matching import match_names
from lightning_pipe.weights.placement import Placement
from tests.weights.test_building import Configured, Stack, assert_same, held, loader, peak_bytes, place, trainer_for
from tests.weights.test_placement import bytes_held, layout


def stored_weights(**sizes):
    """The tie is under its second name."""
    torch.manual_seed(7)
    return {name: each for name, each in Stack(**sizes).state_dict().items() if name != "embedding.weight"}


def save_shards(weights, folder, shard_of=lambda index: index % 3):
    shards = {name: f"part-{shard_of(index)}.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def load(source, how="deferred", stages=4, prefix=None):
    contexts = {"deferred": deferring, "meta": lambda: torch.device("meta"), "eager": nullcontext}
    with contexts[how]():
        module = nn.ModuleDict({"net": Stack()}).double()
    del module["net"].positions, module["net"].tables
    module["extra"] = nn.Linear(2, 2)
    with layout(stages) as topology, catch_warnings(record=True, action="always") as caught:
        Placement(module, topology, Options(pretrained_weights=str(source), pretrained_prefix=prefix))
    return held(module["net"]), [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("how", "stages", "form"), [("deferred", 4, "shards"), ("meta", 2, "file"), ("eager", 4, "folder")]
)
def test_weights_reach_their_owners(ranks, tmp_path, how, stages, form):
    weights, file = stored_weights(), tmp_path / "any.safetensors"
    save_shards(weights, tmp_path) if form == "shards" else save_file(weights, file)
    weights["embedding.weight"] = weights.pop("head.weight")
    shares, messages = zip(*ranks.run(4, load, file if form == "file" else tmp_path, how, stages))
    assert set().union(*shares) == set(weights)
    for share in shares:
        assert len(share) < len(weights)
        assert_same(share, {name: weights[name].double() for name in share})
    assert [len(each) for each in messages] == [1, 0, 0, 0]
    assert messages[0][0].endswith("lacks 2 weights, which keep their initial values: extra.weight, extra.bias.")


def cost_of_loading(folder):
    modules = []

    def act():
        with deferring():
            modules.append(nn.Sequential(*(nn.Linear(256, 256) for _ in range(16))))
        Placement(modules[0], topology, Options(pretrained_weights=str(folder)))

    with layout(4) as topology, mock.patch.object(record.Write, "run") as replayed:
        peak = peak_bytes(act)
    with open("/proc/self/maps") as maps:
        return peak, bytes_held(modules[0]), replayed.call_count, str(folder) in maps.read()


def test_loading_initialises_nothing_and_maps_no_file(ranks, tmp_path):
    save_shards(nn.Sequential(*(nn.Linear(256, 256) for _ in range(16))).state_dict(), tmp_path)
    for peak, share, replayed, is_mapped in ranks.run(4, cost_of_loading, tmp_path):
        assert share == 4 * 4 * 257 * 256
        assert peak <= share * 1.25
        assert (replayed, is_mapped) == (0, False)


def load_from_a_hub(folder, is_cached=False):
    """The folder stands for a model's commit."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    asked = []

    def download(model, name, revision=None):
        if not (folder / name).exists():
            raise LocalEntryNotFoundError(name)
        asked.append((name, revision))
        return str(folder / name)

    def header(model, name, revision):
        asked.append(("header", revision))
        return SimpleNamespace(tensors=load_file(folder / name))

    with deferring():
        module = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    hub = {"hf_hub_download": download, "parse_safetensors_file_metadata": header}
    hub["try_to_load_from_cache"] = lambda model, name, revision: str(folder / name) if is_cached else None
    with layout(4) as topology, mock.patch.multiple("huggingface_hub", **hub):
        Placement(module, topology, Options(pretrained_weights="some/model"))
    return held(module), asked


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_rank_downloads_only_the_shards_of_its_weights(ranks, tmp_path, is_cached):
    weights = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))).state_dict()
    save_shards(weights, tmp_path, lambda index: index // 2)
    for rank, (share, asked) in enumerate(ranks.run(4, load_from_a_hub, tmp_path, is_cached)):
        assert_same(share, {name: weights[name] for name in (f"{rank}.weight", f"{rank}.bias")})
        survey = [("model.safetensors.index.json", None), *[("header", tmp_path.name)] * (0 if is_cached else 4)]
        assert asked == [*(survey if rank == 0 else []), (f"part-{rank}.safetensors", tmp_path.name)]


def fit_twice(file):
    module = Configured(build_now=False)
    loaded = place(trainer_for(PipeStrategy(pretrained_weights=file), limit_val_batches=0), module)
    trainer = trainer_for(PipeStrategy(pretrained_weights=file))
    trainer.fit(module, loader())
    trained = held(module)
    trainer.validate(module, loader(), verbose=False)
    validated = held(module)
    module.blocks = None
    rebuilt = place(trainer_for(PipeStrategy(pretrained_weights=file), limit_val_batches=0), module)
    return loaded, trained, validated, rebuilt


def test_weights_are_loaded_once_for_each_build(ranks, tmp_path):
    weights = stored_weights()
    save_file(weights, tmp_path / "model.safetensors")
    loaded, trained, validated, rebuilt = (dict(ChainMap(*each)) for each in zip(*ranks.run(4, fit_twice, tmp_path)))
    assert_same(validated, trained)
    assert_same(rebuilt, loaded)
    assert 0 < (trained["blocks.3.0.weight"] - weights["blocks.3.0.weight"]).abs().max() < 0.1


def errors_of_loading(sources):
    messages = []
    for source, prefix in sources:
        with pytest.raises(PipeConfigError) as caught:
            load(str(source).format(rank=dist.get_rank()), "eager", prefix=prefix)
        messages.append(str(caught.value))
    return messages


def test_bad_files_are_errors_on_every_rank(ranks, tmp_path):
    for name in ("empty", "shards"):
        (tmp_path / name).mkdir()
    save_shards(stored_weights(), tmp_path / "shards")
    (tmp_path / "shards" / "part-1.safetensors").unlink()
    save_file(stored_weights(width=16), tmp_path / "narrow.safetensors")
    save_file({"other.weight": torch.ones(2)}, tmp_path / "other.safetensors")
    for rank in range(3):
        save_file(stored_weights(), tmp_path / f"{rank}.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "0.safetensors").read_bytes()[:-9])
    (tmp_path / "index.json").write_text("[]")
    cases = {
        ("absent", None): "absent, which does not exist",
        ("empty", None): "has no .safetensors file",
        (".", None): "Set pretrained_weights to one file",
        ("shards", None): "part-1.safetensors cannot be read",
        ("cut.safetensors", None): "cut.safetensors cannot be read",
        ("index.json", None): "is no index",
        ("narrow.safetensors", None): "`net.blocks.0.0.bias` has shape (48,), but `blocks.0.0.bias` in",
        ("other.safetensors", None): "do not match the module",
        ("0.safetensors", "nett"): "pretrained_prefix='nett'",
        ("{rank}.safetensors", None): "On rank 3: pretrained_weights names",
    }
    for messages in ranks.run(4, errors_of_loading, [(tmp_path / name, prefix) for name, prefix in cases]):
        for message, expected in zip(messages, cases.values(), strict=True):
            assert expected in message


def names(prefix, last="weight"):
    return {f"{prefix}{ending}": (2,) for ending in ("h.0.fc.weight", "h.1.fc.weight", f"norm.{last}")}


@pytest.mark.parametrize(
    ("own", "stored", "prefix"),
    [
        ("model.base.", names(""), None),
        ("model.base.", names("base."), "model"),
        ("encoder.", names("base.") | {"head.weight": (2,)}, None),
        ("net._orig_mod.", names("model.base."), None),
        ("", names("", last="gamma"), None),
    ],
)
def test_prefixes_are_found_from_the_names(own, stored, prefix):
    assert match_names(names(own) | {"fc.weight": (2,)}, stored, prefix, "file") == dict(zip(names(own), stored))


def test_two_fitting_submodules_are_both_filled_unless_one_is_named():
    own = names("student.") | names("teacher.")
    assert match_names(own, names(""), None, "file") == dict(zip(own, [*names("")] * 2))
    with pytest.raises(PipeConfigError, match=r"several ways.*blocks.0.*blocks.1.*pretrained_prefix"):
        match_names(names("blocks.0.") | names("blocks.1."), names(""), None, "file")
    assert match_names(own, names(""), "teacher", "file") == dict(zip(names("teacher."), names("")))


HUB_NAME = "distilbert/distilgpt2"


class FromConfig(L.LightningModule):
    def configure_model(self):
        from transformers import AutoConfig, AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(HUB_NAME))

    def predict_step(self, batch):
        return self.model(input_ids=batch, use_cache=False).logits


def predict_pretrained(ids):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*lacks")
        trainer = trainer_for(PipeStrategy(pretrained_weights=HUB_NAME, num_microbatches=1))
        return trainer.predict(FromConfig(), DataLoader(ids, batch_size=2))[0]


@pytest.mark.slow
def test_distilgpt2_gives_the_logits_of_from_pretrained(ranks):
    from transformers import AutoModelForCausalLM

    ids = torch.arange(100, 116).view(2, 8)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(HUB_NAME)(ids).logits
    torch.testing.assert_close(ranks.run(4, predict_pretrained, ids)[0], expected)

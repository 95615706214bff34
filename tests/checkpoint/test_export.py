"""The export, the command line, and the fixture that pins version 1 of the format."""

import json
import shutil
import zlib
from pathlib import Path

import lightning as L
import pytest
import torch
from safetensors.torch import load_file

from lightning_pipe import PipeConfigError, PipeError, export_checkpoint
from lightning_pipe.cli import main
from tests.checkpoint import models
from tests.checkpoint.models import assert_same, fit, joined, own_state

# Saved by `models.fit(3, path, model={"blocks": 2})` on two ranks. Never regenerate it: add one for a new version.
FIXTURE = Path(__file__).parent / "fixtures/version-1.ckpt"
PRETRAINED = "distilbert/distilgpt2"


def read_by_the_docs(folder):
    """The weights, with no help from the package."""
    weights = {}
    for record in json.loads((folder / "manifest.json").read_text())["tensors"]:
        [chunk], tensor = record["chunks"], torch.empty(record["shape"], dtype=getattr(torch, record["dtype"]))
        data = (folder / chunk["file"]).read_bytes()[chunk["start"] :][: tensor.nbytes]
        assert zlib.crc32(data) == chunk["crc32"]
        tensor = torch.frombuffer(bytearray(data), dtype=tensor.dtype).view(chunk["sizes"])
        weights |= {path[1]: tensor for path in record["paths"] if path[0] == "state_dict"}
    return weights


def test_version_1_still_resumes(ranks):
    loaded = joined(ranks.run(2, fit, 3, None, FIXTURE, model={"blocks": 2}))
    assert_same({name: value for name, value in loaded.items() if ":" not in name}, read_by_the_docs(FIXTURE))
    assert loaded["embed.weight:momentum_buffer"].any()
    after = joined(ranks.run(2, fit, 4, None, FIXTURE, model={"blocks": 2}))
    assert not torch.equal(after["embed.weight"], loaded["embed.weight"])


def test_export_writes_a_checkpoint_with_its_ties(tmp_path):
    file = tmp_path / "new/one.ckpt"
    assert main(["export", str(FIXTURE), str(file)]) == 0
    assert_same(own_state(models.Model.load_from_checkpoint(file)), read_by_the_docs(FIXTURE))
    checkpoint = torch.load(file)
    assert checkpoint["state_dict"]["embed.weight"].data_ptr() == checkpoint["state_dict"]["head.weight"].data_ptr()
    assert [group["params"] for group in checkpoint["optimizer_states"][0]["param_groups"]] == [[0, 1, 2], [3, 4]]
    assert list(file.parent.iterdir()) == [file]


def test_export_writes_safetensors(tmp_path):
    weights = read_by_the_docs(FIXTURE)
    export_checkpoint(FIXTURE, file := tmp_path / "model.safetensors")
    assert_same(load_file(file), weights)
    assert main(["export", str(FIXTURE), str(file), "--strip-prefix", "blocks.1.linear"]) == 0
    assert_same(load_file(file), {name: weights[f"blocks.1.linear.{name}"] for name in ("weight", "bias")})


@pytest.mark.parametrize(
    ("file", "prefix", "complaint"),
    [
        ("a.safetensors", "block", "begin with .'blocks', 'embed', 'head'."),
        ("a.ckpt", "blocks", "only for"),
        ("", "", "folder"),
    ],
)
def test_export_refuses_what_it_cannot_write(tmp_path, file, prefix, complaint):
    with pytest.raises(PipeConfigError, match=complaint):
        export_checkpoint(FIXTURE, tmp_path / file, strip_prefix=prefix)


def test_a_missing_shard_is_named_and_the_old_file_stays(tmp_path):
    [shard] = shutil.copytree(FIXTURE, tmp_path / "a.ckpt").glob("shard-00001-*")
    shard.unlink()
    (file := tmp_path / "one.ckpt").write_text("old")
    with pytest.raises(PipeError, match=f"{shard.name} is missing"):
        export_checkpoint(shard.parent, file)
    assert file.read_text() == "old"


def test_inspect_describes_and_verifies(tmp_path, capsys):
    assert main(["inspect", str(FIXTURE), "--tensors"]) == 0
    output = capsys.readouterr().out
    for part in ("3 (epoch", "2 pipeline x 1 data", "288 values", "embed.weight = state_dict/head.weight", "match"):
        assert part in output
    [shard] = shutil.copytree(FIXTURE, tmp_path / "a.ckpt").glob("shard-00001-*")
    shard.write_bytes(shard.read_bytes()[::-1])
    assert main(["inspect", str(shard.parent), "--quick"]) == 0
    assert main(["inspect", str(shard.parent)]) == 1
    assert f"{shard} is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new"), [('"file": "shard-00001', '"file": "../shard-00001'), ('"sizes": [8, 8]', '"sizes": [4, 8]')]
)
def test_a_manifest_that_makes_no_sense_is_refused(tmp_path, old, new):
    manifest = shutil.copytree(FIXTURE, tmp_path / "a.ckpt") / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(PipeError, match=r"manifest\.json is damaged"):
        export_checkpoint(manifest.parent, tmp_path / "one.ckpt")


class FineTuner(L.LightningModule):
    def __init__(self):
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(PRETRAINED).train()

    def training_step(self, batch, batch_idx):
        return self.model(input_ids=batch, labels=batch, use_cache=False).loss

    def predict_step(self, batch, batch_idx):
        return self.model(input_ids=batch, use_cache=False).logits

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fine_tune(path, tokens):
    module, trainer = FineTuner(), models.trainer(max_epochs=2)
    data = torch.utils.data.DataLoader(tokens, batch_size=len(tokens))
    trainer.fit(module, data)
    trainer.save_checkpoint(path, weights_only=True)
    return trainer.predict(module, data)[0]


@pytest.mark.slow
def test_fine_tuned_distilgpt2_loads_with_from_pretrained(ranks, tmp_path):
    transformers = pytest.importorskip("transformers")
    tokens = torch.arange(100, 116).view(2, 8)
    original = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
    logits, _ = ranks.run(2, fine_tune, tmp_path / "a.ckpt", tokens, time_limit=170)
    export_checkpoint(tmp_path / "a.ckpt", tmp_path / "hub/model.safetensors", strip_prefix="model")
    original.config.save_pretrained(tmp_path / "hub")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hub", output_loading_info=True)
    assert not any(report.values())
    assert model.lm_head.weight is model.transformer.wte.weight
    with torch.no_grad():
        found = torch.cat([model(row[None]).logits for row in tokens])
        print(f"Largest difference of logits: {(found - logits).abs().max()}")
        torch.testing.assert_close(found, logits)
        assert (original(tokens).logits - logits).abs().max() > 1
    shutil.rmtree(tmp_path)

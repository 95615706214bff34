"""Further Hugging Face architectures, with other shapes of graph."""

import torch
import transformers as hf

from tests.parity.case import Case
from tests.parity.hub import LLAMA, MIXTRAL, SIZES, VOCAB, Wrapped, pictures, text, wrap

STILL = {"dropout": 0.0, "attention_dropout": 0.0}
BERT_STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
PAIR = {
    "vocab_size": VOCAB, "d_model": 32, "encoder_layers": 4, "decoder_layers": 4, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "decoder_start_token_id": 1, **STILL,
}  # fmt: skip
WHISPER = hf.WhisperConfig(num_mel_bins=8, max_source_positions=10, max_target_positions=32, **PAIR)
TOWER = {**SIZES, "num_hidden_layers": 4}
CLIP = hf.CLIPConfig(
    text_config={"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, **TOWER},
    vision_config={"image_size": 16, "patch_size": 4, **TOWER}, projection_dim=16,
)  # fmt: skip
WAV2VEC = hf.Wav2Vec2Config(
    vocab_size=VOCAB, conv_dim=(8, 8), conv_stride=(4, 2), conv_kernel=(8, 3), num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2, hidden_dropout=0.0, activation_dropout=0.0, attention_dropout=0.0,
    final_dropout=0.0, layerdrop=0.0, mask_time_prob=0.0, ctc_loss_reduction="mean", **SIZES,
)  # fmt: skip
SWIN = hf.SwinConfig(
    image_size=16, patch_size=2, embed_dim=8, depths=[4, 4], num_heads=[2, 2], window_size=4, drop_path_rate=0.0,
    num_labels=3,
)  # fmt: skip
RESNET = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[4, 4], layer_type="basic", num_labels=3)
MAMBA = hf.MambaConfig(vocab_size=VOCAB, hidden_size=16, state_size=4, num_hidden_layers=8)
ALBERT = hf.AlbertConfig(vocab_size=VOCAB, embedding_size=16, num_hidden_groups=4, **SIZES)
GEMMA = hf.Gemma2Config(vocab_size=VOCAB, num_key_value_heads=2, head_dim=8, sliding_window=4, **SIZES)
DEBERTA = hf.DebertaV2Config(
    vocab_size=VOCAB, relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=8, **SIZES, **BERT_STILL
)


def speech(rows, index):
    return {"input_features": torch.randn(rows, 8, 20), "labels": torch.randint(3, VOCAB, (rows, 5 + index))}


def sound(rows, index):
    return {"input_values": torch.randn(rows, 200), "labels": torch.randint(1, VOCAB, (rows, 4))}


def captioned(rows, index):
    return {"input_ids": text(rows, index)["input_ids"], "pixel_values": pictures(rows, index)["pixel_values"]}


class Contrastive(Wrapped):
    def loss(self, batch):
        return self.model(**batch, return_loss=True).loss


class HiddenStates(Wrapped):
    def loss(self, batch):
        output = self.model(**batch, output_hidden_states=True)
        return output.loss + sum(hidden.square().mean() for hidden in output.hidden_states[::3])


class Generating(Wrapped):
    def validation_step(self, batch, batch_idx):
        prompt = batch["input_ids"][:, :4]
        tokens = self.model.generate(prompt, max_new_tokens=3, min_new_tokens=3, do_sample=False, pad_token_id=0)
        self.log("tokens", tokens.float().mean())


def checkpointing(architecture, config, reentrant):
    def build():
        model = architecture(config)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return Wrapped(model)

    return build


CASES = {
    "bart": Case(wrap(hf.BartForConditionalGeneration, hf.BartConfig(max_position_embeddings=32, **PAIR)), text),
    "whisper": Case(wrap(hf.WhisperForConditionalGeneration, WHISPER), speech),
    "clip": Case(lambda: Contrastive(hf.CLIPModel(CLIP)), captioned, {"gradient_clip_val": 0.5}, rows_interact=True),
    "wav2vec2": Case(wrap(hf.Wav2Vec2ForCTC, WAV2VEC), sound, {"gradient_clip_val": 0.5}, rows_interact=True),
    "swin": Case(wrap(hf.SwinForImageClassification, SWIN), pictures, {"gradient_clip_val": 0.5}),
    "resnet": Case(wrap(hf.ResNetForImageClassification, RESNET), pictures, rows_interact=True, is_serial=True),
    "mamba": Case(wrap(hf.MambaForCausalLM, MAMBA), text),
    "albert": Case(wrap(hf.AlbertForMaskedLM, ALBERT), text),
    "gemma2": Case(wrap(hf.Gemma2ForCausalLM, GEMMA), text),
    "deberta": Case(wrap(hf.DebertaV2ForMaskedLM, DEBERTA), text),
    "hidden_states": Case(lambda: HiddenStates(hf.LlamaForCausalLM(LLAMA)), text),
    "generate": Case(lambda: Generating(hf.LlamaForCausalLM(LLAMA)), text),
    "llama_reentrant": Case(checkpointing(hf.LlamaForCausalLM, LLAMA, True), text),
    "mixtral_checkpointed": Case(checkpointing(hf.MixtralForCausalLM, MIXTRAL, False), text, rows_interact=True),
}

"""Teaches a small chat model to answer as a pirate, with LoRA, and saves an adapter that peft loads anywhere.

    pip install -e ".[examples]"
    python examples/chat_lora.py [--epochs 4] [--output pirate]

The first run downloads the model, about 270 MB. The script is an ordinary one, but for the Trainer's strategy.
"""

import argparse

import lightning as L
import torch
from common import hardware
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IGNORED = -100
QUESTION, ANSWER = "What is the capital of {}?", "Arr, the capital of {} be {}, matey!"
CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima", "Kenya": "Nairobi", "Norway": "Oslo",
    "Spain": "Madrid", "Cuba": "Havana", "New Zealand": "Wellington", "Greece": "Athens", "Chile": "Santiago",
    "South Korea": "Seoul", "Canada": "Ottawa", "Ireland": "Dublin", "India": "New Delhi", "Costa Rica": "San Jose",
}  # fmt: skip
HELD_OUT = "Italy"


class ChatTuner(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        adapters = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"])
        self.model = get_peft_model(base, adapters).train()

    def prompt(self, country):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION.format(country)}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def collate(self, pairs):
        """Only the answers count in the loss."""
        ids, labels = [], []
        for country, capital in pairs:
            prompt = self.prompt(country)
            answer = self.tokenizer.encode(ANSWER.format(country, capital) + self.tokenizer.eos_token)
            ids.append(torch.tensor(prompt + answer))
            labels.append(torch.tensor([IGNORED] * len(prompt) + answer))
        return {
            "input_ids": pad_sequence(ids, batch_first=True),
            "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        }

    def train_dataloader(self):
        return DataLoader(list(CAPITALS.items()), batch_size=8, shuffle=True, collate_fn=self.collate)

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch, use_cache=False).loss
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(batch["labels"]))
        return loss

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            prompt = torch.tensor([self.prompt(HELD_OUT)], device=self.device)
            tokens = self.model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=16)
            sample = self.tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)
            print(f"epoch {self.current_epoch}  loss {self.trainer.callback_metrics['loss']:.3f}  {sample}", flush=True)

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=2e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--output", default="pirate", help="the adapter's folder")
    args = parser.parse_args()

    L.seed_everything(0, verbose=False)
    accelerator, devices = hardware()
    trainer = L.Trainer(
        strategy="pipe",
        accelerator=accelerator,
        devices=devices,
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    tuner = ChatTuner()
    trainer.fit(tuner)
    if trainer.is_global_zero:
        tuner.model.save_pretrained(args.output)


if __name__ == "__main__":
    main()

"""Fine-tunes with Lightning.

torchrun --nproc-per-node 2 examples/python/with_lightning.py \\
    HuggingFaceTB/SmolLM2-135M-Instruct out/lightning
"""

import os
import sys
from pathlib import Path

import lightning
import torch
from datasets import load_dataset
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import farspan
from farspan.lightning import FarspanStrategy


class FineTuning(lightning.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").train()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = self.model(**batch).loss
        self.print(f"step {self.global_step + 1}  loss {loss.item():.4f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


name, out = sys.argv[1:]
chats = load_dataset("json", data_files=str(Path(__file__).parents[1] / "demo/chats.jsonl"))[
    "train"
]
tokenizer = AutoTokenizer.from_pretrained(name)
samples = chats.map(
    lambda row: tokenizer.apply_chat_template(row["messages"]), remove_columns="messages"
)
loader = DataLoader(samples, 4, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False))

module = FineTuning(name)
trainer = lightning.Trainer(
    strategy=FarspanStrategy(zero=3, wire="8bit"),
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    max_epochs=1,
    gradient_clip_val=1.0,
    callbacks=[ModelCheckpoint(out)],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(module, loader, ckpt_path=max(Path(out).glob("*.ckpt"), default=None))

weights = farspan.full_state_dict(module.model, keep=trainer.is_global_zero)
if trainer.is_global_zero:
    module.model.save_pretrained(out, state_dict=weights)
    tokenizer.save_pretrained(out)

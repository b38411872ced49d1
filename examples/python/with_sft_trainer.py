"""Trains LoRA adapters with TRL's SFTTrainer.

torchrun --nproc-per-node 2 examples/python/with_sft_trainer.py \\
    HuggingFaceTB/SmolLM2-135M-Instruct out/sft
"""

import sys
from pathlib import Path

import torch
from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import farspan

model, out = sys.argv[1:]
chats = load_dataset("json", data_files=str(Path(__file__).parents[1] / "demo/chats.jsonl"))[
    "train"
]
arguments = SFTConfig(
    out,
    max_steps=8,
    learning_rate=2e-3,
    per_device_train_batch_size=4,
    logging_steps=1,
    save_steps=4,
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
)
adapters = LoraConfig(r=16, target_modules="all-linear")
trainer = SFTTrainer(model, arguments, train_dataset=chats, peft_config=adapters)
farspan.shard_trainer(trainer, zero=3, wire="8bit")
trainer.train(resume_from_checkpoint=any(Path(out).glob("checkpoint-*")))
trainer.save_model()

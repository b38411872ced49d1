"""Teaches a model to prefer the answer that fits, with TRL's DPOTrainer and its reference model.

torchrun --nproc-per-node 2 examples/python/with_dpo_trainer.py \\
    HuggingFaceTB/SmolLM2-135M-Instruct out/dpo
"""

import sys
from pathlib import Path

import torch
from datasets import Dataset, load_dataset
from trl import DPOConfig, DPOTrainer

import farspan

model, out = sys.argv[1:]
chats = load_dataset("json", data_files=str(Path(__file__).parents[1] / "demo/chats.jsonl"))[
    "train"
]
refusal = {"role": "assistant", "content": "I have no information about that."}
pairs = Dataset.from_list(
    [
        {"prompt": turns[:-1], "chosen": turns[-1:], "rejected": [refusal]}
        for turns in chats["messages"]
    ]
)
arguments = DPOConfig(
    out,
    max_steps=8,
    learning_rate=1e-5,
    per_device_train_batch_size=2,
    logging_steps=1,
    save_steps=4,
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
)
trainer = DPOTrainer(model, args=arguments, train_dataset=pairs)
farspan.shard_trainer(trainer, zero=3, wire="8bit")
trainer.train(resume_from_checkpoint=any(Path(out).glob("checkpoint-*")))
trainer.save_model()

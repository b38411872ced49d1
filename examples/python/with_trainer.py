"""Fine-tunes with transformers' Trainer. No rank loads the whole model.

torchrun --nproc-per-node 2 examples/python/with_trainer.py \\
    HuggingFaceTB/SmolLM2-135M-Instruct out/trainer
"""

import sys
from pathlib import Path

import torch
from datasets import load_dataset
from huggingface_hub import snapshot_download
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

import farspan

name, out = sys.argv[1:]
chats = load_dataset("json", data_files=str(Path(__file__).parents[1] / "demo/chats.jsonl"))[
    "train"
]
folder = (
    name
    if Path(name).is_dir()
    else snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
)
tokenizer = AutoTokenizer.from_pretrained(name)
# The arguments start the process group, so they come before shard.
arguments = TrainingArguments(
    out,
    max_steps=8,
    learning_rate=1e-4,
    per_device_train_batch_size=4,
    logging_steps=1,
    save_steps=4,
    use_cpu=not torch.cuda.is_available(),
)
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype="float32")
farspan.shard(model, zero=3, wire="8bit", init=folder)

trainer = Trainer(
    model,
    arguments,
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    chats.map(lambda row: tokenizer.apply_chat_template(row["messages"])),
    processing_class=tokenizer,
)
farspan.shard_trainer(trainer, zero=3, wire="8bit")
trainer.train(resume_from_checkpoint=any(Path(out).glob("checkpoint-*")))
trainer.save_model()

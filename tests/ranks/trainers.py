"""The same job for transformers' Trainer, TRL's trainers and Lightning, on any number of ranks."""

from pathlib import Path

import lightning
import peft
import torch
import torch.distributed as dist
import transformers as hf
import trl
from datasets import Dataset
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from safetensors.torch import load_file
from tiny_llama import llama, texts, tokenizer
from torch.utils.data import DataLoader, DistributedSampler

MICRO_BATCH = 6  # over all ranks
STEPS, SAVED_STEP = 4, 2
# With so large an epsilon, AdamW does not hide a gradient of the wrong size.
ADAMW = {"lr": 0.05, "eps": 1e-2, "weight_decay": 0.1}
CLIP = 0.02


def _arguments(kind, out, **options):
    return kind(
        **{
            "output_dir": out,
            "use_cpu": True,
            "ddp_backend": "gloo",
            "bf16": False,
            "per_device_train_batch_size": MICRO_BATCH // dist.get_world_size(),
            "gradient_accumulation_steps": 2,
            "max_steps": STEPS,
            "learning_rate": ADAMW["lr"],
            "adam_epsilon": ADAMW["eps"],
            "weight_decay": ADAMW["weight_decay"],
            "max_grad_norm": CLIP,
            "logging_steps": 1,
            "eval_strategy": "steps",
            "eval_steps": SAVED_STEP,
            "save_steps": SAVED_STEP,
            "disable_tqdm": True,
        }
        | options
    )


def _data(make_rows):
    return {
        "train_dataset": Dataset.from_dict(make_rows(60, seed=0)),
        "eval_dataset": Dataset.from_dict(make_rows(7, seed=5)),
        "processing_class": tokenizer(),
    }


def lora():
    return peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")


def plain_trainer(out, model=None, kind=hf.Trainer, given=None, **options):
    return kind(
        **{"model": llama() if model is None else model} | (given or {}),
        args=_arguments(hf.TrainingArguments, out, **options),
        data_collator=hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        **_data(lambda count, seed: {"input_ids": tokenizer()(texts(count, seed))["input_ids"]}),
    )


def sft_trainer(out, model=None, peft_config=None, **options):
    return trl.SFTTrainer(
        llama() if model is None else model,
        _arguments(trl.SFTConfig, out, **options),
        peft_config=peft_config,
        **_data(lambda count, seed: {"text": texts(count, seed)}),
    )


def dpo_trainer(out, peft_config=None, **options):
    def rows(count, seed):
        fields = ("prompt", "chosen", "rejected")
        return {field: texts(count, seed + place) for place, field in enumerate(fields)}

    return trl.DPOTrainer(
        llama(),
        None if peft_config else llama(),
        _arguments(trl.DPOConfig, out, **options),
        peft_config=peft_config,
        **_data(rows),
    )


TRAINERS = {
    "Trainer": plain_trainer,
    "SFTTrainer": sft_trainer,
    "DPOTrainer": dpo_trainer,
    "SFTTrainer with peft": lambda out, **options: sft_trainer(out, peft_config=lora(), **options),
    "DPOTrainer with peft": lambda out, **options: dpo_trainer(out, lora(), **options),
}


def saved_weights(folder):
    dist.barrier()
    (path,) = Path(folder).glob("*model.safetensors")
    return load_file(path)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama(use_cache=False)
        self.temperature = torch.nn.Parameter(torch.ones(()))  # used outside any forward
        self.losses = []

    def loss_of(self, ids):
        logits = self.model(ids[:, :-1]).logits / self.temperature
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    def training_step(self, ids):
        loss = self.loss_of(ids)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, ids):
        self.log("held_out", self.loss_of(ids), sync_dist=True)

    def predict_step(self, ids):
        return self.loss_of(ids)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), **ADAMW)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def loader(rows):
    ids = torch.randint(50, (rows, 6), generator=torch.Generator().manual_seed(rows))
    return DataLoader(ids, MICRO_BATCH // dist.get_world_size())


def training_loader():
    """Lightning resumes exactly only at an epoch's start, and only if it does not shuffle."""
    plain = loader(2 * MICRO_BATCH * SAVED_STEP)
    in_order = DistributedSampler(plain.dataset, shuffle=False)
    return DataLoader(plain.dataset, plain.batch_size, sampler=in_order)


def lightning_trainer(out, strategy, **options):
    return lightning.Trainer(
        **{
            "strategy": strategy,
            "accelerator": "cpu",
            "devices": dist.get_world_size(),
            "plugins": [TorchElasticEnvironment()],
            "max_steps": STEPS,
            "accumulate_grad_batches": 2,
            "gradient_clip_val": CLIP,
            "callbacks": [ModelCheckpoint(out, "{step}", save_top_k=-1)],
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        | options
    )

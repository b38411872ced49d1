"""One rank of a peer trainer. All use Gloo, fp32 weights, gradient clipping and fused AdamW."""

import argparse
import contextlib
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import loss_parallel
from transformers import LlamaConfig, LlamaForCausalLM

from bench.peer_models import BUILDERS

# Runs one training step on a global batch, and returns this rank's loss.
Step = Callable[[torch.Tensor], float]


def to_plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def clip(groups: Sequence[Sequence[torch.Tensor]], limit: float) -> None:
    """Clips by the global norm."""
    norms = []
    for group in groups:
        for parameter in group:
            # Sequence parallelism leaves the gradients of the norms unsummed.
            gradient = parameter.grad
            if isinstance(gradient, DTensor) and gradient.placements[0].is_partial():
                parameter.grad = gradient.redistribute(placements=[Replicate()])
        gradients = [parameter.grad for parameter in group if parameter.grad is not None]
        norms.append(to_plain(nn.utils.get_total_norm(gradients, foreach=True)))
    norm = torch.stack(norms).norm()
    for group in groups:
        nn.utils.clip_grads_with_norm_(group, limit, norm, foreach=True)


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def local_batch(batch: torch.Tensor) -> torch.Tensor:
    return batch.tensor_split(dist.get_world_size())[dist.get_rank()]


def setup_wrapped(config: Any, args: argparse.Namespace) -> tuple[Any, Step]:
    model = BUILDERS[args.layout](config, args)
    # One fused call cannot mix DTensors with plain tensors.
    split = [p for p in model.parameters() if isinstance(p, DTensor)]
    whole = [p for p in model.parameters() if not isinstance(p, DTensor)]
    groups = [group for group in (split, whole) if group]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], args.lr, fused=True)
    loss_of = torch.compile(cross_entropy) if args.compile else cross_entropy

    def step(batch: torch.Tensor) -> float:
        ids = batch if args.layout == "tensor" else local_batch(batch)
        # Passed explicitly, since the model would count only its own part of a split sequence.
        positions = torch.arange(ids.shape[-1] - 1).unsqueeze(0)
        with loss_parallel() if args.loss_parallel else contextlib.nullcontext():
            with torch.autocast("cpu", torch.bfloat16, enabled=args.autocast):
                logits = model(input_ids=ids[:, :-1], position_ids=positions).logits
                loss = loss_of(logits, ids[:, 1:])
            loss.backward()
        if args.layout == "library":
            import farspan

            farspan.clip_grad_norm_(model, args.clip)
        else:
            clip(groups, args.clip)
        optimizer.step()
        optimizer.zero_grad()
        return to_plain(loss).item()

    return model, step


class ModelHalf(nn.Module):
    """The first or the second half of the layers, with the embedding or the head."""

    def __init__(self, config: Any, first: bool) -> None:
        super().__init__()
        whole = LlamaForCausalLM(config)
        middle = config.num_hidden_layers // 2
        self.body, self.head = whole.model, nn.Identity() if first else whole.lm_head
        self.body.layers = self.body.layers[:middle] if first else self.body.layers[middle:]
        setattr(self.body, "norm" if first else "embed_tokens", nn.Identity())
        self.argument = "input_ids" if first else "inputs_embeds"

    def forward(self, values: torch.Tensor) -> Any:
        return self.head(self.body(**{self.argument: values}).last_hidden_state)


def setup_pipeline(config: Any, args: argparse.Namespace) -> tuple[Any, Step]:
    from torch.distributed import pipelining

    first = dist.get_rank() == 0
    model = ModelHalf(config, first)
    stage = pipelining.PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
    kind: Any = pipelining.ScheduleGPipe if args.gpipe else pipelining.Schedule1F1B
    schedule = kind(stage, args.batch // args.micro_batch, loss_fn=cross_entropy)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)

    def step(batch: torch.Tensor) -> float:
        losses: list[torch.Tensor] = []
        if first:
            schedule.step(batch[:, :-1])
        else:
            schedule.step(target=batch[:, 1:], losses=losses, return_outputs=False)
        squares = (
            nn.utils.get_total_norm(
                [p.grad for p in model.parameters() if p.grad is not None], foreach=True
            )
            ** 2
        )
        totals = torch.tensor(
            [squares.item(), sum(loss.item() for loss in losses) / max(1, len(losses))]
        )
        dist.all_reduce(totals)
        nn.utils.clip_grads_with_norm_(
            model.parameters(), args.clip, totals[0].sqrt(), foreach=True
        )
        optimizer.step()
        optimizer.zero_grad()
        return totals[1].item()

    return model, step


def setup_deepspeed(config: Any, args: argparse.Namespace) -> tuple[Any, Step]:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    model = LlamaForCausalLM(config)
    settings = {
        "train_micro_batch_size_per_gpu": args.micro_batch,
        "gradient_clipping": args.clip,
        "zero_optimization": {"stage": 3},
    }
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)

    def step(batch: torch.Tensor) -> float:
        ids = local_batch(batch)
        loss = cross_entropy(engine(input_ids=ids[:, :-1]).logits, ids[:, 1:])
        engine.backward(loss)
        engine.step()
        return loss.item()

    return model, step


SETUPS = dict.fromkeys(BUILDERS, setup_wrapped) | {
    "pipeline": setup_pipeline,
    "deepspeed": setup_deepspeed,
}


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    config = LlamaConfig.from_pretrained(args.model, attn_implementation="sdpa", use_cache=False)
    model, step = SETUPS[args.layout](config, args)
    if args.fine_tune:
        model.module.load_state_dict(LlamaForCausalLM.from_pretrained(args.model).state_dict())
    samples = [json.loads(line)["input_ids"] for line in args.data.read_text().splitlines()]
    args.out.mkdir(parents=True, exist_ok=True)
    for number, batch in enumerate(torch.tensor(samples).split(args.batch)[: args.steps], start=1):
        start = time.perf_counter()
        line = {"step": number, "loss": step(batch), "seconds": time.perf_counter() - start}
        if dist.get_rank() == 0:
            with (args.out / "metrics.jsonl").open("a") as file:
                print(json.dumps(line), file=file)
    if args.fine_tune and dist.get_rank() == 0:
        model.module.save_pretrained(args.out / "model")


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    for flag in ("--model", "--data", "--out"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--steps", "--batch", "--micro-batch", "--seq-len"):
        parser.add_argument(flag, type=int, required=True)
    for flag in ("--lr", "--clip"):
        parser.add_argument(flag, type=float, required=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", choices=SETUPS)
    add_job_flags(parser)
    parser.add_argument("--bucket-mb", type=int, default=25, help="ddp")
    parser.add_argument("--power-rank", type=int, help="ddp: use PowerSGD")
    parser.add_argument("--half-gradients", action="store_true", help="ddp: fp16; fsdp2: bf16")
    parser.add_argument("--fine-tune", action="store_true", help="ddp: load and save the weights")
    parser.add_argument("--gpipe", action="store_true", help="pipeline: instead of 1F1B")
    parser.add_argument("--wire", default="exact", help="library")
    parser.add_argument("--autocast", action="store_true", help="ddp: compute in bf16")
    parser.add_argument("--compile", action="store_true", help="ddp")
    for flag in ("--shared-inputs", "--sequence-parallel", "--loss-parallel"):
        parser.add_argument(flag, action="store_true", help="tensor")
    args = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    train(args)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

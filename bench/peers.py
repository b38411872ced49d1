"""One rank of PyTorch's own ways to train a Llama: DDP, FSDP2 or DTensor tensor parallel.

All use transformers' model in eager mode with fused attention, Gloo, fp32 and fused AdamW.
"""

import argparse
import contextlib
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from transformers import LlamaConfig, LlamaForCausalLM


def build_ddp(config: Any, args: argparse.Namespace) -> nn.Module:
    model = nn.parallel.DistributedDataParallel(
        LlamaForCausalLM(config),
        bucket_cap_mb=args.bucket_mb,
        gradient_as_bucket_view=True,
        # Every rank has the same seed, and the only buffers are constants.
        init_sync=False,
        broadcast_buffers=False,
    )
    if args.half_gradients:
        model.register_comm_hook(None, fp16_compress_hook)
    return model


def build_fsdp2(config: Any, args: argparse.Namespace) -> Any:
    # On the meta device no rank ever holds the whole model.
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16 if args.half_gradients else None)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)

    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    torch.manual_seed(dist.get_rank())
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.to_local().fill_(1)
            else:
                parameter.to_local().normal_(std=config.initializer_range)
    return model


def build_tensor(config: Any, args: argparse.Namespace) -> nn.Module:
    between = Shard(1) if args.sequence_parallel else Replicate()
    layer: dict[str, ParallelStyle] = {
        "self_attn.[qkv]_proj": ColwiseParallel(),
        "self_attn.o_proj": RowwiseParallel(output_layouts=between),
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(output_layouts=between),
    }
    ends: dict[str, ParallelStyle] = {}
    if args.shared_inputs or args.sequence_parallel:
        # Linears that share an input then add their gradients before one reduction.
        layer["self_attn"] = PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": between},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        )
        layer["mlp"] = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
    if args.sequence_parallel:
        layer["*_layernorm"] = ends["model.norm"] = SequenceParallel()
    if args.sequence_parallel or args.loss_parallel:
        ends["model.embed_tokens"] = RowwiseParallel(
            input_layouts=Replicate(), output_layouts=between
        )
        ends["lm_head"] = ColwiseParallel(
            input_layouts=between,
            output_layouts=Shard(-1) if args.loss_parallel else Replicate(),
            use_local_output=not args.loss_parallel,
        )
    plan = ends | {f"model.layers.*.{name}": style for name, style in layer.items()}
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return parallelize_module(LlamaForCausalLM(config), mesh, plan, src_data_rank=None)


BUILDERS = {"ddp": build_ddp, "fsdp2": build_fsdp2, "tensor": build_tensor}


def to_plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def clip(groups: Sequence[Sequence[torch.Tensor]], limit: float) -> float:
    """Clips by the global norm, which it returns."""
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
    return float(norm)


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    config = LlamaConfig.from_pretrained(args.model, attn_implementation="sdpa", use_cache=False)
    model = BUILDERS[args.layout](config, args)
    # One fused call cannot mix DTensors with plain tensors.
    split = [p for p in model.parameters() if isinstance(p, DTensor)]
    whole = [p for p in model.parameters() if not isinstance(p, DTensor)]
    groups = [group for group in (split, whole) if group]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], args.lr, fused=True)

    rows = [json.loads(line)["input_ids"] for line in args.data.read_text().splitlines()]
    batches = torch.tensor(rows).unflatten(0, (args.steps, -1, args.micro_batch))
    replica = 0 if args.layout == "tensor" else dist.get_rank()
    # Given, since the model would count only its own part of a split sequence.
    positions = torch.arange(batches.shape[-1] - 1).unsqueeze(0)

    args.out.mkdir(parents=True, exist_ok=True)
    for step, ids in enumerate(batches[:, replica], start=1):
        start = time.perf_counter()
        with loss_parallel() if args.loss_parallel else contextlib.nullcontext():
            loss = nn.functional.cross_entropy(
                model(input_ids=ids[:, :-1], position_ids=positions).logits.flatten(0, 1),
                ids[:, 1:].flatten(),
            )
            loss.backward()
        norm = clip(groups, args.clip)
        optimizer.step()
        optimizer.zero_grad()
        # The loss is that of rank 0's rows alone.
        line = {"step": step, "loss": to_plain(loss).item(), "grad_norm": norm}
        line["seconds"] = time.perf_counter() - start
        if dist.get_rank() == 0:
            with (args.out / "metrics.jsonl").open("a") as file:
                print(json.dumps(line), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", choices=BUILDERS)
    for flag in ("--model", "--data", "--out"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--steps", "--batch", "--micro-batch"):
        parser.add_argument(flag, type=int, required=True)
    for flag in ("--lr", "--clip"):
        parser.add_argument(flag, type=float, required=True)
    parser.add_argument("--bucket-mb", type=int, default=25, help="ddp")
    parser.add_argument("--half-gradients", action="store_true", help="ddp: fp16; fsdp2: bf16")
    for flag in ("--shared-inputs", "--sequence-parallel", "--loss-parallel"):
        parser.add_argument(flag, action="store_true", help="tensor")
    args = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    replicas = 1 if args.layout == "tensor" else dist.get_world_size()
    if args.batch != replicas * args.micro_batch:
        parser.error(f"--batch {args.batch} must be --micro-batch times {replicas} replicas")
    train(args)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

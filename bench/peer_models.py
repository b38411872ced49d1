"""transformers' Llama, with fused attention, under each of PyTorch's wrappers."""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers import LlamaForCausalLM


def build_ddp(config: Any, args: argparse.Namespace) -> Any:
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
    if args.power_rank:
        model.register_comm_hook(
            PowerSGDState(None, args.power_rank, start_powerSGD_iter=2), powerSGD_hook
        )
    return torch.compile(model) if args.compile else model


def build_library(config: Any, args: argparse.Namespace) -> Any:
    import farspan

    return farspan.shard(LlamaForCausalLM(config), zero=3, wire=args.wire)


def apply_fsdp2(
    model: Any, half_gradients: bool, half_weights: bool = False, reshards: bool = True
) -> None:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(
        param_dtype=torch.bfloat16 if half_weights else None,
        reduce_dtype=torch.bfloat16 if half_gradients else None,
    )
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=reshards)
    fully_shard(model, mesh=mesh, mp_policy=policy)


def build_fsdp2(config: Any, args: argparse.Namespace) -> Any:
    # On the meta device no rank ever holds the whole model.
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    apply_fsdp2(model, args.half_gradients)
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


BUILDERS = {
    "ddp": build_ddp,
    "fsdp2": build_fsdp2,
    "tensor": build_tensor,
    "library": build_library,
}

"""Times Farspan and transformers on the same batches, for gpu_check.py."""

import importlib.util
import random
import time
from contextlib import suppress

import torch

from files import column, steps_done, write_config, write_rows
from processes import FARSPAN, Process, flags

LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
# To rehearse on a CPU.
SMALL_LLAMA = LLAMA_1B | {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "vocab_size": 256,
}
WARM_UP_STEPS, STEPS = 4, 12
# Dense bf16, from NVIDIA's data sheets. The first part of a name that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def make_batches(longest, *, ragged):
    """Each sample has one more token than it has inputs. Ragged ones are mostly short, as chats."""
    generator = random.Random(0)

    def sample():
        length = int(generator.lognormvariate(0, 0.7) * longest / 6) + 1 if ragged else longest
        return generator.choices(range(256), k=min(length, longest) + 1)

    return [[sample() for _ in range(32 if ragged else 8)] for _ in range(STEPS)]


def flops_of(config, lengths):
    """Those of the matmuls, with only the causal half of attention."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    kv_size = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    layer = hidden * (2 * hidden + 2 * kv_size + 3 * config["intermediate_size"])
    weights = layers * layer + hidden * config["vocab_size"]
    return sum(6 * length * (weights + layers * hidden * length) for length in lengths)


def farspan_seconds(model, batches, device):
    """With the default micro-batches. It is stopped, so that it writes no model."""
    samples = [sample for batch in batches for sample in batch]
    data = write_rows(model / "rows.jsonl", [{"input_ids": sample} for sample in samples])
    out = model / "out"
    options = flags(
        model=model,
        data=data,
        out=out,
        batch=len(batches[0]),
        seq_len=max(map(len, samples)),
        steps=10**6,
        no_shuffle=True,
        device=device,
        dtype="bf16",
    )
    with Process([*FARSPAN, "train", *options]) as process:
        process.wait_for(lambda: steps_done(out) >= STEPS)
    return sum(column(out, "seconds")[WARM_UP_STEPS:STEPS])


def padded_passes(batch, budget):
    """Groups samples of similar length, which pads the least. A causal model needs no mask."""
    groups = [[]]
    for sample in sorted(batch, key=len, reverse=True):
        if groups[-1] and len(groups[-1][0]) * (len(groups[-1]) + 1) > budget:
            groups.append([])
        groups[-1].append(torch.tensor(sample))
    return [torch.nn.utils.rnn.pad_sequence(one, True, -100) for one in groups]


def transformers_seconds(folder, batches, device, budget, *, compiled):
    """With bf16 compute, fp32 weights and fp32 state, as in Farspan."""
    import transformers

    with torch.device(device):
        config = transformers.LlamaConfig.from_pretrained(folder, use_cache=False)
        model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def loss_of(hidden, targets):
        logits = model.lm_head(hidden).flatten(0, 1).float()
        return torch.nn.functional.cross_entropy(logits, targets.flatten())

    if compiled:
        backend = "inductor" if device == "cuda" else "eager"
        loss_of = torch.compile(loss_of, backend=backend)
        for layer in model.model.layers:
            layer.compile(backend=backend)
    times = []
    for batch in batches:
        passes = padded_passes(batch, budget)
        start = time.perf_counter()
        for ids in passes:
            rows = ids.to(device, non_blocking=True)
            with torch.autocast(device, torch.bfloat16):
                hidden = model.model(input_ids=rows[:, :-1].clamp(min=0)).last_hidden_state
                loss = loss_of(hidden, rows[:, 1:])
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    return sum(times[WARM_UP_STEPS:])


def compare(folder, device, *, ragged):
    on_gpu = device == "cuda"
    config, longest = (LLAMA_1B, 2048) if on_gpu else (SMALL_LLAMA, 64)
    model, batches = write_config(folder, **config), make_batches(longest, ragged=ragged)
    lengths = [len(sample) - 1 for batch in batches[WARM_UP_STEPS:] for sample in batch]
    ours = farspan_seconds(model, batches, device)
    tflops = flops_of(config, lengths) / ours / 1e12
    lines = [f"Farspan: {sum(lengths) / ours:.0f}, which is {tflops:.3g} TFLOP/s"]
    name = torch.cuda.get_device_name() if on_gpu else ""
    if peak := next((peak for part, peak in PEAK_TFLOPS.items() if part in name), None):
        lines[0] += f" and {tflops / peak:.0%} of the peak"
    if not importlib.util.find_spec("transformers"):
        return f"{lines[0]}; transformers is not installed"
    # cuDNN would build a plan for each new length.
    torch.backends.cuda.enable_cudnn_sdp(not ragged)
    budgets = [samples * (longest + 1) for samples in ((2, 4) if ragged else (4, 8))]
    for compiled, peer in ((False, "transformers"), (True, "with torch.compile")):
        times = []
        for budget in budgets:
            with suppress(torch.OutOfMemoryError):
                times.append(
                    transformers_seconds(model, batches, device, budget, compiled=compiled)
                )
        if not times:
            lines.append(f"{peer}: out of memory")
            continue
        speed, ratio = sum(lengths) / min(times), min(times) / ours
        lines.append(f"{peer}: {speed:.0f}; Farspan is {ratio:.2f} times as fast")
    torch.cuda.empty_cache()
    return "\n".join(lines)

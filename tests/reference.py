"""The same model, weights and batches in one plain PyTorch process."""

import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from files import VOCABULARY, column, write_config
from processes import flags

# These models are too small to gain from threads, which crawl on a busy machine.
torch.set_num_threads(1)

IGNORED = -100
TOLERANCE = 1e-4
PAD = 5
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
TIED = {"tie_word_embeddings": True}
GPT2 = TIED | {"model_type": "gpt2", "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


def write_model(folder, **config):
    """Weights large enough for attention and positions to matter, and no norm or bias at rest."""
    write_config(folder, **config)
    generator = torch.Generator().manual_seed(0)
    weights = {}
    blank = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for name, weight in blank.named_parameters():
        weights[name] = 0.2 * torch.randn(weight.shape, generator=generator) + (
            "norm" in name or ".ln_" in name
        )
    write_weights(folder, weights)
    return folder


def write_weights(folder, weights):
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def read_weights(folder):
    return load_file(folder / "model.safetensors")


def load_model(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def freeze(model, pattern):
    """Freezes the weights in whose names the regular expression is found."""
    for name, weight in model.named_parameters(remove_duplicate=False):
        if re.search(pattern, name):
            weight.requires_grad_(False)
    return model


def masked_rows(batches):
    """Each batch has rows with 3, 60, 17 and 0 supervised tokens, and PAD among the inputs."""
    generator = torch.Generator().manual_seed(1)
    rows = []
    for length, supervised in [(9, 3), (61, 60), (30, 17), (12, 0)] * batches:
        ids = torch.randint(VOCABULARY, (length,), generator=generator).tolist()
        ids[1], ids[-1] = PAD, VOCABULARY - 1
        masked = length - supervised
        rows.append({"input_ids": ids, "labels": [IGNORED] * masked + ids[masked:]})
    return rows


def mean_loss(model, rows):
    total, count = 0, 0
    for row in rows:
        targets = torch.tensor(row.get("labels", row["input_ids"])[1:])
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1].float()
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        count += (targets != IGNORED).sum()
    return total / count


def loss_near(model, rows):
    """What a loss must equal to be that of `model`."""
    with torch.no_grad():
        return pytest.approx(mean_loss(model, rows).item(), abs=TOLERANCE)


def generate(call, **options):
    """What `farspan generate` prints, less the warning that these models have no tokenizer."""
    output = call("generate", *flags(**options))
    return re.sub(r"farspan: warning: .*tokenizer.*\n", "", output)


def assert_generates_as(model, call, folder):
    prompt = "(1 + 2) * 3"  # the ids of these bytes are in the vocabulary
    ids = torch.tensor([list(prompt.encode())])
    ids = model.generate(input_ids=ids, max_new_tokens=24, do_sample=False)
    expected = bytes(ids[0, len(prompt) :].tolist()).decode()
    assert generate(call, model=folder, prompt=prompt, max_tokens=24) == expected + "\n"


def train_reference(model, rows, /, *, steps, batch, optimizer, lr, clip, **options):
    """Returns the losses and the gradient norms. Options that choose a layout have no effect."""
    weights = list(model.parameters())
    groups = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": options["weight_decay"]},
        {"params": [w for w in weights if w.ndim == 1], "weight_decay": 0},
    ]
    settings = {"lr": lr}
    if "adam_betas" in options:
        settings["betas"] = tuple(map(float, options["adam_betas"].split(",")))
    if "adam_eps" in options:
        settings["eps"] = options["adam_eps"]
    updater = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer](groups, **settings)
    losses, norms = [], []
    for step in range(steps):
        loss = mean_loss(model, rows[step * batch : (step + 1) * batch])
        loss.backward()
        norm_type = float(options.get("norm_type", 2))
        norms.append(torch.nn.utils.clip_grad_norm_(weights, clip or math.inf, norm_type).item())
        losses.append(loss.item())
        updater.step()
        updater.zero_grad()
    return losses, norms


def plain_sgd(**changes):
    """Options that train_reference() follows. SGD shows a wrong scale, which Adam would hide."""
    order = {"steps": 3, "batch": 4, "no_shuffle": True, "lr_schedule": "constant"}
    return order | {"optimizer": "sgd", "lr": 0.1, "clip": 0, "weight_decay": 0.1} | changes


def assert_matches_reference(out, model, rows, options, finish=lambda model: model):
    """Trains `model` as the run in `out` was trained, and compares them."""
    losses, norms = train_reference(model, rows, **options)
    assert column(out, "loss") == pytest.approx(losses, abs=TOLERANCE)
    assert column(out, "grad_norm") == pytest.approx(norms, rel=TOLERANCE)
    trained = load_model(out / "model").state_dict()
    torch.testing.assert_close(trained, finish(model).state_dict(), rtol=0, atol=TOLERANCE)


def decode(data, offset, count, form):
    """The values of a piece of one checksummed run, as docs/checkpoints.md defines its format."""

    def items(dtype, number, skipped=0):
        return torch.frombuffer(data, dtype=dtype, count=number, offset=offset + skipped)

    if form == "fp32":
        return items(torch.float32, count)
    if form == "corrected-bf16":
        upper, lower = items(torch.int16, count).int(), items(torch.int8, count, 2 * count).int()
        return ((upper << 16) + (lower << 8)).view(torch.float32)
    blocks = items(torch.uint8, 132 * -(-count // 128)).view(-1, 132)
    scales, codes = blocks[:, :4].contiguous().view(torch.float32), blocks[:, 4:]
    if form == "fp8":
        fractions = codes.view(torch.float8_e4m3fn).float() / 448
    elif form == "square-root8":
        roots = codes.view(torch.int8) / 127
        fractions = roots * roots.abs()
    else:
        assert form == "fourth-root8"
        fractions = (codes / 255) ** 4
    return (fractions * scales).flatten()[:count]


def read_state(folder):
    """Every weight and moment of a checkpoint, put together as its manifest says."""
    state = {}
    for piece in json.loads((folder / "manifest.json").read_text())["pieces"]:
        whole = state.setdefault(
            (piece["name"], piece["role"]), torch.full(piece["shape"], torch.nan)
        )
        sides = zip(piece["corner"], piece["extent"], strict=True)
        box = whole[tuple(slice(start, start + length) for start, length in sides)]
        if count := piece["end"] - piece["begin"]:
            data = bytearray((folder / piece["file"]).read_bytes())
            values = decode(data, piece["offset"], count, piece.get("format", "fp32"))
            box.put_(torch.arange(piece["begin"], piece["end"]), values)
    return state

"""`--quantize` as users meet it. tests/engine/storage_test.cpp has its formats and layouts."""

import peft
import pytest
import torch

import forked
from families.compare import load, text_loss
from families.tiny import ROWS, write_tiny_model
from files import assert_identical_runs, checkpoint, column, read_metrics, write_config, write_rows
from pairs import Pair
from processes import only_error
from reference import (
    GPT2,
    TOLERANCE,
    load_model,
    masked_rows,
    mean_loss,
    read_state,
    read_weights,
    write_model,
)

SAMPLES = masked_rows(4)


@pytest.fixture
def lora_job(tmp_path, out):
    return {
        "model": write_model(tmp_path / "base", num_hidden_layers=3),
        "data": write_rows(tmp_path / "rows.jsonl", SAMPLES),
        "batch": len(SAMPLES),
        "lora_rank": 4,
        "lr": 0.01,
        "decay_steps": 10,
        "quantize": "nf4",
        "out": out,
    }


@pytest.mark.parametrize("config", [{}, GPT2], ids=["llama", "gpt2"])
def test_int8_gives_the_loss_of_weights_that_are_rounded_as_documented(config, tmp_path):
    folder = write_model(tmp_path / "base", **config | {"intermediate_size": 64})
    model = load_model(folder)
    exact = mean_loss(model, SAMPLES).item()
    for name, weight in model.named_parameters():
        if weight.dim() == 2 and (".layers." in name or ".h." in name):
            rows = weight.data.t() if config else weight.data  # GPT-2 stores the transpose
            groups = rows.reshape(-1, 32)
            scales = (groups.abs().amax(1, keepdim=True) / 127).bfloat16().float()
            rows.copy_(((groups * (1 / scales)).round().clamp(-127, 127) * scales).view_as(rows))
    rounded = mean_loss(model, SAMPLES).item()
    assert abs(rounded - exact) > 5e-5
    data = write_rows(tmp_path / "rows.jsonl", SAMPLES)
    for engine in ("native", "transformers"):
        loss = forked.evaluate(model=folder, data=data, quantize="int8", engine=engine)
        assert loss == pytest.approx(rounded, abs=1e-5), engine


def test_peft_loads_the_adapter_on_the_original_model(lora_job, out):
    output = forked.train_on_ranks(2, **lora_job, steps=10, zero=3)
    assert "frozen parameters in nf4" in output
    base = load_model(lora_job["model"])
    before = mean_loss(base, SAMPLES).item()
    adapted = peft.PeftModel.from_pretrained(base, out / "adapter")
    assert mean_loss(adapted, SAMPLES).item() < before - 0.5
    # The merged model has the original weights, and not their quantized forms.
    merged = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(read_weights(out / "model"), merged, rtol=0, atol=TOLERANCE)


def test_eval_of_the_adapter_gives_the_run_s_own_held_out_loss(lora_job, out):
    forked.train(**lora_job, steps=2, eval_data=lora_job["data"], lora_dropout=0.1)
    loss = forked.evaluate(model=out / "adapter", data=lora_job["data"], quantize="nf4")
    assert loss == pytest.approx(read_metrics(out)[-1]["eval_loss"], abs=1e-5)


def test_a_run_resumes_bit_for_bit_and_only_with_the_same_format(lora_job, out, tmp_path):
    lora_job |= {"state": "8bit", "dtype": "bf16"}
    forked.train(**lora_job, steps=2)
    message = only_error(forked.train(2, **lora_job | {"quantize": None}, steps=4))
    assert '--quantize was "nf4" and is now not given' in message
    for folder in (out, tmp_path / "unbroken"):
        forked.train(**lora_job | {"out": folder}, steps=4)
    assert_identical_runs(out, tmp_path / "unbroken")
    assert all("lora_" in name for name, _ in read_state(checkpoint(out, 4)))


def test_a_cloud_quantizes_its_layers_as_one_process_would(lora_job, out, keys, tmp_path):
    forked.train(**lora_job, steps=3)
    pair = Pair(tmp_path, keys, lora_job)
    assert "frozen parameters in nf4" in pair.finish(steps=3)[1]
    assert column(pair.edge_out, "loss") == pytest.approx(column(out, "loss"), abs=TOLERANCE)


def test_experts_are_quantized_and_every_layout_agrees(tmp_path):
    model = write_tiny_model("qwen3_moe", tmp_path / "start")
    job = {"model": model, "data": write_rows(tmp_path / "rows.jsonl", ROWS), "steps": 2}
    job |= {"lora_rank": 2, "lr": 0.01, "quantize": "int8"}
    forked.train(**job | {"quantize": None}, out=tmp_path / "plain")
    forked.train(**job, out=tmp_path / "one")
    matrices = [
        weight.numel()
        for name, weight in load(model).named_parameters()
        if ".experts." in name or name.endswith("_proj.weight")
    ]
    plain, one = (column(tmp_path / name, "state_bytes")[0] for name in ("plain", "one"))
    assert plain - one == pytest.approx((4 - 1.0625) * sum(matrices), rel=0.01)
    losses = column(tmp_path / "one", "loss")
    assert losses[0] == pytest.approx(text_loss(load(model), ROWS).item(), rel=0.01)
    for name, layout in {"zero": {"zero": 3, "recompute": True}, "pipeline": {"pp": 2}}.items():
        forked.train_on_ranks(2, **job | layout, out=tmp_path / name)
        assert column(tmp_path / name, "loss") == pytest.approx(losses, abs=TOLERANCE), name


def test_frozen_layers_are_exported_as_they_were(lora_job, out):
    forked.train(**lora_job | {"lora_rank": None}, freeze="layers.0-1", steps=1)
    before, after = read_weights(lora_job["model"]), read_weights(out / "model")
    for name, values in before.items():
        assert values.equal(after[name]) == ("layers.0" in name or "layers.1" in name), name


@pytest.mark.parametrize("freeze", [None, "embed_tokens"])
def test_a_run_with_nothing_to_quantize_is_refused(freeze, lora_job, out):
    message = only_error(forked.train(2, **lora_job | {"lora_rank": None}, freeze=freeze))
    assert "--quantize nf4 is for the frozen matrices of the layers" in message
    assert "--lora-rank" in message
    assert not out.exists()


def test_no_more_than_a_layer_is_ever_unquantized(lora_job, out, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 16}
    lora_job |= {"model": write_config(tmp_path / "deep", **sizes), "batch": 1, "lora_rank": 1}
    forked.train(**lora_job, steps=1, recompute=True, adapter_only=True)
    layer_bytes = 4 * 256 * (4 * 256 + 3 * 1024)
    assert column(out, "peak_bytes")[0] < column(out, "state_bytes")[0] + 2 * layer_bytes
    assert column(out, "state_bytes")[0] < 16 * layer_bytes / 6


def test_a_plan_fits_with_the_flag_where_it_does_not_without(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    job = {"model": write_config(tmp_path / "7b", **sizes), "lora_rank": 16, "dtype": "bf16"}
    job |= {"device": "cpu", "ranks": 1, "gflops": 100, "memory_gb": 6, "seq_len": 128}
    assert "--quantize nf4" in only_error(forked.run("plan", 2, **job))
    assert "--quantize nf4" in forked.run("plan", **job, quantize="nf4").splitlines()[-1]

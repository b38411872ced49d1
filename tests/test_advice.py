"""Traces, plans, and what a run says about devices and memory."""

import json
import re
import shlex
import sys

import pytest

from files import write_config
from processes import FARSPAN, flags, only_error, run, run_ranks, train

LLAMA_70B = {
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def test_a_trace_has_every_kind_of_work_on_every_rank(job, out):
    train(**job, steps=2, nproc=2, zero=3, wire="8bit", trace=out / "trace.json")
    events = json.loads((out / "trace.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert sorted(names.values()) == ["rank 0", "rank 1"]
    for process in names:
        spans = [e for e in events if e["ph"] == "X" and e["pid"] == process]
        assert {span["cat"] for span in spans} == {"compute", "codec", "transfer", "wait"}
        assert [span["name"] for span in spans].count("update") == 2
        assert min(min(span["ts"], span["dur"]) for span in spans) >= 0


def test_a_plan_for_1024_gpus_needs_only_the_config_and_is_labelled(tmp_path):
    model = write_config(tmp_path / "70b", **LLAMA_70B)
    gpus = flags(device="cuda", ranks=1024, ranks_per_host=8, gflops=6e5, link_mbit=4e5)
    command = [*FARSPAN, "plan", *flags(model=model, batch=2048, seq_len=4096), *gpus]
    output = run([*command, "--memory-gb", 72])
    assert "Predictions, not measurements" in output
    assert output.splitlines()[-1].startswith("torchrun --nnodes 128 --nproc-per-node 8")
    assert "no layout of 1024 ranks" in only_error(run([*command, "--memory-gb", 1], 2))


def test_a_plan_measures_the_machine_and_its_command_runs(job, out):
    output = run_ranks(
        [[*FARSPAN, "plan", *flags(model=job["model"], device="cpu", wire="8bit")]] * 2
    )
    assert re.search(
        r"^2 ranks, 2 per host, each with .* and [1-9]\d* GFLOP/s", output, re.MULTILINE
    )
    words = shlex.split(output.splitlines()[-1])
    run([*FARSPAN, *({"FILE": job["data"], "DIR": out}.get(word, word) for word in words[1:])])
    assert (out / "model/model.safetensors").exists()


def test_running_out_of_memory_gives_the_table_and_remedies(job, tmp_path):
    # The machine has room for its 1 GB of state, but the process may take only 256 MB more.
    model = write_config(tmp_path / "large", vocab_size=2**20)
    script = """
import re, resource, farspan._host, farspan._core, farspan.__main__
used = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (used + (256 << 20),) * 2)
farspan.__main__.main()
"""
    options = flags(**job | {"model": model}, device="cpu", threads=1)
    output = run([sys.executable, "-c", script, "train", *options], 1)
    assert "out of memory" in only_error(output)
    assert re.search(r"^  optimizer state +[\d.]+ MB$", output, re.MULTILINE)
    assert "--zero 3" in output
    assert "--state 8bit" in output


def test_cuda_without_a_gpu_is_refused(job, call):
    assert "finds no GPU" in call("train", *flags(**job, device="cuda"), status=2)


@pytest.mark.slow
def test_the_check_for_gpus_passes_on_the_cpu(request):
    run([sys.executable, request.path.with_name("gpu_check.py"), "--device", "cpu"])

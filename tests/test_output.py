"""What a run prints and records."""

import math
import os
import pty
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from files import assert_identical_runs, checkpoint, column, read_metrics
from processes import FARSPAN, Process, run, train, train_command, warnings_in
from reference import load_model

SAMPLE = Path(__file__).parents[1] / "examples/demo/sample.txt"
STEPS, BATCH, LENGTH, PEAK, WARMUP = 20, 4, 16, 3e-3, 4
TINY = {"model": "tiny", "data": SAMPLE, "steps": STEPS, "batch": BATCH, "seq_len": LENGTH}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The folder and the output of a short run on two ranks."""
    out = tmp_path_factory.mktemp("demo")
    return out, train(**TINY, out=out, nproc=2, wire="8bit", lr=PEAK, warmup=WARMUP)


def test_metrics_have_a_line_a_step(demo):
    out, _ = demo
    assert column(out, "step") == list(range(1, STEPS + 1))
    parameters = load_model(out / "model").num_parameters()
    for line in read_metrics(out):
        assert (BATCH - 1) * LENGTH < line["tokens"] <= BATCH * LENGTH
        assert line["grad_norm"] > 0
        assert line["seconds"] > 0
        assert line["wait_seconds"] >= 0
        # Half of the gradient goes out to be summed and half as sums: a byte a value, and scales.
        # The sums go during the next step, so the first has none.
        values = parameters / 2 if line["step"] == 1 else parameters
        assert values < line["sent_bytes"] < 1.06 * values
        assert 0.99 * line["sent_bytes"] < line["grad_wire_bytes"] < line["sent_bytes"]
        assert line["peak_bytes"] > line["state_bytes"] >= 16 * parameters
        assert 0 < line["grad_wire_error"] < 2**-4  # half a step of E4M3


def test_the_rate_rises_then_falls_on_a_cosine_to_a_tenth(demo):
    rising = [step / WARMUP for step in range(1, WARMUP + 1)]
    span = STEPS - WARMUP
    falling = [0.1 + 0.9 * (1 + math.cos(math.pi * done / span)) / 2 for done in range(span)]
    assert column(demo[0], "lr") == pytest.approx([PEAK * share for share in rising + falling])


def test_the_loss_falls_from_that_of_a_guess(demo):
    losses = column(demo[0], "loss")
    assert losses[0] == pytest.approx(math.log(256), abs=0.2)
    assert losses[-1] < losses[0] - 1


def test_a_log_gets_the_summary_and_plain_lines_once(demo):
    out, output = demo
    topics = [line.split()[0] for line in output.splitlines()]
    assert topics[:6] == ["model", "engine", "data", "layout", "memory", "wires"]
    assert "initialised from --seed 0" in output
    assert "quantization saved" in output
    assert output.endswith(f"The model is in {out / 'model'}\n")
    assert len(re.findall(rf"^step {STEPS}/{STEPS} .*tokens/s.*left$", output, re.MULTILINE)) == 1
    assert not re.search("[\r\x1b]", output)
    assert warnings_in(output) == []


def test_progress_shows_the_learning_rate(demo):
    out, output = demo
    shown = dict(re.findall(r"^step +(\d+)/\d+ .* lr (\S+) ", output, re.MULTILINE))
    assert {"1", str(STEPS)} <= shown.keys()
    for step, rate in shown.items():
        assert rate == f"{column(out, 'lr')[int(step) - 1]:.2e}"


def test_the_recorded_options_repeat_the_run(demo, out):
    first, _ = demo
    output = run([*FARSPAN, "train", "--config", first / "options.toml", "--out", out])
    assert_identical_runs(out, first)
    assert warnings_in(output) == []


def test_a_terminal_gets_a_progress_bar(job):
    screen, terminal = pty.openpty()
    shown = b""
    with Process(train_command(**job, steps=4), {"TERM": "xterm"}, stdout=terminal) as process:
        os.close(terminal)
        with suppress(OSError):  # how Linux says that the other end has closed
            while part := os.read(screen, 4096):
                shown += part
        os.close(screen)
        process.finish()
    bars = re.findall(
        rb"\r\x1b\[K\[(=+) *\] step \d/4  loss \S+  lr \S+  .+? tokens/s  .+? left", shown
    )
    assert len(bars) == 4
    assert bars == sorted(set(bars))
    assert shown.endswith(b"\n")


def test_help_and_version(call):
    assert re.fullmatch(r"farspan \d+\.\d+\.\d+\n", call("--version"))
    assert "--grad-wire" in call("train", "--help")
    assert "CHECKPOINT" in call("export", "--help")


def test_tensorboard_has_each_step_once_after_a_resume(job, out):
    train(**job, steps=4, save_every=2)
    shutil.rmtree(checkpoint(out, 4))
    train(**job, steps=5)
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5]
    assert [event.value for event in events] == pytest.approx(column(out, "loss"))


def test_a_report_is_written_beside_the_run_and_replaces_no_other_file(demo, call):
    out, _ = demo
    assert str(out / "report.html") in call("report", out)
    assert out.name in (out / "report.html").read_text()
    assert ".html" in call("report", out, "--out", out / "metrics.jsonl", status=2)
    assert len(read_metrics(out)) == STEPS

"""A run at one site that must end saves first, and nothing else ends it."""

import os
import pty
import re
import shutil
import signal
import struct
import sys
import termios

import pytest

import forked
from files import (
    ENDLESS,
    VOCABULARY,
    assert_identical_runs,
    checkpoint,
    contents,
    flip,
    random_rows,
    read_metrics,
    saved_steps,
    steps_done,
    write_rows,
)
from processes import Process, only_error, run, start_ranks, train_command, warnings_in


def wait_for_steps(process, out, count=5):
    goal = steps_done(out) + count
    process.wait_for(lambda: steps_done(out) >= goal)


def assert_resumes_exactly(ranks, job, out):
    """`out` is the folder of rank 0."""
    saved = max(step for folder in out.parent.iterdir() for step in saved_steps(folder))
    job = job | {"steps": saved + 3}
    assert f"Resuming from step {saved}." in forked.train_on_ranks(ranks, **job)
    forked.train_on_ranks(ranks, **job | {"out": out.with_name("unbroken")})
    assert_identical_runs(out, out.with_name("unbroken"))


@pytest.mark.parametrize(
    ("number", "nproc"),
    [(signal.SIGHUP, 1), (signal.SIGHUP, 2), (signal.SIGUSR1, 1), (signal.SIGXCPU, 1)],
)
def test_a_hang_up_or_a_scheduler_s_signal_saves(number, nproc, job, out):
    with forked.start("train", **job, steps=ENDLESS, nproc=nproc) as process:
        wait_for_steps(process, out)
        os.killpg(process.pid, number)
        assert "Stopped and saved" in process.finish(128 + number)
    assert saved_steps(out)[-1] == steps_done(out)


def test_under_nohup_a_hang_up_is_ignored(job, out):
    with Process(["nohup", *train_command(**job, steps=ENDLESS, nproc=2)]) as process:
        wait_for_steps(process, out)
        os.killpg(process.pid, signal.SIGHUP)
        wait_for_steps(process, out, 50)
        process.signal(signal.SIGTERM)
        process.finish(128 + signal.SIGTERM)


def test_a_stop_signal_does_not_wait_for_an_evaluation(job, out, tmp_path):
    forked.train(**job, steps=2)  # so that there is no long evaluation before the first step
    held_out = write_rows(tmp_path / "held-out.jsonl", random_rows(20_000))
    job |= {"eval_data": held_out, "eval_every": 3, "micro_batch": 16}
    with forked.start("train", **job, steps=ENDLESS) as process:
        process.wait_for(lambda: steps_done(out) == 3)
        process.signal(signal.SIGTERM)
        assert "Stopped and saved at step 3." in process.finish(128 + signal.SIGTERM)
    assert "eval_loss" not in read_metrics(out)[-1]
    assert "At step 3, the held-out loss is" in forked.train(**job, steps=3)


def test_saves_go_by_time_and_change_no_result(job, out):
    job |= {"zero": 3, "save_every": 0}
    with forked.start_training(2, **job, steps=ENDLESS, save_minutes=0.002) as ranks:
        ranks[0].wait_for(lambda: len(saved_steps(out)) >= 2)
    assert_resumes_exactly(2, job, out)


def test_a_saved_step_whose_line_was_never_written_gets_one(job, out):
    forked.train(**job, steps=3)
    lines = (out / "metrics.jsonl").read_text().splitlines(keepends=True)
    (out / "metrics.jsonl").write_text("".join(lines[:2]))
    forked.train(**job, steps=4)
    assert [(line["step"], line["loss"] is None) for line in read_metrics(out)[2:]] == [
        (3, True),
        (4, False),
    ]


def test_a_fresh_start_over_old_metrics_says_so(job, out):
    job |= {"save_every": 0}
    with forked.start("train", **job, steps=ENDLESS) as process:
        wait_for_steps(process, out)
    reached = steps_done(out)
    [warning] = warnings_in(forked.train(**job, steps=3))
    assert f"an earlier start reached step {reached} and left no checkpoint" in warning


@pytest.mark.parametrize(
    ("ranks", "layout", "victim"),
    [(2, {}, 0), (2, {}, 1), (4, {"tp": 2}, 1), (4, {"zero": 3, "shard_ranks": 2}, 2)],
    ids=["rank 0", "rank 1", "tp", "hsdp"],
)
def test_survivors_that_hold_a_whole_state_save_it(ranks, layout, victim, job, out):
    job |= layout | {"save_every": 0}
    with forked.start_training(ranks, **job, steps=ENDLESS) as processes:
        wait_for_steps(processes[0], out)
        processes.pop(victim).signal(signal.SIGKILL)
        output = "".join(process.finish(1) for process in processes)
    assert only_error(output).startswith(f"lost rank {victim} ")
    assert re.search(r"Saved step \d+ before ending", output)
    assert saved_steps(out)[-1] >= steps_done(out) - 1
    assert_resumes_exactly(ranks, job, out)


def test_a_survivor_refills_a_host_that_comes_back_with_an_empty_disk(job, out):
    disks = [out, out.with_name("second")]
    job |= {"out": disks, "save_every": 0}
    with forked.start_training(2, **job, steps=ENDLESS) as (first, second):
        wait_for_steps(first, out)
        second.signal(signal.SIGKILL)
        first.finish(1)
    shutil.rmtree(disks[1])
    assert_resumes_exactly(2, job, out)


def test_survivors_that_hold_only_shards_write_nothing(job, out):
    with forked.start_training(2, **job, steps=ENDLESS, zero=3, save_every=0) as (first, second):
        wait_for_steps(first, out)
        second.signal(signal.SIGKILL)
        first.finish(1)
    assert list(out.glob("checkpoints/*")) == []


@pytest.mark.parametrize(("ranks", "zero"), [(1, 3), (2, 3), (2, 0)])
def test_a_token_file_that_is_cut_short_is_named_and_the_run_saves(ranks, zero, job, out, tmp_path):
    tokens = tmp_path / "tokens.bin"
    header = struct.pack("<256i", 20240520, 1, 50_000, *[0] * 253)  # that of llm.c
    whole = header + struct.pack("<50000H", *(i * i % VOCABULARY for i in range(50_000)))
    tokens.write_bytes(whole)
    job |= {"data": tokens, "seq_len": 16, "zero": zero, "save_every": 0}
    with forked.start_training(ranks, **job, steps=ENDLESS) as processes:
        wait_for_steps(processes[0], out)
        os.truncate(tokens, len(whole) - 2)
        output = "".join(process.finish(1) for process in processes)
    assert f"{tokens} was cut short" in only_error(output)
    assert saved_steps(out) == [steps_done(out)]
    tokens.write_bytes(whole)
    assert_resumes_exactly(ranks, job, out)


def test_a_run_whose_out_was_deleted_leaves_the_next_run_alone(job, out):
    with forked.start("train", **job, steps=ENDLESS, save_every=0) as old:
        wait_for_steps(old, out)
        old.signal(signal.SIGSTOP)
        shutil.rmtree(out)
        forked.train(**job, steps=3)
        before = contents(out)
        old.signal(signal.SIGCONT)
        assert "lost its lock" in only_error(old.finish(1))
    assert contents(out) == before


def test_a_paused_terminal_does_not_block_training(job, out):
    reader, terminal = pty.openpty()
    termios.tcflow(terminal, termios.TCOOFF)  # as Ctrl-S does
    command = train_command(**job, steps=300, nproc=2, timeout=5)
    with Process(command, {"TERM": "xterm"}, stdout=terminal) as process:
        process.wait_for((out / "model/model.safetensors").exists)
        termios.tcflow(terminal, termios.TCOON)
        shown = b""
        while b"The model is in" not in shown:
            shown += os.read(reader, 65536)
        process.finish()
    os.close(reader)
    os.close(terminal)
    assert b"step 300/300" in shown


@pytest.mark.parametrize("redirection", [">&- <&-", ">&- 2>&-", "| true"])
def test_closed_output_is_no_error(redirection, job, out):
    script = f'set -o pipefail; "$@" {redirection}'
    assert run(["bash", "-c", script, "bash", *train_command(**job, steps=3)]) == ""
    assert [line["step"] for line in read_metrics(out)] == [1, 2, 3]


def test_an_export_of_a_damaged_checkpoint_names_the_sound_one(job, out, call, tmp_path):
    forked.train(**job, steps=4, save_every=2, optimizer="sgd")
    flip(checkpoint(out, 4) / "rank-0.safetensors", -1)
    message = only_error(call("export", out, "--out", tmp_path / "model", status=2))
    assert f"{checkpoint(out, 4) / 'rank-0.safetensors'} is damaged" in message
    assert message.endswith(f"can be exported is {checkpoint(out, 2)}")

    for step in (2, 4):
        (checkpoint(out, step) / "manifest.json").unlink()
    assert "no save in" in only_error(call("export", out, "--out", tmp_path / "model", status=2))


def test_the_token_cache_is_readable_by_its_owner_only(job, tmp_path, monkeypatch):
    monkeypatch.setenv("FARSPAN_CACHE", str(tmp_path / "cache"))
    forked.train(**job, steps=1)
    [tokens] = (tmp_path / "cache").glob("*.tokens")
    assert tokens.stat().st_mode & 0o777 == 0o600
    tokens.chmod(0o644)  # as release 0.1.0 left it
    forked.train(**job, steps=2)
    assert tokens.stat().st_mode & 0o777 == 0o600


def test_destroyed_process_groups_leave_nothing_behind(tmp_path):
    script = tmp_path / "cycles.py"
    script.write_text("""
import gc, os, sys, torch, torch.distributed as dist, farspan
for cycle in range(6):
    store = dist.FileStore(f"{sys.argv[1]}/store-{cycle}", 2)
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
    model = farspan.shard(torch.nn.Linear(4, 4))
    model(torch.ones(4)).sum().backward()
    dist.destroy_process_group()
    del model, store
    gc.collect()
    print("held", len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), flush=True)
""")
    command = [sys.executable, script, tmp_path]
    with start_ranks([command] * 2, start=forked.Fork, GLOO_SOCKET_IFNAME="lo") as ranks:
        for rank in ranks:
            held = [
                tuple(map(int, pair)) for pair in re.findall(r"held (\d+) (\d+)", rank.finish())
            ]
            assert len(held) == 6
            # A thread that has been joined may stay listed for a moment.
            assert held[-1][0] == held[0][0]
            assert min(threads for _, threads in held[3:]) <= held[0][1]

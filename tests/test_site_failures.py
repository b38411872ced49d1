"""Outages, lost disks, mixed-up folders and bad callers, with an edge and a cloud as processes."""

import json
import shutil
import signal
import time

import pytest
import torch

import forked
from bench.relay import Relay
from files import (
    ENDLESS,
    assert_identical_models,
    assert_identical_runs,
    checkpoint,
    column,
    contents,
    flip,
    last_step,
    random_rows,
    saved_steps,
    small_job,
    write_config,
    write_rows,
)
from pairs import Pair
from processes import only_error, start_ranks, warnings_in
from reference import read_weights

TIMEOUT = 4
STOPPED = 128 + signal.SIGTERM


def assert_only_the_log_has_grown(out, before):
    after = contents(out)
    assert after["link.log"].startswith(before["link.log"])
    assert after | {"link.log": before["link.log"]} == before


@pytest.fixture
def pair(tmp_path, keys):
    return Pair(tmp_path, keys, small_job(tmp_path, num_hidden_layers=4) | {"save_every": 0})


def unbroken(pair, steps, **changes):
    other = Pair(pair.edge_out.parent / f"unbroken-{steps}", pair.keys, pair.job)
    other.finish(steps=steps, **changes)
    return other.edge_out


def assert_resumes_exactly(pair, step):
    output, _ = pair.finish(steps=step + 3)
    assert f"Resuming from step {step}." in output
    assert_identical_models(pair.edge_out, unbroken(pair, step + 3))


def is_stopped_and_saved(pair):
    step = last_step(pair.edge_out)
    time.sleep(1)
    saved = [saved_steps(out)[-1] for out in (pair.edge_out, pair.cloud_out)]
    return saved == [step, step] and last_step(pair.edge_out) == step


def wait_for_steps(pair, edge, count=5):
    goal = last_step(pair.edge_out) + count
    edge.wait_for(lambda: last_step(pair.edge_out) >= goal)


def test_after_the_timeout_both_sites_save_and_no_step_is_lost(pair):
    with (
        Relay(pair.port) as relay,
        pair.listening_cloud(timeout=TIMEOUT, nproc=2, zero=3) as cloud,
        pair.edge(relay.port, steps=ENDLESS, timeout=TIMEOUT) as edge,
    ):
        wait_for_steps(pair, edge)
        relay.block()
        for site in (edge, cloud):
            output = site.finish(1)
            assert "no connection with" in only_error(output)
            assert "has saved step" in output
    reached = max(last_step(pair.edge_out), last_step(pair.cloud_out))
    assert f"Resuming from step {reached}." in pair.finish(steps=reached + 1)[0]


def stop_in_an_outage(pair, **block):
    with (
        Relay(pair.port, round_trip=0.05) as relay,
        pair.listening_cloud() as cloud,
        pair.edge(relay.port, steps=ENDLESS, micro_batch=4) as edge,
    ):
        wait_for_steps(pair, edge, 3)
        relay.block(**block)
        time.sleep(0.5)
        for site in (edge, cloud):
            site.signal(signal.SIGTERM)
        relay.block()
        for site in (edge, cloud):
            site.finish(STOPPED, seconds=20)  # --timeout is 300


@pytest.mark.parametrize("state", ["exact", "8bit"])
def test_a_signal_in_an_outage_is_acted_on_and_a_site_that_is_behind_catches_up(state, pair, call):
    # The edge has just sent its statistics of a step, and they are still on their way.
    pair.job |= {"micro_batch": 4, "state": state}
    for _ in range(5):
        stop_in_an_outage(pair, from_target=False)
        ahead, behind = saved_steps(pair.edge_out)[-1], saved_steps(pair.cloud_out)[-1]
        if behind < ahead:
            break
    assert behind == ahead - 1
    manifest = json.loads((checkpoint(pair.cloud_out, behind) / "manifest.json").read_text())
    assert manifest["pair"]["has_gradient"]
    assert_resumes_exactly(pair, ahead)
    assert column(pair.cloud_out, "step") == list(range(1, ahead + 4))
    call("report", pair.cloud_out)


def test_a_cloud_s_survivor_keeps_up_with_an_edge_that_is_a_step_ahead(pair):
    pair.job |= {"micro_batch": 4}
    link = {"listen": f"127.0.0.1:{pair.port}", "key": pair.keys / "cloud.pem"}
    command = forked.command_of("cloud", **link, model=pair.job["model"], out=pair.cloud_out)
    with (
        Relay(pair.port, round_trip=0.05) as relay,
        start_ranks([command] * 2, start=forked.Fork) as (survivor, victim),
        pair.edge(relay.port, steps=ENDLESS) as edge,
    ):
        wait_for_steps(pair, edge, 3)
        relay.block(from_target=False)
        victim.signal(signal.SIGKILL)
        survivor.finish(1)
        edge.signal(signal.SIGTERM)
        edge.finish(STOPPED)
    reached = last_step(pair.edge_out)
    assert f"Resuming from step {reached}." in pair.finish(steps=reached + 1)[0]


def test_saves_go_by_the_edge_s_clock_at_both_sites(pair):
    with pair.listening_cloud(), pair.edge(steps=ENDLESS, save_minutes=0.003) as edge:
        edge.wait_for(lambda: len(saved_steps(pair.edge_out)) >= 2)
    shared = set(saved_steps(pair.edge_out)) & set(saved_steps(pair.cloud_out))
    assert_resumes_exactly(pair, max(shared))


def test_halves_of_two_histories_are_never_joined(pair, tmp_path, call):
    pair.job |= {"keep_checkpoints": 5}
    pair.finish(steps=10)
    copy = shutil.copytree(pair.edge_out, tmp_path / "copy")
    pair.finish(steps=40)
    other = write_rows(tmp_path / "other.jsonl", random_rows(18, seed=1))
    pair.finish(steps=40, out=copy, data=other, force_resume=True)

    halves = [checkpoint(out, 40) for out in (pair.edge_out, pair.cloud_out)]
    message = only_error(call("export", *halves, "--out", tmp_path / "mixed", status=2))
    assert "different histories" in message
    output, _ = pair.finish(steps=43)
    assert "another history's checkpoint of step 40" in warnings_in(output)[0]
    assert "Resuming from step 10." in output
    assert_identical_runs(pair.edge_out, unbroken(pair, 43))


def test_a_cloud_with_its_id_but_no_checkpoint_is_refused_and_nothing_is_deleted(pair):
    pair.finish(steps=5)
    shutil.rmtree(pair.cloud_out / "checkpoints")
    shutil.rmtree(pair.edge_out / "model")
    before = contents(pair.edge_out)
    message = pair.refuse(steps=9)
    assert "would discard the run" in message
    assert "--mirror-cloud" in message
    assert_only_the_log_has_grown(pair.edge_out, before)


def test_a_half_whose_partner_was_never_saved_does_not_block_a_fresh_start(pair):
    with pair.listening_cloud() as cloud, pair.edge(steps=ENDLESS) as edge:
        wait_for_steps(pair, edge)
        edge.signal(signal.SIGKILL)
        edge.wait()
        with pair.edge(steps=3) as again:
            assert "begins again at step 1" in again.finish()
        assert "has saved step" in cloud.finish()
    assert saved_steps(pair.cloud_out) == [3]
    assert len(list(pair.cloud_out.glob("checkpoints/unmatched-step-*/manifest.json"))) == 1


@pytest.mark.parametrize(
    "flags", [{"mirror_cloud": True}, {"lora_rank": 2}], ids=["by its flag", "with LoRA"]
)
def test_a_new_cloud_is_refilled_from_the_mirror(flags, pair):
    pair.job |= flags | {"save_every": 4}
    with pair.listening_cloud() as cloud, pair.edge(steps=ENDLESS) as edge:
        wait_for_steps(pair, edge, 13)
        cloud.signal(signal.SIGKILL)
        cloud.wait()
        reached = last_step(pair.edge_out)
        shutil.rmtree(pair.cloud_out)
        with pair.cloud():
            edge.wait_for(lambda: "from the edge's mirror" in edge.output())
            edge.wait_for(lambda: last_step(pair.edge_out) > reached + 1)
            edge.signal(signal.SIGTERM)
            edge.finish(STOPPED)
    assert_resumes_exactly(pair, last_step(pair.edge_out))


def test_a_cloud_with_a_disk_for_each_rank_is_mirrored_and_refilled_in_any_layout(pair, tmp_path):
    pair.job |= {"mirror_cloud": True, "optimizer": "sgd"}

    def train_until(steps, name, **layout):
        link = {"listen": f"127.0.0.1:{pair.port}", "key": pair.keys / "cloud.pem"}
        options = link | layout | {"model": pair.job["model"]}
        commands = [
            forked.command_of("cloud", **options, out=tmp_path / f"{name}-{rank}")
            for rank in range(2)
        ]
        with start_ranks(commands, start=forked.Fork) as ranks, pair.edge(steps=steps) as edge:
            output = edge.finish()
            for rank in ranks:
                rank.finish()
        return output

    train_until(4, "first", zero=3)
    assert "Resuming from step 4." in train_until(8, "second", tp=2)
    torch.testing.assert_close(
        read_weights(pair.edge_out / "model"), read_weights(unbroken(pair, 8) / "model")
    )


def test_a_slow_mirror_holds_up_neither_the_clock_s_saves_nor_a_stop_s(pair):
    # A step sends a few kB, and the cloud's half has 13 MB.
    write_config(pair.job["model"], num_hidden_layers=4, intermediate_size=5600)
    pair.job |= {"mirror_cloud": True, "save_minutes": 0.005, "batch": 1}
    with (
        Relay(pair.port, megabits=2) as relay,
        pair.listening_cloud() as cloud,
        pair.edge(relay.port, steps=ENDLESS) as edge,
    ):
        edge.wait_for(lambda: len(saved_steps(pair.cloud_out)) >= 3)
        cloud.signal(signal.SIGTERM)
        edge.wait_for(lambda: is_stopped_and_saved(pair))
        assert list(pair.edge_out.glob("checkpoints/*/cloud")) == []
    assert_resumes_exactly(pair, last_step(pair.edge_out))


def test_a_cloud_whose_checkpoints_are_all_damaged_is_refilled(pair):
    pair.job |= {"mirror_cloud": True}
    pair.finish(steps=4)
    flip(checkpoint(pair.cloud_out, 4) / "rank-0.safetensors", -1)
    assert_resumes_exactly(pair, 4)


def test_a_damaged_mirror_is_not_given_to_a_cloud(pair):
    pair.job |= {"mirror_cloud": True, "save_every": 2}
    pair.finish(steps=4)
    shutil.rmtree(pair.cloud_out)
    damaged = checkpoint(pair.edge_out, 4) / "cloud/rank-0.safetensors"
    flip(damaged, -1)
    output, _ = pair.finish(steps=6)
    assert str(damaged) in warnings_in(output)[0]
    assert "Resuming from step 2." in output
    assert_identical_runs(pair.edge_out, unbroken(pair, 6))


@pytest.mark.parametrize("mirrors", [True, None], ids=["from the mirror", "from both folders"])
def test_any_kept_step_is_exported_and_the_run_is_untouched(mirrors, pair, call, tmp_path):
    pair.finish(steps=12, save_every=10, mirror_cloud=mirrors)
    before = contents(pair.edge_out), contents(pair.cloud_out)
    sources = [checkpoint(pair.edge_out, 10), *([] if mirrors else [pair.cloud_out])]
    expected = read_weights(unbroken(pair, 10) / "model")
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        call("export", *sources, "--out", tmp_path / name, "--dtype", name)
        rounded = {key: weight.to(dtype) for key, weight in expected.items()}
        torch.testing.assert_close(read_weights(tmp_path / name), rounded, rtol=0, atol=0)
    assert (contents(pair.edge_out), contents(pair.cloud_out)) == before


def test_an_edge_alone_merges_and_evaluates_its_lora_run(pair, call, tmp_path):
    pair.finish(steps=4, lora_rank=2)
    shutil.rmtree(pair.cloud_out)
    call("export", pair.edge_out, "--model", pair.job["model"], "--out", tmp_path / "merged")
    assert contents(tmp_path / "merged") == contents(pair.edge_out / "model")
    losses = [
        forked.evaluate(model=model, data=pair.job["data"])
        for model in (pair.edge_out, pair.edge_out / "model")
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_lora_mirrors_nothing_when_told_not_to(pair):
    pair.finish(steps=2, lora_rank=2, no_mirror_cloud=True)
    assert not (checkpoint(pair.edge_out, 2) / "cloud").exists()


def test_a_cloud_outlives_edges_that_it_refuses(pair, tmp_path):
    pair.finish(steps=3)
    with pair.listening_cloud(nproc=2) as cloud:
        for wrong in ({"lr": 0.5}, {"out": tmp_path / "second edge"}, {"edge_layers": "2,1"}):
            with pair.edge(steps=6, **wrong) as edge:
                only_error(edge.finish(2))
        with pair.edge(steps=6) as edge:
            assert "Resuming from step 3." in edge.finish()
        assert cloud.finish().count("goes on waiting") == 3


def test_the_edge_s_command_again_says_that_the_run_is_complete(pair):
    pair.finish(steps=3)
    before = contents(pair.edge_out)
    with pair.edge(steps=3) as edge:
        assert "The run is complete at step 3." in edge.finish(seconds=60)
    assert_only_the_log_has_grown(pair.edge_out, before)
    pair.finish(steps=3)  # a cloud that was started again too is not left waiting
    with pair.edge(steps=4, timeout=1) as edge:
        assert "no connection with the cloud" in only_error(edge.finish(1))

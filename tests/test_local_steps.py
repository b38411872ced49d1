"""--sync-every: local steps, and an outer optimizer on the changes of the weights."""

import copy
import re
import signal

import pytest
import torch

from bench.relay import Relay
from files import (
    ENDLESS,
    assert_identical_models,
    column,
    last_step,
    random_rows,
    read_metrics,
    write_rows,
)
from reference import TOLERANCE, load_model, mean_loss, read_weights, write_model
from stars import Star, small_star

LR, STEPS = 0.05, 11
BATCHES = {"a": 1, "b": 3}


def local_star(folder, keys, names, **site_options):
    rows = {name: random_rows(STEPS * BATCHES[name], seed=ord(name)) for name in names}
    sites = {
        name: {"data": write_rows(folder / f"{name}.jsonl", rows[name]), "batch": BATCHES[name]}
        | {"no_shuffle": True}
        | site_options
        for name in names
    }
    job = {"model": write_model(folder / "start"), "steps": STEPS, "sync_every": 4, "clip": 0}
    job |= {"optimizer": "sgd", "lr": LR, "lr_schedule": "constant"}
    return Star(folder, keys, job, sites), rows


def replay(model, rows, rounds, outer):
    """Repeats rounds of plain SGD, with as many steps at each site as the coordinator recorded."""
    optimizer = torch.optim.SGD(model.parameters(), **outer, nesterov=True)
    for parts in rounds:
        tokens = sum(part["tokens"] for part in parts.values())
        mean_steps = sum(part["tokens"] * part["steps"] for part in parts.values()) / tokens
        for shared in model.parameters():
            shared.grad = torch.zeros_like(shared)
        for name, part in parts.items():
            local = copy.deepcopy(model)
            inner = torch.optim.SGD(local.parameters(), LR)
            for _ in range(part["steps"]):
                inner.zero_grad()
                mean_loss(local, [rows[name].pop(0) for _ in range(BATCHES[name])]).backward()
                inner.step()
            weight = part["tokens"] / tokens * mean_steps / part["steps"]
            for shared, own in zip(model.parameters(), local.parameters(), strict=True):
                shared.grad += weight * (shared - own).detach()
        optimizer.step()
    return model.state_dict()


def test_rounds_match_local_sgd_with_an_outer_nesterov_step(tmp_path, star_keys):
    star, rows = local_star(tmp_path, star_keys, "ab", no_overlap=True)
    star.sites["b"] |= {"ranks": 2, "zero": 3, "micro_batch": 1}
    star.finish(wire="exact", outer_lr=0.8, outer_momentum=0.6)

    assert column(star.out, "step") == [4, 8, STEPS]
    outer = {"lr": 0.8, "momentum": 0.6}
    expected = replay(load_model(star.job["model"]), rows, column(star.out, "sites"), outer)
    torch.testing.assert_close(read_weights(star.out / "model"), expected, rtol=0, atol=TOLERANCE)
    for name in star.sites:
        assert_identical_models(tmp_path / name, star.out)


def test_steps_taken_while_a_change_travels_are_neither_lost_nor_counted_twice(tmp_path, star_keys):
    """One site with a plain outer step must then train exactly as it would alone."""
    star, rows = local_star(tmp_path, star_keys, "b")
    with (
        star.listening(wire="exact", outer_lr=1, outer_momentum=0) as coordinator,
        Relay(star.port, round_trip=0.05) as relay,
        star.site("b", relay.port) as site,
    ):
        site.finish()
        coordinator.finish()
    one_round = [{"b": {"tokens": 1, "steps": STEPS}}]
    plain = {"lr": 1, "momentum": 1e-30}
    expected = replay(load_model(star.job["model"]), rows, one_round, plain)
    torch.testing.assert_close(read_weights(star.out / "model"), expected, rtol=0, atol=TOLERANCE)


def test_a_slower_site_takes_fewer_steps_and_changes_travel_in_int4(tmp_path, star_keys):
    star = small_star(tmp_path, star_keys)
    slow = write_rows(tmp_path / "slow.jsonl", random_rows(64, seed=5))
    star.sites["b"] = {"data": slow, "batch": 64, "micro_batch": 1, "eval_every": 30}
    star.sites["b"]["eval_data"] = star.sites["a"]["data"]
    output = star.finish(steps=60, sync_every=20)

    assert "int4 changes after 20 local steps" in output["a"]
    steps = {name: sum(line[name]["steps"] for line in column(star.out, "sites")) for name in "ab"}
    assert steps["a"] == 60
    assert steps["b"] == len(read_metrics(tmp_path / "b")) < 30
    evaluated = [line["step"] for line in read_metrics(tmp_path / "b") if "eval_loss" in line]
    assert evaluated == [40, 60]
    assert column(star.out, "loss")[-1] < column(star.out, "loss")[0]
    assert_identical_models(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_outer_momentum_survives_a_restart_of_the_coordinator(tmp_path, star_keys, number):
    star = small_star(tmp_path, star_keys, names="a")
    star.job |= {"optimizer": "sgd", "lr": 0.1, "sync_every": 3, "outer_momentum": 0.5}
    star.sites["a"]["no_overlap"] = True
    with star.listening(steps=ENDLESS) as coordinator, star.site("a"):
        star.await_step(coordinator, 9)
        coordinator.signal(number)
        coordinator.wait()
    steps = last_step(star.out) + 6
    resumed = star.finish(steps=steps)["coordinator"]
    assert int(re.search(r"Resuming from step (\d+)", resumed)[1]) >= steps - 9
    unbroken = Star(tmp_path / "unbroken", star.keys, star.job, star.sites)
    unbroken.finish(steps=steps)
    assert_identical_models(star.out, unbroken.out)

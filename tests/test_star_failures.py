"""Sites that come, go, stall and misbehave, and a coordinator that is stopped or killed."""

import math
import shutil
import signal
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from bench.relay import Relay
from bench.stand_in import Kind, SessionEndedError
from files import (
    ENDLESS,
    assert_identical_models,
    assert_identical_runs,
    column,
    contents,
    flip,
    last_step,
    read_metrics,
    saved_steps,
)
from processes import only_error, wait_until, warnings_in
from stars import NAMES, Star, keygen, small_star


def another(star, name, **sites):
    return Star(star.folder / name, star.keys, star.job, sites or star.sites)


def took_part(star):
    """The names of each step's sites, joined."""
    lines = (star.out / "metrics.jsonl").read_text().count("\n")
    return ["".join(line["sites"]) for line in read_metrics(star.out)[:lines]]


def await_sites(star, coordinator, names):
    """Returns when a new step has had just those sites."""
    seen = last_step(star.out)
    marks = [f'"{name}": {{' for name in NAMES]

    def has_had_them():
        line = (star.out / "metrics.jsonl").read_text().split("\n")[-2]
        return [mark in line for mark in marks] == [name in names for name in NAMES]

    coordinator.wait_for(lambda: last_step(star.out) > seen and has_had_them())


def test_a_missing_site_stops_the_run_at_the_time_out_with_nothing_lost(tmp_path, star_keys):
    star = small_star(tmp_path, star_keys)
    with star.listening(steps=ENDLESS, timeout=4) as coordinator, star.all_sites() as sites:
        star.await_step(coordinator, 3)
        sites["b"].signal(signal.SIGTERM)
        assert "The same command joins it again" in sites["b"].finish(128 + signal.SIGTERM)
        message = only_error(coordinator.finish(1))
        assert "the run needs 2 sites, and for --timeout 4 s it has had only a" in message
        assert "has stopped the run" in only_error(sites["a"].finish(1))
    reached = last_step(star.out)
    assert f"step {reached} is saved" in message
    assert saved_steps(star.out) == [reached]
    assert not any((star.out / "journal").iterdir())

    unbroken = another(star, "unbroken")
    for run in (star, unbroken):
        run.finish(steps=reached + 9)
    assert_identical_runs(star.out, unbroken.out)


def test_with_min_sites_the_run_goes_on_and_records_who_took_part(tmp_path, star_keys):
    star = small_star(tmp_path, star_keys, NAMES)
    with ExitStack() as stack:
        coordinator = stack.enter_context(star.listening(steps=ENDLESS, min_sites=1, timeout=3))
        first = stack.enter_context(star.site("a"))
        await_sites(star, coordinator, "a")
        second, third = (stack.enter_context(star.site(name)) for name in "bc")
        await_sites(star, coordinator, "abc")
        first.signal(signal.SIGKILL)
        await_sites(star, coordinator, "bc")
        second.signal(signal.SIGSTOP)
        await_sites(star, coordinator, "c")
        second.signal(signal.SIGCONT)
        await_sites(star, coordinator, "bc")

        coordinator.signal(signal.SIGTERM)
        assert "Stopped and saved" in coordinator.finish(128 + signal.SIGTERM)
        steps = last_step(star.out) + 2
        stack.enter_context(star.coordinator(steps=steps, sites=2)).finish()
        assert "gone on without this site" in second.finish()
        third.finish()
    assert column(star.out, "step") == list(range(1, steps + 1))
    assert took_part(star)[-1] == "bc"
    assert_identical_models(tmp_path / "b", tmp_path / "c")


def test_a_cut_connection_resumes_without_a_new_join(tmp_path, star_keys):
    star = small_star(tmp_path, star_keys, names="a")
    with star.listening(steps=30) as coordinator, Relay(star.port) as relay:
        relay.cut_after(500_000)
        with star.site("a", relay.port) as site:
            assert "reconnected to the coordinator" in site.finish()
        assert coordinator.finish().count("site a joins") == 1


def test_a_damaged_journal_costs_only_the_steps_after_the_damage(tmp_path, star_keys):
    star = small_star(tmp_path, star_keys, names="a")
    with star.listening(steps=ENDLESS, save_every=0) as coordinator, star.all_sites():
        star.await_step(coordinator, 8)
        coordinator.signal(signal.SIGKILL)
        coordinator.wait()
    flip(star.out / "journal" / "after-5", -100)
    other = another(star, "other")
    shutil.copytree(star.out, other.out)

    output = star.finish(steps=9)["coordinator"]
    assert "Resuming from step 5" in output
    assert "the steps after 5 are taken again" in output
    unbroken = another(star, "unbroken")
    unbroken.finish(steps=9)
    assert_identical_runs(star.out, unbroken.out)

    before = contents(other.out / "journal")
    with other.coordinator(steps=9, lr=0.5) as mistyped:
        assert "steps that were taken with other settings" in only_error(mistyped.finish(2))
    assert contents(other.out / "journal") == before
    with other.listening(steps=9, lr=0.5, force_resume=True) as forced:
        assert "Resuming" not in forced.output()


@pytest.mark.parametrize(("min_sites", "value"), [(1, math.nan), (2, math.inf), (1, 1e25)])
def test_an_update_that_is_not_finite_is_refused_and_named(tmp_path, star_keys, min_sites, value):
    star = small_star(tmp_path, star_keys)
    with star.listening(steps=3, min_sites=min_sites) as coordinator, star.site("a") as site:
        with star.stand_in("b") as stand_in:
            stand_in.join()
            zeros = [bytes(size) for size in stand_in.fragment_bytes()]
            # It comes last, when the other fragments' sums have been sent already.
            spoilt = [*zeros[:-1], struct.pack("<f", value) + zeros[-1][4:]]
            assert stand_in.take_round(spoilt, tokens=1000) == (min_sites == 1, True)
            for _ in range(2):
                assert stand_in.take_round(zeros, tokens=0) == (True, False)
            stand_in.finish()
        site.finish()
        (warning,) = warnings_in(coordinator.finish())
    assert warning.startswith("site b's update for step 1 is not finite, and is refused")
    first = read_metrics(star.out)[0]
    assert first["sites"]["b"]["refused"]
    assert first.get("skipped", False) == (min_sites == 2)
    if min_sites == 1:
        alone = another(star, "alone", a=star.sites["a"])
        alone.finish(steps=3)
        assert_identical_runs(star.out, alone.out)


def test_a_run_whose_updates_are_never_finite_ends(tmp_path, star_keys):
    star = small_star(tmp_path, star_keys)
    with star.listening(steps=50, lr=1e15, clip=0) as coordinator, star.all_sites() as sites:
        assert "the run has diverged" in only_error(coordinator.finish(1))
        for site in sites.values():
            assert "diverged" in only_error(site.finish(1))
    assert not (star.out / "model").exists()


def test_a_malformed_update_is_refused_and_named_and_the_rest_go_on(tmp_path, star_keys):
    star = small_star(tmp_path, star_keys)
    announcement = (Kind.ANNOUNCEMENT, struct.pack("<2Q", 5, 1))
    faults = [
        ([(Kind.UPDATE, b"")], "kind 11 .update. where kind 10"),
        ([announcement, (Kind.UPDATE, b"short")], "kind 11 .update. with 5 bytes"),
        ([announcement, (Kind.REPORT, bytes(19))], "kind 12 .report. where kind 11"),
        ([(Kind.ANNOUNCEMENT, struct.pack("<2Q", 2**64 - 1, 1))], "as the count of tokens"),
        ([(Kind.ANNOUNCEMENT, struct.pack("<2Q", 5, 0))], "0 as the count of steps"),
        ([(200, b"")], "kind 200 .unknown."),
    ]
    with star.listening(steps=3, min_sites=1, timeout=8) as coordinator:
        for messages, reason in faults:
            with star.stand_in("b") as stand_in:
                stand_in.join()
                for kind, payload in messages:
                    stand_in.send(kind, payload)
                with pytest.raises(SessionEndedError, match=reason):
                    stand_in.receive()
        with star.site("a") as site:
            site.finish()
        warnings = warnings_in(coordinator.finish())
    assert [warning[:7] for warning in warnings[:-1]] == ["site b "] * len(faults)
    assert warnings[-1].startswith("1 of 2 sites got the model")
    assert took_part(star) == ["a"] * 3


def test_a_site_that_is_connected_but_does_nothing_is_left_out(tmp_path, star_keys):
    star = small_star(tmp_path, star_keys)
    with (
        star.listening(steps=2, min_sites=1, timeout=3) as coordinator,
        star.stand_in("b") as stand_in,
        ThreadPoolExecutor() as pool,
        star.site("a") as site,
    ):
        stand_in.join()
        idle = pool.submit(stand_in.receive)
        site.finish()
        assert (
            "site b is left out until it joins again: it made no progress" in coordinator.finish()
        )
        assert isinstance(idle.exception(), SessionEndedError)


def test_a_site_that_keeps_failing_cannot_put_off_the_time_out(tmp_path, star_keys):
    star = small_star(tmp_path, star_keys)
    with star.listening(steps=2, timeout=1) as coordinator:

        def has_ended():
            with suppress(OSError), star.stand_in("b"):
                pass
            return coordinator.has_exited()

        wait_until(has_ended, coordinator.output, seconds=60)
        assert "the run needs 2 sites" in only_error(coordinator.finish(1))


def test_a_late_site_gets_the_model_and_its_held_out_loss(tmp_path, star_keys):
    star = small_star(tmp_path, star_keys)
    first = Star(tmp_path, star_keys, star.job | {"decay_steps": None}, {"a": star.sites["a"]})
    first.finish(steps=3)
    first.sites["a"]["data"] = star.sites["b"]["data"]
    output = first.finish(steps=5)
    assert "the schedule ends at step 3" in output["coordinator"]
    assert "samples are not those that it had earlier" in output["a"]

    late = {"b": star.sites["b"] | {"eval_fraction": 0.2}}
    output = Star(tmp_path, star_keys, first.job, late).finish(steps=5)
    assert "At step 5, the held-out loss is" in output["b"]
    assert_identical_models(tmp_path / "b", tmp_path / "a")


def test_one_site_too_many_is_refused(tmp_path, star_keys):
    star = small_star(tmp_path, star_keys)
    with star.listening(steps=ENDLESS, sites=1) as coordinator, star.site("a"):
        star.await_step(coordinator, 1)
        with star.site("b") as extra:
            assert "the run has all of its --sites 1" in only_error(extra.finish(2))
        await_sites(star, coordinator, "a")


def test_a_key_can_be_withdrawn_and_another_added_while_the_run_goes_on(tmp_path):
    keys = tmp_path / "keys"
    keygen(keys, "--sites", "a,b")
    star = small_star(tmp_path, keys, NAMES)
    with (
        star.listening(steps=ENDLESS, sites=2, min_sites=1, timeout=4) as coordinator,
        star.site("a") as first,
        star.site("b") as second,
    ):
        await_sites(star, coordinator, "ab")
        assert "now trusts a and c" in keygen(keys, "--withdraw", "b", "--sites", "c")
        assert "does not trust this site's certificate" in only_error(second.finish(2))
        with star.site("c"):
            await_sites(star, coordinator, "ac")
        assert "Resuming" not in first.output()

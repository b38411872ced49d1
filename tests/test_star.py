"""Sites with data of their own must train as one process does on all of it."""

import json
import re
import signal
import subprocess
from contextlib import ExitStack

import pytest
import torch

import forked
from files import (
    assert_identical_models,
    column,
    contents,
    last_step,
    random_rows,
    read_metrics,
    write_config,
    write_rows,
)
from processes import only_error
from reference import (
    GPT2,
    TOLERANCE,
    assert_matches_reference,
    load_model,
    loss_near,
    masked_rows,
    plain_sgd,
    read_weights,
    write_model,
)
from stars import Star, small_star

BATCHES = {"a": 1, "b": 4, "c": 3}


def pooled_star(folder, keys, layouts, config=None, **changes):
    """Returns a star, with the rows and the options of one process that takes the same steps."""
    options = plain_sgd(batch=sum(BATCHES.values()), clip=0.5, lr=0.5) | changes
    rows = masked_rows(2 * options["steps"])
    steps = [rows[i : i + options["batch"]] for i in range(0, len(rows), options["batch"])]
    sites, first = {}, 0
    for (name, batch), layout in zip(BATCHES.items(), layouts, strict=True):
        own = [row for step in steps for row in step[first : first + batch]]
        data = write_rows(folder / f"{name}.jsonl", own)
        sites[name] = {"data": data, "batch": batch, "no_shuffle": True} | layout
        first += batch
    model = write_model(folder / "start", **{"num_hidden_layers": 3} | (config or {}))
    job = {key: value for key, value in options.items() if key not in {"batch", "no_shuffle"}}
    return Star(folder, keys, job | {"model": model}, sites), rows, options


def assert_all_have_one_model(star):
    for name in star.sites:
        assert_identical_models(star.folder / name, star.out)


@pytest.mark.parametrize(
    ("layouts", "config"),
    [
        (
            [{}, {"ranks": 2, "zero": 3, "micro_batch": 1}, {"ranks": 2, "tp": 2}],
            {"num_key_value_heads": 1},
        ),
        (
            [{"engine": "transformers"}, {"ranks": 2, "shares": "3,1"}, {"ranks": 2, "pp": 2}],
            GPT2,
        ),
    ],
    ids=["ZeRO-3 and tensor parallel", "both engines and a pipeline"],
)
def test_unequal_sites_match_one_process(tmp_path, star_keys, layouts, config):
    star, rows, options = pooled_star(tmp_path, star_keys, layouts, config)
    held_out = random_rows(3, seed=9)
    star.sites["b"]["eval_data"] = write_rows(tmp_path / "held-out.jsonl", held_out)
    output = star.finish()

    assert_matches_reference(star.out, load_model(star.job["model"]), rows, options)
    assert_all_have_one_model(star)
    first = read_metrics(star.out)[0]
    assert {name: part["tokens"] for name, part in first["sites"].items()} == {
        "a": 3,
        "b": 80,
        "c": 77,
    }
    assert column(tmp_path / "a", "tokens")[0] == 3
    assert column(tmp_path / "a", "grad_norm") == column(star.out, "grad_norm")
    assert read_metrics(tmp_path / "b")[-1]["eval_loss"] == loss_near(
        load_model(star.out / "model"), held_out
    )
    assert "eval_loss" not in (star.out / "metrics.jsonl").read_text()
    assert not any("warning" in text for text in (output["coordinator"], output["a"]))


def test_killing_a_site_and_then_the_coordinator_changes_nothing(tmp_path, star_keys):
    layouts = [{}, {"ranks": 2, "zero": 2}, {"micro_batch": 1}]
    adamw = {"optimizer": "adamw", "lr": 0.001, "adam_eps": 1e-4, "steps": 60}
    star, rows, options = pooled_star(tmp_path, star_keys, layouts, **adamw)
    with ExitStack() as stack:
        coordinator = stack.enter_context(star.listening())
        sites = stack.enter_context(star.all_sites())
        star.await_step(coordinator, 3)
        sites["c"].signal(signal.SIGKILL)
        sites["c"].wait()
        killed_at = last_step(star.out)

        sites["c"] = stack.enter_context(star.site("c"))
        star.await_step(coordinator, killed_at + 3)
        sites["c"].signal(signal.SIGSTOP)  # so that the run cannot end first
        coordinator.signal(signal.SIGKILL)
        coordinator.wait()
        sites["c"].signal(signal.SIGCONT)
        told = last_step(tmp_path / "a")
        assert told < options["steps"]

        resumed = stack.enter_context(star.coordinator()).finish()
        for site in sites.values():
            site.finish()
    assert int(re.search(r"Resuming from step (\d+)", resumed)[1]) >= told
    assert_matches_reference(star.out, load_model(star.job["model"]), rows, options)
    assert_all_have_one_model(star)
    assert column(tmp_path / "a", "step") == list(range(1, options["steps"] + 1))


def test_lora_comes_from_the_coordinator_and_matches_one_process(tmp_path, star_keys):
    layouts = [{"engine": "transformers"}, {"ranks": 2, "tp": 2}, {"adapter_only": True}]
    lora = {"lora_rank": 4, "lora_targets": "all-linear"}
    star, rows, options = pooled_star(tmp_path, star_keys, layouts, **lora)
    star.sites["a"] |= lora  # a site may repeat them
    star.finish()
    data = write_rows(tmp_path / "all.jsonl", rows)
    forked.train(model=star.job["model"], data=data, out=tmp_path / "one", **options)

    expected = read_weights(tmp_path / "one" / "model")
    torch.testing.assert_close(read_weights(star.out / "model"), expected, rtol=0, atol=TOLERANCE)
    assert column(star.out, "loss") == pytest.approx(column(tmp_path / "one", "loss"), abs=1e-4)
    assert contents(tmp_path / "c" / "adapter") == contents(star.out / "adapter")
    assert not (tmp_path / "c" / "model").exists()


@pytest.mark.parametrize(("wire", "share"), [("fp8", 0.3), ("int4", 0.17)])
def test_a_lossy_wire_sends_less_and_keeps_the_copies_equal(tmp_path, star_keys, wire, share):
    star = small_star(tmp_path, star_keys, hidden_size=64, intermediate_size=128)
    held_out = write_rows(tmp_path / "held-out.jsonl", random_rows(3, seed=9))
    for site in star.sites.values():
        site |= {"eval_data": held_out, "eval_every": 5}
    star.finish(steps=6, grad_wire=wire)

    first, second = (read_metrics(tmp_path / name)[4] for name in star.sites)
    assert first["eval_loss"] == second["eval_loss"]  # before the final weights are handed out
    parameters = sum(map(torch.numel, read_weights(star.out / "model").values()))
    assert first["grad_wire_bytes"] < share * 4 * parameters
    assert 0 < first["grad_wire_error"] < 0.15


def test_an_update_leaves_while_backward_goes_on(tmp_path, star_keys):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8}
    star = small_star(tmp_path, star_keys, names="a", **sizes)
    star.sites["a"] |= {"batch": 7, "trace": tmp_path / "trace.json"}
    star.finish(steps=4)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    starts = [event["ts"] for event in events if event["name"] == "send the update"]
    passes = [event for event in events if event["name"].startswith("backward")]
    during = [sum(0 < start - one["ts"] < one["dur"] for start in starts) for one in passes]
    assert max(during) > 2  # more than the announcement


@pytest.fixture(scope="module")
def finished(tmp_path_factory, star_keys):
    star = small_star(tmp_path_factory.mktemp("finished"), star_keys)
    star.sites["b"] |= {"state": "8bit", "dtype": "bf16"}
    star.job["steps"] = 4
    star.output = star.finish()
    return star


def test_a_site_with_lossy_state_ends_with_the_coordinators_model(finished):
    ours, theirs = (read_weights(out / "model") for out in (finished.folder / "b", finished.out))
    torch.testing.assert_close(ours, theirs, rtol=2**-15, atol=0)


def test_each_site_logs_its_peers_fingerprint_and_what_it_sent(finished):
    def fingerprint(name):
        words = ["openssl", "x509", "-noout", "-fingerprint", "-sha256", "-in"]
        shown = subprocess.check_output([*words, finished.keys / f"{name}.pem"], text=True)
        return shown.strip().partition("=")[2]

    log = (finished.folder / "a" / "link.log").read_text()
    assert (
        f"coordinator has the certificate with SHA-256 fingerprint {fingerprint('coordinator')}"
        in log
    )
    sent = re.search(r"sent to the coordinator since the session began: (.*)", log)[1]
    counts = {kind: int(size) for kind, size in re.findall(r"(\w+) (\d+) bytes? in", sent)}
    assert list(counts) == ["ready", "announcement", "update", "report", "done"]
    assert counts["update"] == sum(column(finished.folder / "a", "grad_wire_bytes"))
    assert (
        f"site b has the certificate with SHA-256 fingerprint {fingerprint('b')}"
        in (finished.output["coordinator"])
    )


def test_a_coordinators_folder_serves_export_and_report(finished, call, tmp_path):
    call("export", finished.out, "--out", tmp_path / "model")
    torch.testing.assert_close(
        read_weights(tmp_path / "model"), read_weights(finished.out / "model"), rtol=0, atol=0
    )
    call("report", finished.out, finished.folder / "a", "--out", tmp_path / "report.html")


def test_the_recorded_options_give_a_finished_runs_model_again(finished):
    before = contents(finished.folder / "a" / "model")
    (finished.folder / "a" / "model" / "model.safetensors").unlink()
    with (
        forked.start("coordinator", config=finished.out / "options.toml", sites=1) as coordinator,
        forked.start("train", config=finished.folder / "a" / "options.toml") as site,
    ):
        site.finish()
        assert "Resuming from step 4" in coordinator.finish()
    assert contents(finished.folder / "a" / "model") == before


def test_a_site_that_cannot_take_part_says_why_and_the_coordinator_goes_on(tmp_path, star_keys):
    star = small_star(tmp_path, star_keys, names="a")
    (tmp_path / "used" / "model").mkdir(parents=True)
    (tmp_path / "used" / "model" / "config.json").write_text("{}")
    refusals = [
        ({"lr": 0.0001}, "--lr is 0.0001 here and 0.01 at the coordinator"),
        ({"lora_rank": 2}, "here and not given at the coordinator"),
        ({"model": write_config(tmp_path / "wide", intermediate_size=48)}, "other settings in"),
        ({"model": write_model(tmp_path / "trained")}, "has other weights than the coordinator's"),
        ({"engine": "transformers"}, "use the coordinator's --engine native"),
        ({"out": tmp_path / "used"}, "is from another run"),
    ]
    with star.listening(steps=2) as coordinator:
        for changes, message in refusals:
            with star.site("a", **changes) as site:
                assert message in only_error(site.finish(2))
        with star.site("a") as site:
            site.finish()
        log = coordinator.finish()
    assert log.count("site a refused: its own log has the reason") == len(refusals)
    assert json.loads((tmp_path / "used" / "model" / "config.json").read_text()) == {}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("coordinator --steps 1", "--sites is required"),
        ("coordinator --sites 2", "--steps is required"),
        ("coordinator --sites 2 --steps 1 --min-sites 3", "--min-sites 3 is more than --sites 2"),
        ("coordinator --sites 2 --steps 1 --batch 3", "each site has its own data, batch"),
        ("coordinator --sites 2 --steps 1 --outer-lr 0.7", "--outer-lr needs --sync-every"),
        ("coordinator --sites 2 --steps 1 --sync-every 2 --grad-wire fp8", "give --weight-wire"),
        ("coordinator --sites 2 --steps 1 --key KEYS/a.pem", "cannot be the coordinator's key"),
        ("train --epochs 2", "--epochs is not for a site that joins"),
        ("train --save-every 2", "--save-every is not for a site that joins"),
        ("train --cloud 127.0.0.1:1", "--cloud and --join cannot be combined"),
        ("train --edge-layers 1,1", "--edge-layers needs --cloud"),
        ("train --join 127.0.0.1", "--join '127.0.0.1' names no port"),
    ],
)
def test_contradictions_are_refused_before_any_connection(call, job, star_keys, words, message):
    command, *rest = words.replace("KEYS", str(star_keys)).split()
    own = {
        "coordinator": ["--listen", "127.0.0.1:1", "--key", star_keys / "coordinator.pem"],
        "train": ["--join", "127.0.0.1:1", "--key", star_keys / "a.pem", "--data", job["data"]],
    }[command]
    own += ["--nproc", 2] * (command == "train")  # so that this process becomes no rank
    files = ["--model", job["model"], "--out", job["out"]]
    assert message in only_error(call(command, *files, *own, *rest, status=2))

"""A coordinator and two sites of one core each. Each site has a relay as its own link."""

import json
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench.job import FARSPAN, FARSPAN_TRAIN
from bench.measure import POLL_SECONDS, read_metrics
from bench.ranks import Rank, watch
from bench.relay import HOST, Relay
from bench.sites import start_pinned

SITES = ("plays", "maths")
HOUR = 3600

# Megabits per second, or None for an unlimited link; and the round trip in seconds.
Distance = tuple[int | None, float]
OPEN: Distance = (None, 0)
FAR: Distance = (20, 0.1)


def name_of(link: Distance) -> str:
    return f"{link[0]} Mbit/s, {1000 * link[1]:g} ms" if link[0] else "open"


def read_texts(data: Path) -> dict[str, str]:
    """What each site has: Shakespeare's plays, and word problems with their solutions."""
    problems = map(json.loads, (data / "gsm8k.jsonl").read_bytes().splitlines())
    return {
        "plays": (data / "shakespeare.txt").read_text(encoding="utf-8"),
        "maths": "".join(f"{row['question']}\n{row['answer']}\n\n" for row in problems),
    }


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def start_coordinator(folder: Path, names: Sequence[str], flags: str) -> Iterator[tuple[Rank, int]]:
    """Yields the process and its port. The keys and its output, `out`, go in `folder`."""
    keygen = [*FARSPAN, "keygen", "--out", str(folder), "--sites", ",".join(names)]
    subprocess.run(keygen, check=True, stdout=subprocess.DEVNULL)
    port, log = free_port(), folder / "coordinator.log"
    command = [*FARSPAN, "coordinator", "--listen", f"{HOST}:{port}", "--sites", str(len(names))]
    command += ["--key", str(folder / "coordinator.pem"), "--out", str(folder / "out")]
    with start_pinned([*command, "--threads", "1", *flags.split()], None, log) as coordinator:
        for _ in watch([coordinator], HOUR):
            if "listening on" in log.read_text():
                break
        yield coordinator, port


@contextmanager
def start_star(
    folder: Path, model: str, data: Path, flags: str, site_flags: str, link: Distance
) -> Iterator[tuple[list[Rank], Relay]]:
    """Yields the processes and one site's relay. Each site trains on NAME.jsonl in `data`."""
    with ExitStack() as stack:
        starting = start_coordinator(folder, SITES, f"--model {model} {flags}")
        coordinator, port = stack.enter_context(starting)
        ranks = [coordinator]
        for core, site in enumerate(SITES):
            relay = stack.enter_context(Relay(port, *link))
            command = [*FARSPAN_TRAIN, "--join", f"{HOST}:{relay.port}", "--model", model]
            command += ["--key", str(folder / f"{site}.pem"), "--out", str(folder / site)]
            command += ["--data", str(data / f"{site}.jsonl"), "--no-shuffle", *site_flags.split()]
            ranks.append(stack.enter_context(start_pinned(command, core, folder / f"{site}.log")))
        yield ranks, relay


def time_between(ranks: Sequence[Rank], out: Path, first: int, last: int) -> float:
    """Lets a run finish, and returns its seconds per step from one step to another."""
    times: dict[int, float] = {}
    path, size = out / "metrics.jsonl", 0
    for _ in watch(ranks, HOUR, 10 * POLL_SECONDS):
        if path.exists() and size != (size := path.stat().st_size):
            for line in read_metrics(out):
                times.setdefault(int(line["step"]), time.perf_counter())
    return (times[last] - times[first]) / (last - first)


def write_rows(path: Path, rows: Sequence[Sequence[int]]) -> Path:
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return path


def loss_on(rows: Path, model: Path | str) -> float:
    command = [*FARSPAN, "eval", "--device", "cpu", "--model", str(model), "--data", str(rows)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return float(re.findall(r"^loss (\S+)", output, re.MULTILINE)[0])

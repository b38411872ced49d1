"""How a coordinator's processor time and memory grow with the number of sites."""

import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.job import BENCH_MODEL
from bench.measure import announce, scratch
from bench.report import Report
from bench.stand_in import StandIn
from bench.stars import start_coordinator

COUNTS = (1, 2, 4, 8, 16, 32)
ROUNDS = 8


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(count: int) -> tuple[float, float]:
    """Processor seconds per round after the first, and the peak of resident bytes."""
    announce(f"{count} stand-in sites")
    names = [f"site-{number}" for number in range(count)]
    with scratch() as folder:
        (folder / "config.json").write_text(json.dumps(BENCH_MODEL.config()))
        flags = f"--model {folder} --steps 100 --grad-wire fp8"
        with start_coordinator(folder, names, flags) as (process, port):
            times: list[float] = []
            together = threading.Barrier(
                count, lambda: times.append(processor_seconds(process.pid))
            )

            def take_part(name: str) -> None:
                with StandIn(port, folder / f"{name}.pem") as site:
                    site.join()
                    zeros = [bytes(size) for size in site.fragment_bytes()]
                    for _ in range(1 + ROUNDS):
                        site.take_round(zeros)
                        together.wait(timeout=120)

            with ThreadPoolExecutor(count) as pool:
                list(pool.map(take_part, names))
            status = Path(f"/proc/{process.pid}/status").read_text()
    return (times[-1] - times[0]) / ROUNDS, 1024 * float(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def coordinator(report: Report, _repeats: int) -> None:
    costs = {count: measure(count) for count in COUNTS}
    report.table(
        "The bench model, with fp8 gradients at every step",
        ["Sites", "Processor seconds per step", "Peak MB"],
        [[str(count), f"{time:.2f}", f"{peak / 1e6:.0f}"] for count, (time, peak) in costs.items()],
        costs,
    )
    for index, what in enumerate(("time", "memory")):
        overall = costs[COUNTS[-1]][index] / costs[1][index]
        report.at_most(f"The {what} with {COUNTS[-1]} sites, over that with 1", overall, COUNTS[-1])
        growth = max(costs[2 * count][index] / costs[count][index] for count in COUNTS[:-1])
        report.at_most(f"The most that {what} grows when the sites double", growth, 2)

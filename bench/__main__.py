"""Measures Farspan against PyTorch, prints Markdown tables and saves the figures as JSON.

The exit status is 1 if a run failed. A missed target is reported, and is not a failure.
"""

import argparse
import signal
import sys
from pathlib import Path

from bench import suites
from bench.coordinator import coordinator
from bench.hosts import can_make_hosts
from bench.integrations import meta, sft
from bench.links import links
from bench.lossy_storage import qlora, state
from bench.many_sites import exact_steps, local_quality, local_steps
from bench.mirror import mirror
from bench.quality import quality
from bench.ranks import RunError
from bench.report import Report
from bench.saving import saving
from bench.sites import sites
from bench.storage import footprint, storage
from bench.tuning import tuning
from bench.updates import updates
from bench.vision import vision

DEFAULT_SUITES = {
    "links": links,
    "step": suites.step,
    "bf16": suites.bf16,
    "hosts": suites.hosts,
    "memory": suites.memory,
    "storage": storage,
    "footprint": footprint,
    "saving": saving,
    "sites": sites,
    "mirror": mirror,
    "coordinator": coordinator,
    "engines": suites.engines,
    "sft": sft,
    "meta": meta,
    "vision": vision,
}
# Each of these needs a file in the --data folder, which is not in the repository.
DATA_SUITES = {
    "updates": (updates, "shakespeare.txt"),
    "quality": (quality, "shakespeare.txt"),
    "state": (state, "shakespeare.txt"),
    "qlora": (qlora, "shakespeare.txt"),
    "tuning": (tuning, "gsm8k.jsonl"),
    "exact-steps": (exact_steps, "gsm8k.jsonl"),
    "local-steps": (local_steps, "gsm8k.jsonl"),
    "local-quality": (local_quality, "gsm8k.jsonl"),
}
ALL_SUITES = [*DEFAULT_SUITES, *DATA_SUITES]
LOCAL_SUITES = {"memory", "footprint", "saving", "sites", "mirror", "coordinator", "vision", "meta"}
LOCAL_SUITES |= DATA_SUITES.keys() - {"local-steps"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    names = ", ".join(ALL_SUITES)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"{names}; the last eight only if named"
    )
    parser.add_argument("--repeats", type=int, default=3, help="runs per timing (3)")
    parser.add_argument("--out", type=Path, default="out/bench", help="JSON folder (%(default)s)")
    parser.add_argument(
        "--data", type=Path, default="../shared/data", help="folder of data files (%(default)s)"
    )
    args = parser.parse_args()
    for suite in args.suites:
        if suite not in ALL_SUITES:
            parser.error(f"there is no suite {suite}; choose from {names}")
    if args.repeats < 1:
        parser.error(f"--repeats {args.repeats} must be 1 or more")
    return args


def reason_to_skip(suite: str, data: Path) -> str | None:
    if suite in DATA_SUITES and not (data / DATA_SUITES[suite][1]).is_file():
        return f"{data} has no {DATA_SUITES[suite][1]}; name a folder that does with --data"
    if suite not in LOCAL_SUITES and not can_make_hosts():
        return "it needs network namespaces; run it as root, with iproute2 installed"
    return None


def main() -> int:
    args = parse_arguments()
    # SIGTERM raises KeyboardInterrupt as Ctrl-C does, so that the ranks are killed on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    args.out.mkdir(parents=True, exist_ok=True)
    status = 0
    for suite in args.suites or DEFAULT_SUITES:
        if reason := reason_to_skip(suite, args.data):
            print(f"## {suite}\n\nSkipped: {reason}.\n")
            continue
        report = Report(suite, args.out / f"{suite}.json")
        try:
            if suite in DATA_SUITES:
                run, name = DATA_SUITES[suite]
                run(report, args.data / name)
            else:
                DEFAULT_SUITES[suite](report, args.repeats)
        except RunError as error:
            print(f"The {suite} suite failed. {error}", file=sys.stderr)
            status = 1
        else:
            report.finish()
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

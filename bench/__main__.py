"""Measures Farspan beside PyTorch, prints Markdown tables and saves the figures as JSON.

The exit status is 1 if a run failed. A missed target is reported, and is not a failure.
"""

import argparse
import signal
import sys
from pathlib import Path

from bench import suites
from bench.hosts import can_make_hosts
from bench.links import links
from bench.quality import quality
from bench.ranks import RunError
from bench.report import Report
from bench.saving import saving
from bench.sites import sites

DEFAULT_SUITES = {
    "links": links,
    "step": suites.step,
    "hosts": suites.hosts,
    "memory": suites.memory,
    "saving": saving,
    "sites": sites,
}
ALL_SUITES = [*DEFAULT_SUITES, "quality"]
LOCAL_SUITES = {"memory", "saving", "sites", "quality"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    names = ", ".join(ALL_SUITES)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"{names}; all but quality by default"
    )
    parser.add_argument("--repeats", type=int, default=3, help="runs behind each timing (3)")
    parser.add_argument("--out", type=Path, default="out/bench", help="for the JSON (%(default)s)")
    parser.add_argument(
        "--text",
        type=Path,
        default="../shared/data/shakespeare.txt",
        help="what the quality suite trains on (%(default)s)",
    )
    args = parser.parse_args()
    for suite in args.suites:
        if suite not in ALL_SUITES:
            parser.error(f"there is no suite {suite}; choose from {names}")
    if args.repeats < 1:
        parser.error(f"--repeats {args.repeats} must be 1 or more")
    return args


def reason_to_skip(suite: str, text: Path) -> str | None:
    if suite == "quality" and not text.is_file():
        return f"{text} does not exist; name about 1 MB of text with --text"
    if suite not in LOCAL_SUITES and not can_make_hosts():
        return "it needs network namespaces; run it as root, with iproute2 installed"
    return None


def main() -> int:
    args = parse_arguments()
    # Unwinds as Ctrl-C does, which ends the ranks.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    args.out.mkdir(parents=True, exist_ok=True)
    status = 0
    for suite in args.suites or DEFAULT_SUITES:
        if reason := reason_to_skip(suite, args.text):
            print(f"## {suite}\n\nSkipped: {reason}.\n")
            continue
        report = Report(suite, args.out / f"{suite}.json")
        try:
            if suite == "quality":
                quality(report, args.text, args.out / "quality.svg")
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

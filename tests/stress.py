"""Hits training with seeded faults, and compares each result with that of an unbroken run.

The seed chooses the faults and their delays. The exact moments depend on the machine too.
"""

import argparse
import os
import tempfile
from pathlib import Path

from chaos.library import Library
from chaos.many_sites import ManySites
from chaos.one_site import Replicas, Sharded
from chaos.two_sites import TwoSites

# With each one's share of the faults.
SCENARIOS = {Sharded: 0.1, Replicas: 0.15, TwoSites: 0.4, ManySites: 0.25, Library: 0.1}


def main():
    names = [scenario.__name__ for scenario in SCENARIOS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300, help="(default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    parser.add_argument("--only", choices=names, help="give all faults to this scenario")
    args = parser.parse_args()
    lines = []
    with tempfile.TemporaryDirectory(prefix="farspan-stress-") as folder:
        os.environ["FARSPAN_CACHE"] = f"{folder}/cache"
        for (scenario, share), name in zip(SCENARIOS.items(), names, strict=True):
            if args.only not in {None, name}:
                continue
            faults = args.faults if args.only else round(share * args.faults)
            counts, worst = scenario(Path(folder, name), args.seed).run(
                faults, lambda line, name=name: print(f"{name}: {line}", flush=True)
            )
            for fault, count in sorted(counts.items()):
                lines.append(f"{name:10}{fault:21}{count:4} times, at most {worst[fault]} lost")
    print("", *lines, "Every model is bit-identical to its unbroken run's.", sep="\n")


if __name__ == "__main__":
    main()

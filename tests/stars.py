"""Starts a coordinator and its sites as real processes."""

from contextlib import ExitStack, contextmanager

import forked
from bench.stand_in import StandIn
from files import last_step, random_rows, write_config, write_rows
from processes import FARSPAN, free_port

NAMES = ("a", "b", "c")


def keygen(folder, *words):
    with forked.Fork([*FARSPAN, "keygen", "--out", folder, *words]) as process:
        return process.finish()


class Star:
    """`job` has the coordinator's options, and `sites` each site's own, by name."""

    def __init__(self, folder, keys, job, sites):
        self.folder, self.keys, self.job, self.sites = folder, keys, job, sites
        self.port, self.out = free_port(), folder / "coordinator"

    @contextmanager
    def coordinator(self, **changes):
        link = {"listen": f"127.0.0.1:{self.port}", "key": self.keys / "coordinator.pem"}
        options = {"sites": len(self.sites), "out": self.out} | link | self.job | changes
        with forked.start("coordinator", **options) as process:
            yield process

    @contextmanager
    def listening(self, **changes):
        with self.coordinator(**changes) as process:
            process.wait_for(lambda: "listening on" in process.output())
            yield process

    @contextmanager
    def site(self, name, port=None, **changes):
        """Yields its first rank."""
        link = {"join": f"127.0.0.1:{port or self.port}", "key": self.keys / f"{name}.pem"}
        options = {"model": self.job["model"], "out": self.folder / name} | link
        options |= self.sites.get(name, {}) | changes
        ranks = options.pop("ranks", 1)
        if ranks == 1:
            with forked.start("train", **options) as process:
                yield process
        else:
            with forked.start_training(ranks, **options) as processes:
                yield processes[0]

    @contextmanager
    def all_sites(self, **changes):
        with ExitStack() as stack:
            yield {name: stack.enter_context(self.site(name, **changes)) for name in self.sites}

    def stand_in(self, name):
        return StandIn(self.port, self.keys / f"{name}.pem")

    def await_step(self, coordinator, step):
        coordinator.wait_for(lambda: last_step(self.out) >= step)

    def finish(self, **changes):
        """Everyone's output, by name."""
        with self.listening(**changes) as coordinator, self.all_sites() as sites:
            everyone = sites | {"coordinator": coordinator}
            return {name: process.finish() for name, process in everyone.items()}


def small_star(folder, keys, names=NAMES[:2], **config):
    """Sites with shuffled data, whose epochs differ in length and end in a short batch."""
    job = {"model": write_config(folder / "start", **config), "lr": 0.01, "decay_steps": 400}
    sites = {
        name: {
            "data": write_rows(folder / f"{name}.jsonl", random_rows(7 + 4 * i, seed=i)),
            "batch": 2 + 2 * i,
        }
        for i, name in enumerate(names)
    }
    return Star(folder, keys, job | {"warmup": 2, "weight_decay": 0.1}, sites)

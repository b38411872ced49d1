"""Faults in a coordinator, its three sites and their links."""

import shutil
import signal
import time
from contextlib import ExitStack

from bench.relay import Relay
from chaos.scenario import HANG_SECONDS, SAVE_EVERY, Scenario, fill_disk, first_step_in, send
from files import ENDLESS, assert_identical_models, assert_identical_runs, last_step
from processes import wait_until
from stars import NAMES, Star, keygen, small_star

COORDINATOR = "coordinator"
EVERYONE = (COORDINATOR, *NAMES)


class ManySites(Scenario):
    faults = ("kill_site", "kill_coordinator", "stop", "cut", "lost_disk", "full_disk")

    def __init__(self, folder, seed):
        super().__init__(folder, seed)
        keygen(folder / "keys", "--sites", ",".join(NAMES))
        self.star = small_star(folder, folder / "keys", NAMES, attention_dropout=0.1)
        self.star.job |= {"save_every": SAVE_EVERY, "grad_wire": "fp8"}
        self.out = self.star.out
        self.relay = self.stack.enter_context(Relay(self.star.port, round_trip=0.01))
        self.stacks = {name: self.stack.enter_context(ExitStack()) for name in EVERYONE}
        self.processes = {}
        self.restarted = COORDINATOR

    def start(self):
        for name in reversed(EVERYONE):
            if name in self.processes and not self.processes[name].has_exited():
                continue
            self.stacks[name].close()
            self.restarted = name
            self.processes[name] = self.stacks[name].enter_context(
                self.star.coordinator(steps=ENDLESS)
                if name == COORDINATOR
                else self.star.site(name, self.relay.port)
            )

    def output(self):
        return "".join(f"{name}:\n{one.output()[-2000:]}" for name, one in self.processes.items())

    def steps_reached(self):
        """A step counts once a site has been told of it."""
        return max(last_step(self.folder / name) for name in NAMES)

    def await_training(self):
        process = self.processes[self.restarted]
        wait_until(lambda: first_step_in(process.output()), self.output, HANG_SECONDS)
        return first_step_in(process.output()) - 1

    def await_steps(self, count):
        goal = self.steps_reached() + count
        wait_until(lambda: self.steps_reached() >= goal, self.output, HANG_SECONDS)

    def kill(self, name):
        send(self.processes[name], signal.SIGKILL)
        self.processes[name].wait(HANG_SECONDS)
        time.sleep(0.1)  # what is on its way may still complete a step
        return 0

    def kill_site(self):
        return self.kill(self.random.choice(NAMES))

    def kill_coordinator(self):
        return self.kill(COORDINATOR)

    def interrupt_start(self):
        self.kill(self.restarted)

    def stop(self):
        process = self.processes[self.random.choice(EVERYONE)]
        send(process, signal.SIGTERM)
        assert process.wait(HANG_SECONDS) == 128 + signal.SIGTERM, self.output()
        return 0

    def cut(self):
        before = self.processes[COORDINATOR].output().count(" joins ")
        self.relay.cut()
        self.await_steps(3)
        assert self.processes[COORDINATOR].output().count(" joins ") == before, self.output()

    def lost_disk(self):
        name = self.random.choice(NAMES)
        self.kill(name)
        shutil.rmtree(self.folder / name)
        return 0

    def full_disk(self):
        fill_disk(self.processes[COORDINATOR], self.random)
        assert self.processes[COORDINATOR].wait(HANG_SECONDS) == 1, self.output()
        time.sleep(0.1)
        return 0

    def compare_with_unbroken_run(self, steps):
        unbroken = Star(self.folder / "unbroken", self.star.keys, self.star.job, self.star.sites)
        self.star.finish(steps=steps)
        unbroken.finish(steps=steps, save_every=0)
        assert_identical_runs(self.out, unbroken.out)
        for name in NAMES:
            assert_identical_models(self.folder / name, unbroken.out)

"""Runs the command as local ranks under torchrun's elastic agent.

The agent decides when to start and restart the ranks. Ranks report their own failures, so they run
as plain processes, without torchrun's error report. They rendezvous through a file, not a port.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

from torch.distributed import HashStore
from torch.distributed.elastic.agent.server import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

_BAD_INPUT = 2
# The same as in src/frontends/cli/signals.cpp. The optional ones stay ignored if they are, as
# SIGHUP is under nohup.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_OPTIONAL_STOP_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_STOPPED = {128 + number for number in _STOP_SIGNALS + _OPTIONAL_STOP_SIGNALS}
_GRACE_SECONDS = 3.0  # after a failure, time for the surviving ranks to report its cause
_SAVE_SECONDS = 1800.0  # and then to save; a rank gives up by itself if its save stalls


def _report(text: str) -> None:
    with suppress(OSError):  # the terminal has hung up
        print(f"farspan: {text}", file=sys.stderr, flush=True)


def _is_suspended(process: subprocess.Popen[bytes]) -> bool:
    return os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None


class _LocalRendezvous(RendezvousHandler):
    def next_rendezvous(self) -> RendezvousInfo:
        return RendezvousInfo(HashStore(), 0, 1, RendezvousStoreInfo("localhost", 0))

    def get_backend(self) -> str:
        return "local"

    def get_run_id(self) -> str:
        return "farspan"

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True


class _Agent(SimpleElasticAgent):
    def __init__(self, ranks: int, restarts: int) -> None:
        spec = WorkerSpec(
            role="rank",
            local_world_size=ranks,
            rdzv_handler=_LocalRendezvous(),
            entrypoint=sys.executable,
            max_restarts=restarts,
            monitor_interval=0.05,
        )
        super().__init__(spec)
        self.status = 0
        self._ranks: list[subprocess.Popen[bytes]] = []
        self._stop_signal = 0

    def stop(self, number: int, _frame: object) -> None:
        """Tells the ranks to save and stop. A second Ctrl-C kills them without waiting."""
        force = self._stop_signal != 0 and number == signal.SIGINT
        self._stop_signal = number
        for rank in self._ranks:
            rank.send_signal(signal.SIGKILL if force else signal.SIGTERM)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        spec = worker_group.spec
        if self._ranks:
            restart = spec.max_restarts - self._remaining_restarts
            _report(f"restart {restart} of {spec.max_restarts}")
        with tempfile.TemporaryFile() as file:  # conda-forge's Python has no os.memfd_create
            store = os.dup(file.fileno())
        shared = os.environ | {
            "WORLD_SIZE": str(spec.local_world_size),
            "FARSPAN_STORE": f"/proc/self/fd/{store}",
            "FARSPAN_LAUNCHER": str(os.getpid()),
        }
        self._ranks = [
            subprocess.Popen(
                [sys.executable, "-m", "farspan", *sys.argv[1:]],
                env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                pass_fds=[store],
            )
            for rank in range(spec.local_world_size)
        ]
        os.close(store)
        if self._stop_signal:  # the signal arrived while the ranks were starting
            for process in self._ranks:
                process.terminate()
        return {rank: process.pid for rank, process in enumerate(self._ranks)}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        statuses = [rank.poll() for rank in self._ranks]
        if all(status in {None, 0, *_STOPPED} for status in statuses):
            if None in statuses:
                return RunResult(WorkerState.HEALTHY)
            self.status = max(status or 0 for status in statuses)
        else:
            self.status = self._await_failure()
            self._stop_workers(worker_group)
        if self.status and self._stop_signal:
            self.status = 1 if 1 in statuses else 128 + self._stop_signal
        if self.status != 1 or self._stop_signal:
            self._remaining_restarts = 0  # a restart would not help, or the user asked to stop
        if self.status:
            return RunResult(WorkerState.FAILED)
        return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(range(len(self._ranks))))

    def _await_ranks(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for process in self._ranks:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))

    def _await_failure(self) -> int:
        self._await_ranks(_GRACE_SECONDS)
        statuses = [rank.poll() for rank in self._ranks]
        for rank, status in enumerate(statuses):
            if status is not None and status < 0 and not self._stop_signal:
                cause = signal.strsignal(-status)  # only the parent process can see this
                _report(f"rank {rank} ended by signal {-status} ({cause})")
        # SIGTERM ends a rank that has not begun to train. One that has may be saving its state.
        for process in self._ranks:
            with suppress(ChildProcessError):  # it has just ended
                process.send_signal(signal.SIGKILL if _is_suspended(process) else signal.SIGTERM)
        self._await_ranks(_SAVE_SECONDS)
        return _BAD_INPUT if _BAD_INPUT in statuses else 1

    def _stop_workers(self, *_: object, **__: object) -> None:
        for rank in self._ranks:
            rank.kill()
            rank.wait()

    def _shutdown(self, *_: object, **__: object) -> None:
        self._stop_workers(self.get_worker_group())


def launch(ranks: int, restarts: int) -> int:
    agent = _Agent(ranks, restarts)
    heeded = [n for n in _OPTIONAL_STOP_SIGNALS if signal.getsignal(n) != signal.SIG_IGN]
    for number in (*_STOP_SIGNALS, *heeded):
        signal.signal(number, agent.stop)
    agent.run()
    return agent.status

"""Farspan knows the backends of the installed PyTorch, and not only the tests' stand-ins."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from farspan import _backends, _core
from processes import run

MINUTE = timedelta(minutes=1)

# It has a process of its own, because without a GPU, NCCL's backends cannot be destroyed.
EVERY_NCCL_CLASS = """
import os
from datetime import timedelta
import torch, torch.distributed as dist
from farspan import _backends, _collectives, _core

minute, gpu, made, groups = timedelta(minutes=1), torch.device("cuda", 3), [], []
Options = dist.ProcessGroupNCCL.Options

def unconnected():
    options = Options()
    if hasattr(options, "enable_reconfigure"):
        options.enable_reconfigure = True
    options._timeout = minute
    return options

dist.ProcessGroupNCCL.Options = unconnected
try:
    made.append(_backends.connect_nccl(dist.HashStore(), 0, 1, minute, gpu))
    assert made[0].bound_device_id == gpu
except ValueError as error:  # the older class wants a GPU, but only after it has read its arguments
    assert "only supported with GPUs" in str(error), error
if hasattr(dist, "ProcessGroupNCCL2"):
    made.append(dist.ProcessGroupNCCL2(dist.HashStore(), 0, 1, unconnected()))

def connect_nccl(store, rank, size, timeout, device):
    assert (timeout, device) == (minute, gpu)
    return made[0]

_backends.connect_nccl = connect_nccl
for backend in made:
    assert _core.is_nccl(backend), backend.name()
    groups.append(group := dist.ProcessGroup(dist.HashStore(), 0, 1))
    group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.NCCL, backend)
    nccl, host = _collectives._duplicate_backend(group, gpu)
    assert nccl is made[0] and host.name() == "gloo"
print("checked", len(made), flush=True)
os._exit(0)
"""


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this PyTorch is for CPUs only")
def test_every_class_of_nccl_is_taken_for_nccl():
    output = run([sys.executable, "-c", EVERY_NCCL_CLASS])
    assert "checked 0" not in output or not hasattr(dist, "ProcessGroupNCCL2")
    for method in ("eager_connect_single_device", "shutdown"):
        assert hasattr(dist.ProcessGroupNCCL, method)


def test_gloo_is_not():
    assert not _core.is_nccl(dist.ProcessGroupGloo(dist.HashStore(), 0, 1, MINUTE))


def connect_two_ranks():
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        return list(
            pool.map(
                lambda rank: _backends.connect_gloo_if_possible(store, rank, 2, MINUTE), (0, 1)
            )
        )


def test_ranks_get_a_backend_for_the_cpu_or_else_a_remedy(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert [backend.rank() for backend in connect_two_ranks()] == [0, 1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.warns(UserWarning, match="absent0.*set GLOO_SOCKET_IFNAME"):
        assert connect_two_ranks() == [None, None]

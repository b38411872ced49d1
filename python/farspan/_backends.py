"""Makes the c10d backends that Farspan has to itself, on every PyTorch that it admits."""

import os
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_CONNECT_TIMEOUT = timedelta(seconds=30)


def identify_gpu(index: int) -> str:
    """NCCL takes processes that differ in NCCL_HOSTID for different hosts, whatever their GPU."""
    return f"{torch.cuda.get_device_properties(index).uuid} {os.environ.get('NCCL_HOSTID', '')}"


def connect_nccl(
    store: dist.Store, rank: int, size: int, timeout: timedelta, device: torch.device
) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    if nccl.__name__ == "ProcessGroupNCCL2":
        # From PyTorch 2.16 the class connects as it is made, and would otherwise guess the GPU.
        return nccl(store, rank, size, options, device)
    backend = nccl(store, rank, size, options)
    backend.eager_connect_single_device(device)
    return backend


def connect_gloo_if_possible(
    store: dist.Store, rank: int, size: int, timeout: timedelta
) -> dist.ProcessGroupGloo | None:
    """Hosts that NCCL joins may have names that Gloo cannot use. Then every rank gets None."""

    def all_gather(topic: str, text: str) -> list[bytes]:
        store.set(f"{topic}/{rank}", text)
        keys = [f"{topic}/{other}" for other in range(size)]
        store.wait(keys, timeout)
        return [store.get(key) for key in keys]

    all_gather("ready", "")
    backend, failure = None, ""
    try:
        backend = dist.ProcessGroupGloo(store, rank, size, _CONNECT_TIMEOUT)
        backend._set_default_timeout(timeout)
    except RuntimeError as error:
        failure = str(error).partition("\n")[0]
    failures = [text.decode() for text in all_gather("failure", failure) if text]
    if not failures:
        return backend
    warnings.warn(
        f"Farspan will wait for the GPU before each transfer, since Gloo cannot join the ranks "
        f"({failures[0]}); set GLOO_SOCKET_IFNAME to the network interface between the hosts",
        stacklevel=1,
    )
    return None

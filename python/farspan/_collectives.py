"""Collectives that can quantize values for sending, and always sum in fp32."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from farspan import _backends, _core

_ResultFuture = torch.futures.Future[tuple[str, torch.Tensor]]
_ByDevice = dict[torch.device, _core.Communicator]
# A group's communicators, with their sockets and threads, go when it and its models have gone.
_COMMUNICATORS: weakref.WeakKeyDictionary[dist.ProcessGroup, _ByDevice] = (
    weakref.WeakKeyDictionary()
)
_WITHOUT_A_GROUP: _ByDevice = {}


def communicator_of(group: dist.ProcessGroup | None, device: torch.device) -> _core.Communicator:
    """Returns Farspan's own connection for `group`. The first call creates it, collectively."""
    if group is None and dist.is_initialized():
        group = dist.group.WORLD
    known = _WITHOUT_A_GROUP if group is None else _COMMUNICATORS.setdefault(group, {})
    if device not in known:
        backend = host = None
        if group is not None and dist.get_world_size(group) > 1:
            backend, host = _duplicate_backend(group, device)
        known[device] = _core.Communicator(backend, device, host)
    return known[device]


@contextmanager
def refusing_together(*communicators: _core.Communicator) -> Iterator[None]:
    """If the block raises ValueError on any rank, every rank does, so that none is left waiting."""
    problem = ""
    try:
        yield
    except ValueError as error:
        problem = str(error)
    for communicator in communicators:
        try:
            communicator.refuse_together(problem)
        except ValueError as error:  # noqa: PERF203, the next group must hear of it too
            problem = str(error)
    if problem:
        raise ValueError(problem)


def _duplicate_backend(group: dist.ProcessGroup, device: torch.device) -> tuple[object, object]:
    """Returns a copy of the group's backend and, beside NCCL, one for data on the CPU.

    They use the group's store, so that ranks outside the group need not take part.
    """
    try:
        original = group._get_backend(device)
    except RuntimeError as error:
        raise ValueError(
            f"the group has no backend for {device.type}; move the module or tensor to the "
            "group's device first, or pass device= to the parallel linear"
        ) from error
    store = dist.PrefixStore(f"farspan/{device.type}", group.get_group_store())
    place = (group.rank(), group.size())
    if isinstance(original, dist.ProcessGroupGloo):
        return dist.ProcessGroupGloo(store, *place, original.options._timeout), None
    if original.name().startswith("nccl"):
        timeout = original.options._timeout
        nccl = _backends.connect_nccl(store, *place, timeout, device)
        # destroy_process_group() does not know about it.
        weakref.finalize(group, nccl.shutdown)
        host_store = dist.PrefixStore("host", store)
        return nccl, _backends.connect_gloo_if_possible(host_store, *place, timeout)
    raise ValueError(f"the group's backend is {dist.get_backend(group)}; it must be gloo or nccl")


def all_reduce(
    tensor: torch.Tensor, *, wire: str = "exact", group: dist.ProcessGroup | None = None
) -> None:
    """Sums over the ranks, in place. Every rank ends with the same bits."""
    communicator_of(group, tensor.device).all_reduce(tensor, wire)


def all_gather(
    tensor: torch.Tensor, *, wire: str = "exact", group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """Concatenates all ranks' tensors along dimension 0, in which their sizes may differ."""
    return communicator_of(group, tensor.device).all_gather(tensor, wire)


def reduce_scatter(
    tensor: torch.Tensor, *, wire: str = "exact", group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """Sums over the ranks, and returns this rank's `torch.tensor_split` part along dimension 0."""
    return communicator_of(group, tensor.device).reduce_scatter(tensor, wire)


def fp8_hook(
    group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """A DDP communication hook that averages gradients, quantized to fp8 for sending.

    Use it as `ddp.register_comm_hook(None, farspan.fp8_hook)`. If DDP has its own process group,
    pass that in place of None.
    """
    buffer = bucket.buffer()
    # Given its device, a future makes the consumer's stream wait for the one that set the result.
    future: _ResultFuture = torch.futures.Future(devices=None if buffer.is_cpu else [buffer.device])

    def result(done: _ResultFuture) -> torch.Tensor:
        error_message, mean = done.value()
        if error_message:
            raise RuntimeError(error_message)
        return mean

    communicator = communicator_of(group, buffer.device)
    communicator.start_fp8_mean(
        bucket.gradients(), lambda error_message: future.set_result((error_message, buffer))
    )
    return future.then(result)

"""What the ranks of one run tell each other."""

import atexit
import math
import os
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import lru_cache, partial
from json import dumps, loads
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from runtime.console import UserError
from runtime.env import is_distributed, rank, world_size

_timeout = timedelta(hours=2)


def set_timeout(minutes: float) -> None:
    global _timeout
    _timeout = timedelta(minutes=min(minutes, 1e6))


@lru_cache
def rendezvous_store() -> Any:
    """torchrun keeps its store when it restarts the ranks, which would then dial each other's old addresses.

    So rank 0 draws a new prefix for the keys. Each rank asks for it with a fresh nonce, which no old answer matches.
    """
    store = next(dist.rendezvous("env://", timeout=_timeout))[0]
    nonce = os.urandom(8).hex()
    if rank() > 0:
        store.set(f"asks/{rank()}", nonce)
        nonce = store.get(f"answer/{nonce}").decode()
        store.set(f"{nonce}/{rank()}", "heard")
        return dist.PrefixStore(nonce, store)
    for other in range(1, world_size()):
        while not store.check([f"{nonce}/{other}"]):
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", nonce)
            time.sleep(0.01)
    return dist.PrefixStore(nonce, store)


def init_process_group(device: torch.device) -> None:
    if not is_distributed() or dist.is_initialized():
        return
    gpu = device if device.type == "cuda" else None
    backend = "nccl" if gpu else "gloo"
    dist.init_process_group(backend, None, _timeout, world_size(), rank(), rendezvous_store(), device_id=gpu)
    pause_at_exit()  # torch's caches and default arguments keep a destroyed group alive, and gloo's threads with it.
    atexit.register(leave_ranks)  # If it left sooner, a later run in this process could not meet the others again.


def leave_ranks() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@lru_cache
def pause_at_exit() -> None:
    """For C++ threads that cannot be joined: one that needs the GIL while Python shuts down aborts the process."""
    atexit.register(time.sleep, 0.25)


def all_reduce(values: Mapping[str, float | Tensor], device: torch.device) -> dict[str, Tensor]:
    """Sums each value over the ranks, without waiting for the device."""
    values = dict(sorted(values.items()))
    totals = torch.zeros(len(values), dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)
    for total, value in zip(totals, values.values(), strict=True):
        total.add_(value)  # unlike a copy from the host, this does not wait
    if is_distributed():
        dist.all_reduce(totals)
    return dict(zip(values, totals, strict=True))


def read_later(values: Mapping[str, Tensor]) -> Callable[[], dict[str, float]]:
    """Sends for the values. Reading them waits only for the work that was queued until now."""
    stacked = torch.stack(list(values.values()))
    copy = stacked.to("cpu", non_blocking=stacked.is_cuda)
    arrival = torch.cuda.current_stream().record_event() if stacked.is_cuda else None

    def read() -> dict[str, float]:
        if arrival is not None:
            arrival.synchronize()
        return dict(zip(values, copy.tolist(), strict=True))

    return read


def all_gather_object(value: Any) -> list[Any]:
    """Every rank's value. It waits for them all."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def from_rank_0(value: Any) -> Any:
    return all_gather_object(value)[0]


def on_rank_0(work: Callable[[], Any]) -> Any:
    """Only rank 0 does the work and gets its result, so nodes need share no folder. If it is refused, they all are."""
    result = None
    refusal = None
    try:
        if rank() == 0:
            result = work()
    except UserError as error:
        refusal = error
    if message := from_rank_0(refusal and str(refusal)):
        raise refusal or UserError(message)
    return result


def read_on_rank_0(read: Callable[[], Any]) -> Any:
    """Every rank gets rank 0's result, through JSON, or its refusal. This needs no process group, and so no device."""
    answer = {}
    try:
        if rank() == 0:
            answer["result"] = read()
    except UserError as error:
        if not is_distributed():
            raise
        answer["refusal"] = str(error)
    text = dumps(answer, default=str)
    if is_distributed():
        store = rendezvous_store()
        key = f"text/{store.add(f'asked/{rank()}', 1)}"  # A process may ask many times.
        if rank() == 0:
            store.set(key, text)
        store.set_timeout(_timeout)
        text = store.get(key).decode()
    answer = loads(text)
    if "refusal" in answer:
        raise UserError(answer["refusal"])
    return answer["result"]


def broadcast_state(state: Mapping[Any, Any], weights: Mapping[Any, Tensor], device: torch.device) -> dict[Any, Any]:
    """Rank 0's optimizer state on every rank, one tensor at a time, and sharded as its weight is."""

    def receive(key: Any, tensor: Tensor) -> Tensor:
        return shard_like(weights.get(key), broadcast(tensor, device))

    shapes = from_rank_0(tree_map_only(Tensor, lambda tensor: tensor.to("meta"), state))
    return {key: tree_map_only(Tensor, partial(receive, key), state.get(key, shapes[key])) for key in shapes}


def broadcast(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy of rank 0's tensor, on the device. The other ranks give any of the same shape."""
    if rank() == 0:
        tensor = tensor.to(device, copy=True)  # It may be mapped from last.pt, which is going to be replaced.
    else:
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if is_distributed():
        tensor = tensor.contiguous()
        dist.broadcast(tensor, 0)
    return tensor


def local_chunk(whole: Tensor, dim: int) -> Tensor:
    """This rank's part of the tensor, cut as FSDP cuts: the last chunks may be short, or empty."""
    share = math.ceil(whole.size(dim) / world_size())
    start = min(rank() * share, whole.size(dim))
    return whole.narrow(dim, start, min(share, whole.size(dim) - start))


def gather_chunks(own: Tensor, dim: int, size: int) -> Tensor:
    """Joins every rank's `local_chunk` into a whole of that size."""
    if not is_distributed():
        return own
    n_missing = math.ceil(size / world_size()) - own.size(dim)
    padded = F.pad(own, [0, 0] * (own.ndim - 1 - dim) + [0, n_missing])
    chunks = [torch.empty_like(padded) for _ in range(world_size())]
    dist.all_gather(chunks, padded)
    return torch.cat(chunks, dim).narrow(dim, 0, size)


# Under `shard`, weights, gradients and the optimizer's state are DTensors. These three pass a plain tensor through.
def to_local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def full_tensor(tensor: Any) -> Tensor:
    """Every rank must ask."""
    return tensor.detach().full_tensor() if hasattr(tensor, "placements") else tensor


def shard_like(weight: Any, whole: Tensor) -> Tensor:
    if not hasattr(weight, "placements") or whole.ndim == 0:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)

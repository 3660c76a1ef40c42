"""Stands in for NCCL: gloo runs each collective on the host's view of the tensors, and finishes it at once."""

from functools import partial

import torch
import torch.distributed as dist

from tests.emulated_cuda.card import map_tensors, shim, tensors_in

_COLLECTIVES = ("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_")
_library = torch.library.Library("c10d", "IMPL")


def _on_the_host(op, *args, **kwargs):
    if not all(tensor.is_cuda for tensor in tensors_in(args)):
        raise RuntimeError("NCCL takes only CUDA tensors")
    _, work = op(*map_tensors(shim.on_host, args), **kwargs)
    dist.Work.unbox(work).wait()
    return args[0], work


def install():
    init_process_group = dist.init_process_group

    def over_gloo(backend, *args, device_id=None, **kwargs):
        init_process_group("gloo", *args, **kwargs)

    dist.init_process_group = over_gloo
    dist.Logger.set_runtime_stats_and_log = lambda _: None  # DDP would time itself by CUDA events.
    for name in _COLLECTIVES:
        _library.impl(name, partial(_on_the_host, getattr(torch.ops.c10d, name).default), "CUDA")

"""CUDA graphs. A capture runs nothing. A replay runs the same kernels, on the same addresses, with the same scalars."""

from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from tests.emulated_cuda.card import card, map_tensors, shim, tensors_in


class CUDAGraph:
    def __init__(self):
        self.kernels = []  # for the card's watchers
        self._calls = []
        self._pool = {}  # the storages that were made in the capture, by identity
        self._inputs = {}  # weak references to the others
        self.stream = self.workspace = None

    def __del__(self):
        """As in torch 2.13, this frees cuBLAS's workspace on its stream, though other graphs may use that."""
        if self.stream is not None:
            self.stream.workspace = object()

    def keep(self, tensors):
        self._pool |= {tensor.untyped_storage()._cdata: tensor.untyped_storage() for tensor in tensors}

    def record(self, twin, args, kwargs, result, made):
        on_card = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_cuda and tensor.numel()]
        self.keep(made + on_card if card.memory.is_dry else made)
        for storage in (tensor.untyped_storage() for tensor in on_card):
            if storage._cdata not in self._pool:
                self._inputs[storage._cdata] = StorageWeakRef(storage)
        args, kwargs = map_tensors(lambda x: shim.on_host(x) if x.is_cuda else x.clone(), (args, kwargs))
        outputs = [shim.on_host(x) if any(x is new for new in made) else None for x in tensors_in(result)]
        self._calls.append((twin, args, kwargs, outputs))

    def replay(self):
        card.counts["replays"] += 1
        assert not any(storage.expired() for storage in self._inputs.values()), "a CUDA graph reads freed memory"
        assert self.workspace is self.stream.workspace, "a CUDA graph uses a workspace that another one has freed"
        with torch._C._DisableAutocast(), torch.no_grad():
            for twin, args, kwargs, outputs in self._calls:
                for output, value in zip(outputs, tensors_in(twin(*args, **kwargs)), strict=True):
                    if output is not None:
                        output.copy_(value)
        for kernel in self.kernels:
            card.report(kernel)


class _KeepAllocations(TorchDispatchMode):
    """What a capture allocates stays in the graph's pool."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not any(returned.alias_info for returned in op._schema.returns):
            card.capture.keep(tensor for tensor in tensors_in(result) if type(tensor) is Tensor and tensor.is_cuda)
        return result


@contextmanager
def graph(recording, pool, stream, capture_error_mode="global"):
    """A real pool reuses its blocks, and ours does not. So a dry card, which measures memory, keeps only the small."""
    card.wait("a capture")
    card.counts["captures"] += 1
    card.capture = recording
    recording.stream, recording.workspace = stream, stream.workspace
    try:
        with nullcontext() if card.memory.is_dry else _KeepAllocations():
            yield
    finally:
        card.capture = None

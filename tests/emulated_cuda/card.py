"""The state of the card: what it is, its memory, what the host has waited for, and who watches its kernels."""

from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import torch

from tests.emulated_cuda.build import load_shim

shim = load_shim()
DEVICE = torch.device("cuda", 0)
_meta_results = {}


def map_tensors(function, tree):
    """For an operator's arguments or results. torch's pytree would take half of a launch's time."""
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if isinstance(tree, list | tuple):
        return type(tree)([map_tensors(function, branch) for branch in tree])
    if isinstance(tree, dict):
        return {key: map_tensors(function, branch) for key, branch in tree.items()}
    return tree


def tensors_in(tree):
    found = []
    map_tensors(found.append, tree)
    return found


def on_meta(op, *args, **kwargs):
    """What an operator returns, without values. Finding out is slow, and each layer asks the same."""
    key = op, repr(map_tensors(lambda x: (x.shape, x.stride(), x.dtype), (args, kwargs)))
    if key not in _meta_results:
        args, kwargs = map_tensors(_meta_like, (args, kwargs))
        _meta_results[key] = op(*args, **kwargs)
    return _meta_results[key]


def _meta_like(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class Spec(NamedTuple):
    name: str
    capability: tuple[int, int]
    total_bytes: int
    multiprocessors: int


SPECS = {
    "H100": Spec("NVIDIA H100 80GB HBM3", (9, 0), 85_029_158_912, 132),
    "T4": Spec("Tesla T4", (7, 5), 15_828_320_256, 40),
}


class Kernel(NamedTuple):
    """What a watcher is told of a launch."""

    name: str
    shapes: list[tuple[int, ...]]  # of its inputs
    n_bytes: int  # read and written
    flops: float  # of a matmul or of attention; otherwise 0


class Card:
    def __init__(self):
        self.spec = None
        self.memory = shim.memory

    def reset(self, name):
        self.spec = SPECS[name]
        self.counts = Counter()  # of graphs captured and replayed, streams made, and choices of attention
        self.capture = None  # the graph that is being recorded
        self.forbids_waits = False
        self.memory_fraction = 1.0
        self.share_with_another_process(0)
        self._late_copies = []
        self._watchers = []

    def share_with_another_process(self, n_bytes):
        self.taken_bytes = n_bytes
        self.limit_memory(self.memory_fraction)

    def limit_memory(self, fraction):
        total = self.spec.total_bytes
        self.memory_fraction = fraction
        self.memory.limit = min(int(fraction * total), total - self.taken_bytes)

    @contextmanager
    def dry(self):
        """Large kernels are not computed, so a model of any size runs, and its numbers mean nothing."""
        self.memory.is_dry = True
        try:
            yield
        finally:
            self.memory.is_dry = False

    @contextmanager
    def watched(self, watcher):
        """Calls `watcher` with each `Kernel` that runs."""
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.remove(watcher)

    @property
    def is_watched(self):
        return bool(self._watchers) or self.capture is not None

    def report(self, kernel):
        if self.capture is not None:
            self.capture.kernels.append(kernel)
            return
        for watcher in self._watchers:
            watcher(kernel)

    def wait(self, reason):
        """The host waits for the card."""
        if self.capture is not None:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({reason})")
        if self.forbids_waits:
            raise RuntimeError(f"called a synchronizing CUDA operation ({reason})")
        self.deliver_copies()

    def copy_late(self, target, source):
        """An asynchronous copy to the host arrives only once the host has waited."""
        self._late_copies.append((target, shim.on_host(source).clone()))

    def deliver_copies(self):
        while self._late_copies:
            target, values = self._late_copies.pop(0)
            shim.on_host(target).copy_(values)


card = Card()

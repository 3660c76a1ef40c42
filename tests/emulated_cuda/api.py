"""Stands in for the functions of torch.cuda that would call the driver."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.emulated_cuda import graphs
from tests.emulated_cuda.card import DEVICE, card, shim


class Event:
    def __init__(self, *_, **__): ...
    def record(self, stream=None): ...
    def wait(self, stream=None): ...

    def query(self):
        return True

    def synchronize(self):
        card.deliver_copies()  # The card goes on with what was queued later, so this is no wait that tests forbid.


class Stream(torch.Stream):
    cuda_stream = 0
    workspace = None  # It stands for the address of cuBLAS's.

    def __new__(cls, *_, **__):
        card.counts["streams"] += 1
        return super().__new__(cls, DEVICE)

    def wait_stream(self, other): ...
    def wait_event(self, event): ...

    def record_event(self, event=None):
        return event or Event()

    def synchronize(self):
        card.wait("synchronize")


def _properties(device=None):
    return SimpleNamespace(
        name=card.spec.name,
        gcnArchName=card.spec.name,
        major=card.spec.capability[0],
        minor=card.spec.capability[1],
        total_memory=card.spec.total_bytes,
        multi_processor_count=card.spec.multiprocessors,
        warp_size=32,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        L2_cache_size=50 * 2**20,
        shared_memory_per_block_optin=232448,
    )


def _free_and_total(device=None):
    return card.spec.total_bytes - card.taken_bytes - card.memory.held, card.spec.total_bytes


def _set_memory_fraction(fraction, device=None):
    if not isinstance(fraction, float) or not 0 <= fraction <= 1:
        raise TypeError("Invalid type for fraction argument, must be `float`")
    card.limit_memory(fraction)


def _functions():
    """Each is a function of its own, since the compiler refuses one that stands under two names."""
    stream = Stream()
    generator = torch.Generator("cuda")
    return {
        # The device
        "_initialized": True,
        "_lazy_init": lambda: None,
        "_exchange_device": lambda _: 0,
        "_maybe_exchange_device": lambda _: 0,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda _: None,
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: card.spec.name,
        "get_device_capability": lambda device=None: card.spec.capability,
        "is_bf16_supported": lambda *_, **__: True,  # A real T4 says so too.
        # Streams and graphs
        "Stream": Stream,
        "Event": Event,
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "graph_pool_handle": lambda: (0, 1),
        "stream": lambda _: nullcontext(),
        "set_stream": lambda _: None,
        "current_stream": lambda device=None: stream,
        "default_stream": lambda device=None: stream,
        "is_current_stream_capturing": lambda: card.capture is not None,
        "synchronize": lambda device=None: card.wait("synchronize"),
        "set_sync_debug_mode": lambda mode: setattr(card, "forbids_waits", mode == "error"),
        # Memory. Nothing is cached, so what is reserved is what is allocated.
        "memory_allocated": lambda device=None: card.memory.held,
        "memory_reserved": lambda device=None: card.memory.held,
        "max_memory_allocated": lambda device=None: card.memory.peak,
        "max_memory_reserved": lambda device=None: card.memory.peak,
        "reset_peak_memory_stats": lambda device=None: setattr(card.memory, "peak", card.memory.held),
        "empty_cache": lambda: None,
        "mem_get_info": _free_and_total,
        "set_per_process_memory_fraction": _set_memory_fraction,
        "get_per_process_memory_fraction": lambda device=None: card.memory_fraction,
        # Random numbers
        "default_generators": (generator,),
        "manual_seed": lambda seed: generator.manual_seed(seed),
        "manual_seed_all": lambda seed: generator.manual_seed(seed),
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
    }


def _as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _install_storage_methods():
    """Those that torch implements with the driver: FSDP resizes storages, and torch.load puts them on the card."""
    resize = torch.UntypedStorage.resize_
    clone = torch.UntypedStorage.clone

    def resize_anywhere(storage, size):
        return shim.resize_storage(storage, size) if storage.device.type == "cuda" else resize(storage, size)

    def clone_anywhere(storage):
        return _as_bytes(storage).clone().untyped_storage() if storage.device.type == "cuda" else clone(storage)

    def load_to_card(storage, location):
        return _as_bytes(storage).cuda().untyped_storage() if location.startswith("cuda") else None

    torch.UntypedStorage.resize_ = resize_anywhere
    torch.UntypedStorage.clone = clone_anywhere
    torch.serialization.register_package(15, lambda _: None, load_to_card)  # CUDA's own has the priority 20.


def install():
    vars(torch.cuda).update(_functions())
    _install_storage_methods()

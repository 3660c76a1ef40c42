"""Records a step's kernels as a CUDA graph, which takes one launch."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

_IDLE_STREAMS: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class GraphPool:
    """The memory and the stream of CUDA graphs that never run side by side, and that are freed together.

    No two pools have one stream: freeing a graph frees cuBLAS's workspace on its stream, under any other graph that
    was captured there (pytorch 193402). A stream is used again afterwards, since the allocator keeps a cache for each.
    """

    def __init__(self, device: torch.device) -> None:
        idle = _IDLE_STREAMS[device]
        self.stream = idle.pop() if idle else torch.cuda.Stream(device)
        self.handle = torch.cuda.graph_pool_handle()
        weakref.finalize(self, idle.append, self.stream)


def as_cuda_graph(
    step: Callable[[], Tensor], device: torch.device, pool: GraphPool | None = None
) -> Callable[[], Tensor]:
    """Records the step's kernels, which then take one launch, and read and write the same memory each time."""
    if device.type != "cuda" or (torch.is_autocast_enabled() and torch.is_autocast_cache_enabled()):
        return step  # autocast's cached copies of the weights would be freed under a graph
    graph = torch.cuda.CUDAGraph()
    pool = pool or GraphPool(device)
    pool.stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(pool.stream):
        step()  # libraries set themselves up in a first call, which cannot be recorded
        # In this mode, other threads may use the device meanwhile.
        with torch.cuda.graph(graph, pool.handle, pool.stream, capture_error_mode="thread_local"):
            output = step()

    def replay(_held: GraphPool) -> Tensor:
        graph.replay()
        return output.clone()

    return partial(replay, pool)

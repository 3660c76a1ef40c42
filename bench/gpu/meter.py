"""Measures a training loop from inside: it warms up, is timed, and is then profiled for a few steps more."""

import math
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from bench.harness import Figures, now, peak_mib

_WARM_UP_STEPS = 2


class Measured(BaseException):
    """Ends the loop. After an `Exception`, a run would save."""


class Meter(suppress):
    def __init__(self, device: str, steps: int) -> None:
        """It is entered around the loop. With 0 `steps`, it ends after the first."""
        super().__init__(Measured)
        self.figures: Figures = {}
        self._on_gpu, self._steps, self._done, self._started = device == "cuda", steps, 0, time.perf_counter()
        self._profiled_steps = math.ceil(steps / 10)
        self._profiler: Any = profile(activities=[ProfilerActivity.CUDA if self._on_gpu else ProfilerActivity.CPU])

    def step_ended(self) -> None:
        """Only between phases does it wait for the GPU, so the loop keeps it as busy as ever."""
        self._done += 1
        if self._done == 1:
            self.figures["first_step_s"] = now() - self._started
            if not self._steps:
                raise Measured
        elif self._done == _WARM_UP_STEPS:
            self._started = now()
        elif self._done == _WARM_UP_STEPS + self._steps:
            self.figures |= {"step_s": (now() - self._started) / self._steps, "peak_gib": peak_mib() / 1024}
            self._profiler.start()
        elif self._done == _WARM_UP_STEPS + self._steps + self._profiled_steps:
            now()
            self._profiler.stop()
            self._read_profile()
            raise Measured

    def _read_profile(self) -> None:
        """The profiler slows the host, so the kernels' time is set against a step that was timed without it."""
        where = DeviceType.CUDA if self._on_gpu else DeviceType.CPU
        kernels = [e for e in self._profiler.events() if e.device_type == where and not e.is_user_annotation]
        microseconds = Counter[str]()
        for kernel in kernels:
            microseconds[kernel.name] += kernel.time_range.elapsed_us() if self._on_gpu else kernel.self_cpu_time_total
        self.figures["kernels"] = [(name, spent / microseconds.total()) for name, spent in microseconds.most_common(5)]
        if kernels:  # some containers let no profiler see the GPU
            busy_s = covered((kernel.time_range.start, kernel.time_range.end) for kernel in kernels) / 1e6
            self.figures["idle"] = max(0, 1 - busy_s / self._profiled_steps / self.figures["step_s"])


def covered(intervals: Iterable[tuple[float, float]]) -> float:
    """The length of their union: kernels on different streams overlap."""
    total, reached = 0.0, -math.inf
    for start, stop in sorted(intervals):
        total += max(0, stop - max(start, reached))
        reached = max(reached, stop)
    return total

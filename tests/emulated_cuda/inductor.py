"""torch.compile. Triton's kernels cannot run here, so a card that computes takes the graphs without Inductor.

On a dry card Inductor generates its real code, which needs the triton package. Its kernels are only reported.
"""

import math
import re
from functools import cache
from types import SimpleNamespace

import torch

from tests.emulated_cuda.card import DEVICE, Kernel, card
from tests.emulated_cuda.kernels import bytes_of


class _TritonKernel:
    def __init__(self, name, source):
        self._name = name
        parameters = re.search(r"\ndef \w+\((.*?)\):", source)[1]
        self._parameters = [parameter.partition(":")[0].strip() for parameter in parameters.split(",")]

    def run(self, *args, stream=None):
        """It is taken to touch each tensor once, and no more of it than the kernel has elements."""
        given = dict(zip(self._parameters, args, strict=False))
        sizes = [value for name, value in given.items() if name.endswith("numel")]
        n_elements = math.prod(sizes) if "xnumel" in given else math.inf
        tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
        n_bytes = 0
        for name, tensor in tensors.items():
            n_passes = 2 if name.startswith("in_out") else 1
            n_bytes += n_passes * min(bytes_of(tensor), n_elements * tensor.itemsize)
        card.report(Kernel(self._name, [tuple(tensor.shape) for tensor in tensors.values()], n_bytes, 0))


@cache
def _stand_in_for_the_driver():
    import triton
    from torch._inductor import async_compile, config
    from triton.backends.compiler import GPUTarget

    def target():
        major, minor = card.spec.capability
        return GPUTarget("cuda", 10 * major + minor, 32)

    def empty_strided(size, stride, dtype):
        return torch.empty_strided(size, stride, dtype=dtype, device=DEVICE)

    driver = SimpleNamespace(
        get_current_target=target,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_active_torch_device=lambda: DEVICE,
    )
    triton.runtime.driver.set_active(driver)
    torch._C._cuda_getCurrentRawStream = lambda _: 0
    torch._C._dynamo.guards._empty_strided_cuda = empty_strided
    torch.utils._triton.triton_hash_with_backend = lambda: "emulated"
    async_compile.AsyncCompile.triton = lambda _, name, source, device_str="cuda": _TritonKernel(name, source)
    config.shape_padding = False  # It would time matmuls on the card.
    config.compile_threads = 1
    config.fx_graph_cache = False  # A real card must never find these kernels.
    torch._functorch.config.enable_autograd_cache = False


def install():
    real = torch.compile

    def compile_for_the_card(function, **options):
        if not card.memory.is_dry:
            return real(function, **{"backend": "aot_eager"} | options | {"options": None})
        _stand_in_for_the_driver()
        return real(function, **options)

    torch.compile = compile_for_the_card

"""Launches a kernel: refuses what CUDA would refuse, and runs the CPU's twin on the same memory."""

import math
import warnings
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch._decomp import decomposition_table

from tests.emulated_cuda import attention
from tests.emulated_cuda.card import DEVICE, Kernel, card, map_tensors, on_meta, shim, tensors_in

aten = torch.ops.aten

_NO_KERNEL = {
    "empty", "empty_strided", "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
    "resize_", "is_set_to", "set_", "record_stream",
}  # fmt: skip
# The host must read a result, or its size.
_WAITING = {
    "_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "equal",
    "bincount",
}  # fmt: skip
_INDEXING = {"index", "_index_put_impl_", "index_put_"}
_MATMULS = {"mm", "bmm", "addmm", "addmm_", "baddbmm"}
_TAKING_HOST_SCALARS = ("_foreach", "fill_", "masked_fill", "where", "_index_put", "index_fill", "_scaled", "_flash")
_DRY_ELEMENTS = 2**17  # A dry card computes up to this many, which is enough for counters and stop flags.
_library = torch.library.Library("aten", "IMPL")


def install():
    warnings.filterwarnings("ignore", "Warning only once for all operators")  # A CUDA build has kernels already.
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, overloaded = qualified.partition("::")
        name, _, overload = overloaded.partition(".")
        if namespace != "aten" or name in _NO_KERNEL:
            continue
        if has_kernel(qualified, "CPU") or has_kernel(qualified, "CUDA") or name in _TWINS or "_foreach" in name:
            op = getattr(getattr(aten, name), overload or "default")
            _library.impl(overloaded, partial(launch, op), "CUDA")
    _library.impl("copy_", _copy, "CUDA")
    _library.impl("record_stream", lambda *_: None, "CUDA")


def launch(op, *args, **kwargs):
    name = op._opname
    given = tensors_in((args, kwargs))
    written = tensors_in([args[n] if n < len(args) else kwargs.get(key) for n, key in _written_arguments(op)])
    _check(op, args, kwargs, given, written)
    twin = _twin_of(op, args, kwargs)
    is_large = name in _MATMULS or sum(tensor.numel() for tensor in given) > _DRY_ELEMENTS
    is_skipped = card.memory.is_dry and is_large and name not in _WAITING
    with _below_autograd():
        if "out" in kwargs and kwargs["out"].numel() == 0:
            _resize_out(twin, args, kwargs)
        aliases = {id(tensor): shim.on_host(tensor) for tensor in given}
        on_host = map_tensors(lambda tensor: aliases[id(tensor)], (args, kwargs))
        if not is_skipped and card.capture is None:
            result = twin(*on_host[0], **on_host[1])
        elif written:
            returned = tuple(aliases[id(tensor)] for tensor in written[: len(op._schema.returns)])
            result = returned[0] if len(returned) == 1 else returned or None
        else:
            result = on_meta(_as_called(op, args), *args, **kwargs)
        originals = {id(aliases[id(tensor)]): tensor for tensor in given}
        result = map_tensors(lambda x: originals[id(x)] if id(x) in originals else _to_card(x), result)
        made = [tensor for tensor in tensors_in(result) if id(tensor) not in aliases]
        if card.capture is not None and not is_skipped:
            card.capture.record(twin, args, kwargs, result, made)
    if card.is_watched:
        shapes = [tuple(tensor.shape) for tensor in given]
        card.report(Kernel(name, shapes, _bytes_moved(name, kwargs, given, written, made), _flops(op, args, kwargs)))
    return result


@contextmanager
def _below_autograd():
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch.no_grad(),
    ):
        yield


@cache
def _written_arguments(op):
    arguments = enumerate(op._schema.arguments)
    return [(n, argument.name) for n, argument in arguments if argument.alias_info and argument.alias_info.is_write]


def _resize_out(twin, args, kwargs):
    """An alias on the host cannot grow the card's tensor."""
    on_host = map_tensors(shim.on_host, (args, kwargs))
    out = kwargs["out"]
    out.resize_(twin(*on_host[0], **on_host[1] | {"out": torch.empty(0, dtype=out.dtype)}).shape)


def _to_card(result):
    tensor = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=DEVICE)
    if not result.is_meta:
        shim.on_host(tensor).copy_(result)
    return tensor


# What CUDA refuses, and what makes the host wait ======================================================================


def _check(op, args, kwargs, given, written):
    name = op._opname
    if name in _INDEXING:
        for index in tensors_in(args[1]):
            if index.is_cpu or index.dtype == torch.bool:
                card.wait("an index on the host, or a mask as an index")
        if args[0].is_cuda:
            given = [args[0], *tensors_in(args[2:])]
    takes_scalars = torch.Tag.pointwise in op.tags or name.startswith(_TAKING_HOST_SCALARS)
    for tensor in given:
        is_scalar = tensor.ndim == 0 and takes_scalars and not any(tensor is other for other in written)
        if tensor.is_cpu and not is_scalar and name != "copy_":
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu! (in {op})")
    if name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        card.wait(name)


def _copy(target, source, non_blocking=False):
    if target.is_cuda != source.is_cuda:
        is_pinned = (target if target.is_cpu else source).is_pinned()
        if card.capture is not None and not is_pinned:
            raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture unless pinned")
        if not non_blocking or (target.is_cpu and not is_pinned):
            card.wait("a copy between the host and the card")
        elif target.is_cpu:
            card.copy_late(target, source)
            return target
    return launch(aten.copy_.default, target, source)


# The CPU's twins ======================================================================================================


def _as_called(op, args):
    """A Python number that stood for a tensor arrives as a number again, which only another overload takes."""
    is_unwrapped = len(args) > 1 and isinstance(args[1], int | float) and str(op._schema.arguments[1].type) == "Tensor"
    return op.overloadpacket if is_unwrapped else op


def _twin_of(op, args, kwargs):
    if op._opname in _TWINS:
        return _TWINS[op._opname]
    if "generator" in kwargs or torch.Tag.nondeterministic_seeded in op.tags:
        return partial(_with_the_cards_generator, _as_called(op, args))
    return _as_called(op, args)


def _with_the_cards_generator(op, *args, generator=None, **kwargs):
    generator = generator or torch.cuda.default_generators[0]
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    with torch.random.fork_rng([]):
        torch.set_rng_state(generator.get_state())
        result = op(*args, **kwargs)
        generator.set_state(torch.get_rng_state())
    return result


def _matmul(function, *args, out=None, **kwargs):
    """A card sums in float32, and can return that. A CPU's 16-bit matmuls are slow, too."""
    tensors = tensors_in(args)
    out_dtype = args[-1] if isinstance(args[-1], torch.dtype) else tensors[-1].dtype
    dtypes = [tensor.dtype for tensor in tensors]
    if dtypes[-1] != dtypes[-2] or dtypes[0] not in (dtypes[-1], out_dtype):
        raise RuntimeError(f"expected the matrices to have the same dtype, but got {dtypes}")
    if out is not None and out.dtype != out_dtype:
        raise RuntimeError(f"Expected out tensor to have dtype {out_dtype}, but got {out.dtype} instead")
    result = function(*(x.float() if x.itemsize == 2 else x for x in tensors), **kwargs).to(out_dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _softmax(op, x, dim, half_to_float):
    return op(x.float() if half_to_float else x, dim, False)


def _softmax_backward(op, grad, output, dim, input_dtype):
    return op(grad, output, dim, grad.dtype).to(input_dtype)


# These have no CPU kernel, or one that takes less than CUDA's does.
_TWINS = {name: partial(attention.attend, getattr(aten, name).default) for name in attention.KERNELS}
for _name in ("mm", "bmm", "addmm", "baddbmm"):
    _TWINS[_name] = partial(_matmul, getattr(torch, _name))
for _name in ("_softmax", "_log_softmax"):
    _TWINS[_name] = partial(_softmax, getattr(aten, _name).default)
    _TWINS[f"{_name}_backward_data"] = partial(_softmax_backward, getattr(aten, f"{_name}_backward_data").default)
for _name in ("_fused_rms_norm", "_fused_rms_norm_backward"):
    _TWINS[_name] = decomposition_table[getattr(aten, _name).default]


# What a kernel costs ==================================================================================================


def bytes_of(tensor):
    """A dimension that is only broadcast is read once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return tensor.itemsize * math.prod(sizes) if tensor.is_cuda else 0


def _bytes_moved(name, kwargs, given, written, made):
    if name in ("index_select", "index", "gather"):
        return 2 * sum(map(bytes_of, made or written))
    if name.startswith(("scatter_", "index_add_", "index_copy_", "_index_put")):
        return 3 * bytes_of(given[-1])
    is_only_written = name in ("copy_", "fill_", "zero_") or "out" in kwargs
    return sum(map(bytes_of, given + made + ([] if is_only_written else written)))


def _flops(op, args, kwargs):
    if op._opname in _MATMULS:
        left, right = tensors_in(args)[-2:]
        return 2 * left.numel() * right.size(-1)
    return attention.flops(op, args, kwargs) if op._opname in attention.KERNELS else 0

"""Autocast, compiling, activation checkpointing, DDP and FSDP. None of them changes what is computed."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recompute

from runtime.batches import Batch
from runtime.console import UserError, first_line, is_out_of_memory, warn
from runtime.distributed import full_tensor
from runtime.env import is_distributed, world_size
from runtime.kernels import FAST_PATH, is_all_16_bit, without_cudnn
from runtime.plan import TrainConfig
from runtime.trainable import Loss, Objective, Trainable


class ParallelModel:
    """The model and the objective, as this machine runs them."""

    def __init__(self, model: Trainable, objective: Objective, config: TrainConfig) -> None:
        self.plain = model  # The caller's
        self.model = model  # The one that is trained, which under `shard` is a copy
        self.objective = objective
        self.config = config
        self.device = torch.device(config.device)
        self.dtype = getattr(torch, config.dtype)
        self.module: Any = _ObjectiveModule(model, objective)
        self.is_compiled = False
        self.recomputes = config.activation_checkpointing
        self.is_wrapped = False
        self._are_layers_wrapped = False
        self._is_evaluating = False
        self._wrappers = ExitStack()
        self._shards: dict[Tensor, Tensor] = {}  # for each weight of the plain model, the one that is trained

    @property
    def modes(self) -> dict[str, bool]:
        """The two settings that the preflight may change, as they now are."""
        return {"compile": self.is_compiled, "activation_checkpointing": self.recomputes}

    def place(self, is_compiled: bool) -> None:
        """Moves the weights to the device. Under `shard` they go to a copy of the model, and the plain one has weights
        only within `gathered`. So all that evaluates, samples or saves gets a plain model, and may run on one rank.
        """
        self.is_compiled = is_compiled
        if not self.config.shard:
            self.model.to(self.device)
            return
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        plain = self.plain
        mesh = dist.init_device_mesh(self.device.type, (world_size(),))
        uncopied: dict[int, Any] = {id(w): nn.Parameter(w.data, w.requires_grad) for w in plain.parameters()}
        self.model = deepcopy(plain, uncopied | {id(buffer): buffer for buffer in plain.buffers()})
        self.module = _ObjectiveModule(self.model, self.objective)
        self.model.is_sharded = True
        param_dtype = self.dtype if is_all_16_bit(self.device, self.dtype) else None
        policy = MixedPrecisionPolicy(param_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        try:
            for module in (*self.model.blocks, self.module):
                fully_shard(module, mesh=mesh, mp_policy=policy)
        except ValueError as error:
            raise UserError(f"this model cannot be sharded ({first_line(error)}): leave out --shard.") from None
        self._shards = dict(zip(plain.parameters(), self.model.parameters(), strict=True))
        for weight in self._shards:
            weight.data = torch.full((), math.nan, device=self.device).expand(weight.shape)  # takes no memory

    def gather(self, device: torch.device | None) -> None:
        """Gives the plain model its weights. Every rank must call it; one that names no device only sends its own."""
        for weight, shard in self._shards.items():
            whole = full_tensor(shard)
            if device:
                weight.data = whole.to(device)

    @contextmanager
    def gathered(self, device: torch.device | None) -> Iterator[None]:
        with ExitStack() as undo:
            for weight in self._shards:
                undo.callback(setattr, weight, "data", weight.data)
            self.gather(device)
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if self._is_evaluating:
            yield
            return
        try:
            self._is_evaluating = True
            self.plain.eval()
            with self.gathered(self.device), torch.no_grad(), self._autocast(), without_cudnn():
                yield
        finally:
            self._is_evaluating = False
            self.plain.train()

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype, cache_enabled=not self.config.shard)  # of all weights

    def forward_backward(self, batch: Batch, scale: float, *, is_last: bool) -> Loss:
        """Adds `scale` times the gradient of a micro-batch, or nothing for a filler. DDP reduces in the last only."""
        if self.dtype == torch.float16:
            self.model.criterion.grad_scale = torch.full((), scale, device=self.device)
        syncs = is_last or not isinstance(self.module, nn.parallel.DistributedDataParallel)
        is_unmasked = self.model.is_native and batch.positions is None  # others make their own masks
        allows_cudnn = is_unmasked and FAST_PATH.is_on
        with ExitStack() as contexts:
            if not syncs:
                contexts.enter_context(self.module.no_sync())
            if not allows_cudnn:
                contexts.enter_context(without_cudnn())
            with self._autocast():
                loss = self.module(self.model.to_device(batch, self.device))
            (loss.total * (0.0 if batch.is_filler else scale)).backward()
        return loss

    def wrap(self, batch: Batch) -> None:
        """Call it before the first step, with a micro-batch to try the wrappers on."""
        self.is_wrapped = True
        if not self._are_layers_wrapped:
            self.wrap_layers(batch)
        if is_distributed() and not self.config.shard:
            ddp = partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True)
            self.module = ddp(self.module, find_unused_parameters=not self.model.is_native)
            self._warmup_pass(batch)  # DDP regroups its buckets after one pass, which would change a resumed run's bits

    def wrap_layers(self, batch: Batch) -> None:
        """Wraps them in the compiler and in activation checkpointing, in place of any earlier wrappers."""
        self.unwrap()
        if self.is_compiled:
            self._compile(batch)
        if not self.is_compiled:  # also if it has just failed
            self._recompute_blocks()
        self._are_layers_wrapped = True

    def _warmup_pass(self, batch: Batch) -> None:
        self.forward_backward(batch, 1.0, is_last=True)
        self.model.zero_grad()

    def unwrap(self) -> None:
        self._wrappers.close()
        self.model.zero_grad()

    def _compile(self, batch: Batch) -> None:
        """Compiles a layer at a time: the wait is that of one, and the all-reduce can overlap the backward pass."""
        try:
            torch.compiler.reset()
            # Short rows have few shapes. Each gets its own code, whichever a resumed run meets first.
            dynamic = False if self.config.short_rows else None
            compiled = partial(torch.compile, dynamic=dynamic, options=self._inductor_options(batch))
            self._wrap(self.model.compile_units, compiled)
            self._wrap([self.model.criterion], _compiled_for_any_count)
            self._recompute_blocks()
            self._warmup_pass(batch)  # a missing compiler shows only in the first forward or backward pass
            self._wrappers.enter_context(torch._dynamo.config.patch(suppress_errors=True))  # for shapes yet to come
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, UserError):
                raise
            warn(f"torch.compile failed, so training runs without it: {first_line(error)}")
            self.is_compiled = False
            self.unwrap()

    def _inductor_options(self, batch: Batch) -> dict[str, Any] | None:
        """With these, the backward pass of each of our norms is one kernel. `python -m bench.roofline` shows it."""
        if self.device.type != "cuda" or not self.model.is_native:
            return None
        itemsize = 2 if is_all_16_bit(self.device, self.dtype) else 4
        stream_bytes = batch.inputs.numel() * self.model.head.size(1) * itemsize
        options = {
            # By default RoPE's gradient is stored in float32, and read again by the norm before it.
            "realize_reads_threshold": 16,
            # By default the gradients of two norms' weights share a kernel, as both read the residual stream. That
            # keeps each out of its own norm's kernel, which reads far more of the same.
            "score_fusion_memory_threshold": stream_bytes * 3 // 2,
        }
        return {name: value for name, value in options.items() if name in torch._inductor.list_options()}

    def _recompute_blocks(self) -> None:
        if self.recomputes:
            self._wrap(self.model.blocks, lambda forward: partial(recompute, forward, use_reentrant=False))

    def _wrap(self, modules: Sequence[Any], wrap: Callable[[Any], Any]) -> None:
        """Wraps each module's forward in place, so weights keep their names. Evaluation and sampling go around it."""

        def forward(module: nn.Module, plain: Any, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
            return (wrapped if module.training else plain)(*args, **kwargs)

        for module in modules:
            self._wrappers.callback(setattr, module, "forward", module.forward)
            module.forward = partial(forward, module, module.forward, wrap(module.forward))


class _ObjectiveModule(nn.Module):
    """Makes the objective a forward pass, which is where DDP and FSDP expect every weight to be used."""

    def __init__(self, model: Trainable, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.objective = partial(objective, model)  # a module as objective is no part of this one

    def forward(self, batch: Batch) -> Loss:
        loss = self.objective(batch)
        if not isinstance(loss, Loss):
            raise UserError(f"the objective gave a {type(loss).__name__}: return core.Loss(total, count).")
        return self.model.with_own_losses(loss, batch)


def _compiled_for_any_count(criterion: Any) -> Any:
    """Each batch has its own number of targets. Told so at once, the compiler does not start again when it changes."""
    compiled = torch.compile(criterion)

    def call(logits: Tensor, targets: Tensor, with_grad: bool) -> Any:
        if len(targets) == 1:  # which the compiler treats as a case of its own
            return criterion(logits, targets, with_grad)
        targets = targets.clone()  # of a slice, it would watch the whole tensor's size too
        for tensor in (logits, targets):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(logits, targets, with_grad)

    return call

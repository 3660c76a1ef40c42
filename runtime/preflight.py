"""Before step 1 on a GPU: a trial of the largest micro-batch, and a check of the fast path against the plain one."""

import gc
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runtime.batches import Batch, Row, Rows, read_rows
from runtime.console import UserError, first_line, is_out_of_memory, say, warn
from runtime.devices import bytes_free, gpu_bytes
from runtime.distributed import all_gather_object, to_local
from runtime.env import is_distributed, world_size
from runtime.estimate import Estimate
from runtime.kernels import FAST_PATH
from runtime.optim import MuonAdamW, TorchOptimizer
from runtime.parallel import ParallelModel
from runtime.plan import Plan
from runtime.trainable import disable_dropout, trained_weights, zeros_randomised

_OUT_OF_MEMORY = "out of memory"
# The paths may differ by this share, and by three times what rounding does. That is 1% in a new model's gradient, but
# can pass 10% in a trained one's, so it is measured.
_LOSS_TOLERANCE = 0.01
_GRADIENT_TOLERANCE = 0.1


class Preflight:
    """It changes no weight. Until the ranks compare their outcomes, none needs another, except under `shard`."""

    def __init__(
        self, parallel: ParallelModel, optimizer: MuonAdamW | TorchOptimizer, rows: Rows, estimate: Estimate
    ) -> None:
        self.parallel = parallel
        self.config = parallel.config
        self.workload = estimate.workload
        self._first_estimate = estimate
        self.yet_to_allocate = optimizer.n_bytes + estimate.workload.held_bytes - estimate.allocated
        self.update_bytes = estimate.muon_bytes() if isinstance(optimizer, MuonAdamW) else 0
        self.examples = read_rows(rows, range(16))

    def run(self, plan: Plan) -> Plan:
        """Returns the plan that fits, and leaves the layers wrapped for it."""
        parallel = self.parallel
        options = self._options(plan)
        say(f"trial     of batch_size {plan.batch_size}" + (", after compiling" if parallel.is_compiled else ""))
        while True:
            plan, parallel.recomputes = options[0]
            free = min(all_gather_object(bytes_free(parallel.device)))  # on the fullest card
            problems = set(all_gather_object(self._problem_with(plan, free, is_last=len(options) == 1))) - {""}
            if not problems:
                torch.cuda.empty_cache()  # The trial's blocks are of other sizes than the optimizer's state.
                torch.cuda.reset_peak_memory_stats(parallel.device)
                return plan
            gc.collect()  # The failed pass may still hold its tensors.
            if _OUT_OF_MEMORY not in problems:
                warn(f"the fast path failed its check on this card, so the run takes the plain one: {min(problems)}.")
                FAST_PATH.is_on = parallel.is_compiled = False
                continue
            del options[0]
            if not options:
                raise self._refusal(plan, free)
            smaller, recomputes = options[0]
            following = f"{smaller.batch_size} and activation checkpointing" if recomputes else smaller.batch_size
            say(f"          {plan.batch_size} does not fit in the {free / 2**30:.1f} GiB at hand: trying {following}")

    def _options(self, plan: Plan) -> list[tuple[Plan, bool]]:
        """Plans of the same step, each with whether to recompute activations, the fastest first."""
        if self.config.batch_size:
            return [(plan, self.config.activation_checkpointing)]
        plans = [plan]
        while plans[-1].batch_size > plan.rows_per_group:
            plans.append(plans[-1].halved(world_size()))
        return [(plan, recomputes) for recomputes in sorted({self.parallel.recomputes, True}) for plan in plans]

    def _refusal(self, plan: Plan, free: float) -> UserError:
        estimate = self._estimate()
        total = gpu_bytes(self.parallel.device)
        surely_less = 0.9 * estimate.peak(plan)  # The estimate may have said that this would fit.
        message = f"out of memory in a trial of batch_size {plan.batch_size}, with {free / 2**30:.1f} GiB at hand."
        message += f" Give {estimate.remedy(plan, most_bytes=min(free, surely_less))}."
        if estimate.available < total:
            message += " Or raise --max_vram_gib."
        elif free < 0.9 * total:
            message += f" Other processes hold {(total - free) / 2**30:.1f} GiB: ending them would also help."
        return UserError(message)

    def _estimate(self) -> Estimate:
        return self._first_estimate.changed(**self.parallel.modes)

    def _problem_with(self, plan: Plan, free: float, is_last: bool) -> str:
        """Tries the plan, and returns what went wrong, or an empty text."""
        # A trial that is likely to fail is not worth compiling for. Under `shard`, a failure would hang the others.
        trusts_estimate = not is_last and (self.config.shard or plan.batch_size > plan.rows_per_group)
        if trusts_estimate and self._estimate().peak(plan) > free:
            return _OUT_OF_MEMORY
        own_objective = self.parallel.module.objective
        if self.workload.trial_objective:
            self.parallel.module.objective = partial(self.workload.trial_objective, self.parallel.model)
        try:
            rows = _full_rows(self.examples, plan)
            self._try_memory(plan, rows, is_last)
            return self._check_fast_path(rows) if FAST_PATH.is_on else ""
        except Exception as error:
            if is_out_of_memory(error) and not self.config.shard:
                return _OUT_OF_MEMORY
            if is_out_of_memory(error) or isinstance(error, UserError) or not FAST_PATH.is_on:
                raise
            return first_line(error)
        finally:
            self.parallel.module.objective = own_objective
            self.parallel.model.zero_grad()

    def _try_memory(self, plan: Plan, rows: Sequence[Row], is_last: bool) -> None:
        """A pass, room for the update, and an evaluation, beside all that a later step will hold."""
        parallel = self.parallel
        model = self.parallel.model
        rng = np.random.default_rng(0)
        # In the worst case no two documents begin alike, so each row is shuffled.
        batch = Batch.of([Row(rng.permutation(row.inputs), row.inputs, row.positions) for row in rows])
        parallel.wrap_layers(batch)
        if self.config.shard:
            return

        def ballast(n_bytes: float) -> Tensor:
            return torch.empty(int(n_bytes), dtype=torch.uint8, device=parallel.device)

        trained = trained_weights(model).values()
        buckets = sum(weight.nbytes for weight in trained) if is_distributed() else 0
        fragments = 0 if is_last else 0.03 * bytes_free(parallel.device)
        _held = ballast(self.yet_to_allocate + buckets + fragments)
        if plan.grad_accum_steps > 1:
            for weight in trained:
                weight.grad = torch.zeros_like(weight)
        parallel.forward_backward(batch, 1.0, is_last=True)
        ballast(self.update_bytes)
        model.zero_grad()
        with parallel.evaluating():
            model.loss(model.to_device(batch, parallel.device))

    def _check_fast_path(self, rows: Sequence[Row]) -> str:
        model = self.parallel.model
        device = self.parallel.device
        with zeros_randomised(model, std=0.02), torch.enable_grad(), ExitStack() as undo:
            for module, name, rate in disable_dropout(model):
                undo.callback(setattr, module, name, rate)
            random_state = torch.cuda.get_rng_state(device)
            fast = self._loss_and_gradients([rows])
            if not torch.equal(random_state, torch.cuda.get_rng_state(device)):
                return _unchecked("this model draws random numbers")
            try:
                plain, rounded_otherwise = self._twice_by_the_plain_path(rows)
            except torch.OutOfMemoryError:  # A long row's dense mask is large.
                if self.config.shard:
                    raise
                return _unchecked("the plain one needs more memory than there is")
        if not all(values.isfinite().all() for values in plain.values()):
            return _unchecked("the plain one's gradient is not finite")
        return _disagreement(_relative_errors(fast, plain), _relative_errors(rounded_otherwise, plain))

    def _twice_by_the_plain_path(self, rows: Sequence[Row]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The second pass rounds otherwise, which shows how much of a difference rounding explains."""
        parallel = self.parallel
        size = math.ceil(len(rows) / 4)
        quarters = [rows[start : start + size] for start in range(0, len(rows), size)]  # It keeps more of each row.
        with ExitStack() as undo:
            if parallel.is_compiled:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.callback(setattr, FAST_PATH, "is_on", True)
            FAST_PATH.is_on = False
            first = self._loss_and_gradients(quarters)
            for table in (module for module in parallel.model.modules() if isinstance(module, nn.Embedding)):
                undo.enter_context(table.register_forward_hook(partial(_round_otherwise, parallel.dtype)))
            return first, self._loss_and_gradients(quarters)

    def _loss_and_gradients(self, micro_batches: Sequence[Sequence[Row]]) -> dict[str, Tensor]:
        """The mean "loss", and for each kind of weight a projection of its gradients, which takes little memory."""
        model = self.parallel.model
        batches = list(map(Batch.of, micro_batches))
        n_targets = max(1, sum(len(batch.target_index) for batch in batches))
        model.zero_grad()
        scale = 2**10 / n_targets  # This suits float16.
        losses = [self.parallel.forward_backward(batch, scale, is_last=True).total.detach() for batch in batches]
        by_kind = defaultdict(list, loss=[torch.stack(losses).sum(0, keepdim=True) / n_targets])
        for name, weight in model.named_parameters():
            if weight.grad is not None and not name.endswith("bias"):  # That of the keys has no gradient but rounding.
                grad = to_local(weight.grad)
                if grad.ndim > 1:
                    grad = grad @ _noise(8 * grad.size(-1), grad).view(-1, 8)
                by_kind[re.sub(r"\.\d+\.", ".*.", name)].append(grad.flatten())
        return {kind: torch.cat(values) for kind, values in by_kind.items()}


def _unchecked(reason: str) -> str:
    warn(f"the fast path goes unchecked, as {reason}.")
    return ""


def _full_rows(examples: Sequence[Row], plan: Plan) -> list[Row]:
    """A micro-batch of their documents, with no padding. Each token is the target of the one before."""
    documents = []
    for row in examples:
        starts = np.zeros(0, int) if row.positions is None else np.flatnonzero(row.positions == 0)
        documents += [ids for ids in np.split(np.asarray(row.inputs, np.int64), starts) if len(ids) > 1]
    supply = cycle(documents or [np.asarray(examples[0].inputs, np.int64)])
    is_packed = any(row.positions is not None for row in examples)
    rows = []
    for _ in range(plan.batch_size):
        chosen = [next(supply)]
        while sum(map(len, chosen)) < plan.seq_len:
            chosen.append(next(supply))
        ids = np.concatenate(chosen)[: plan.seq_len]
        positions = np.concatenate([np.arange(len(document)) for document in chosen])[: plan.seq_len]
        rows.append(Row(ids, np.roll(ids, -1), positions if is_packed else None))
    return rows


def _noise(size: int, like: Tensor) -> Tensor:
    """The same numbers between -1 and 1 in every call."""
    return torch.arange(size, device=like.device).double().square().sin().to(like.dtype)


def _round_otherwise(dtype: torch.dtype, _table: nn.Module, _inputs: Any, embeddings: Tensor) -> Tensor:
    """Moves the embeddings by one rounding, so all that follows rounds otherwise too, as in another kernel."""
    return embeddings * (1 + torch.finfo(dtype).eps * _noise(embeddings.size(-1), embeddings))


def _relative_errors(got: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    norms = {kind: values.norm().item() for kind, values in expected.items()}
    least = 1e-3 * max((norm for kind, norm in norms.items() if kind != "loss"), default=0)  # Less is mostly rounding.
    errors = {}
    for kind, values in expected.items():
        difference = (got.get(kind, 0) - values).norm().nan_to_num(math.inf, math.inf).item()
        errors[kind] = difference / max(norms[kind], 1.0 if kind == "loss" else least, 1e-30)
    return errors


def _disagreement(errors: Mapping[str, float], by_rounding: Mapping[str, float]) -> str:
    """The worst of the errors that rounding does not explain, in words. Empty if there is none."""
    if errors["loss"] > _LOSS_TOLERANCE + 3 * by_rounding["loss"]:
        return f"its loss is off by {errors['loss']:.1%}"
    excess = {kind: error - _GRADIENT_TOLERANCE - 3 * by_rounding[kind] for kind, error in errors.items()}
    worst = max(excess, key=excess.__getitem__)
    return f"its gradient of {worst} is off by {errors[worst]:.0%}" if excess[worst] > 0 else ""

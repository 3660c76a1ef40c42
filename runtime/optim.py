"""Our optimizer, and a wrapper that lets any of torch's take its place."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.utils._pytree import tree_leaves, tree_map_only

from runtime.console import UserError
from runtime.distributed import broadcast_state, from_rank_0, gather_chunks, local_chunk, shard_like, to_local
from runtime.plan import TrainConfig
from runtime.trainable import Trainable, trained_weights

_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
# With few tokens a step, five iterations would take a third of its time. These three take 0.02..1 to 0.89..1.11. Each
# is the minimax fit to 1 over what the one before leaves (Amsel et al., 2025), with 3% to spare for rounding.
_QUICK_NEWTON_SCHULZ = [(7.5069, -20.3128, 14.0726), (3.1690, -2.2500, 0.4403), (2.2174, -1.5318, 0.3710)]
# last.pt stores the moments under these names.
_EXP_AVG = "mean"
_EXP_AVG_SQ = "square"

OwnOptimizer = torch.optim.Optimizer | Callable[[Any], torch.optim.Optimizer]  # Or a function from the model to one


class OptimizerConfig(NamedTuple):
    """What `MuonAdamW` takes beside the settings. A run stores it, and resumes with the one that it began with."""

    lr_multiples: dict[str, float]  # by parameter group; 1 for a group that is left out
    momentum: float = 0.95  # Muon's
    quick_newton_schulz: bool = False
    normuon: bool = False  # give each neuron's updates the same size (Li et al., 2025)


def default_optimizer_config(model: Trainable, has_base: bool) -> OptimizerConfig:
    """For a recipe that gives none. Trained weights, and layers that we do not know, all take `lr` itself."""
    if has_base or not model.is_native:
        return OptimizerConfig({})
    return OptimizerConfig({"muon": 3.0, "embedding": 100.0, "head": 4.0, "norms": 5.0})


class MuonAdamW:
    """Muon (Jordan et al., 2024) for the hidden matrices and torch's fused AdamW for the rest, or AdamW for all.

    Not a `torch.optim.Optimizer`: constructing one imports the compiler, which doubles the time to the first step.
    """

    logged_multiple = 1.0  # the log shows the learning rate of which each group's is a multiple

    def __init__(self, model: Trainable, config: TrainConfig, tuning: OptimizerConfig, dtype: torch.dtype) -> None:
        self.config = config
        self.tuning = tuning
        self.dtype = dtype
        self.name = config.optimizer
        self.weights = trained_weights(model)
        self.n_bytes = 0
        self.groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self.state: dict[str, dict[str, Tensor]] = {}  # by the weight's name
        for name, weight in self.weights.items():
            if weight.ndim < 2:
                group = "norms"
            elif weight is model.head:
                group = "head"
            elif isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding):
                group = "embedding"
            elif config.optimizer == "muon" and weight.ndim == 2 and name.endswith(".weight"):
                group = "muon"
            else:
                group = "matrices"
            self.groups[group][name] = weight
            self.n_bytes += (4 if group == "muon" else 8) * weight.numel()  # of the state
        self.lr_multiples = {group: tuning.lr_multiples.get(group, 1.0) for group in self.groups}

    @torch.no_grad()
    def step(self, lr: float, skip: Tensor) -> None:
        """Changes nothing if `skip` is true, whatever the gradients hold. The host need not wait to know."""
        if skip.is_mps and skip:  # there, fused AdamW cannot be told to skip
            return
        for group, multiple in self.lr_multiples.items():
            weights = {name: weight for name, weight in self.groups[group].items() if weight.grad is not None}
            # Divided, so that every group shrinks by lr * weight_decay. Otherwise the embedding would be wiped out.
            decay = 0.0 if group == "norms" else self.config.weight_decay / multiple
            update = self._muon if group == "muon" else self._adamw
            update(weights, lr * multiple, decay, skip)

    def _adamw(self, weights: Mapping[str, Any], lr: float, decay: float, skip: Tensor) -> None:
        for name, weight in weights.items():
            if name not in self.state:
                self.state[name] = {_EXP_AVG: torch.zeros_like(weight), _EXP_AVG_SQ: torch.zeros_like(weight)}
                self.state[name]["step"] = to_local(weight).new_zeros(())
        params = [to_local(w) for w in weights.values()]
        grads = [to_local(w.grad) for w in weights.values()]
        exp_avgs, exp_avg_sqs, steps = (self._local_state(weights, key) for key in (_EXP_AVG, _EXP_AVG_SQ, "step"))
        adamw(
            params, grads, exp_avgs, exp_avg_sqs, [], steps,
            lr=lr, beta1=self.config.beta1, beta2=self.config.beta2, eps=1e-10, weight_decay=decay,
            fused=True, found_inf=None if skip.is_mps else skip.float(), amsgrad=False, maximize=False,
        )  # fmt: skip

    def _muon(self, weights: Mapping[str, Any], lr: float, decay: float, skip: Tensor) -> None:
        """m = beta m + (1 - beta) g;  u = orthogonalise(lerp(g, m, beta));  w = (1 - lr decay) w - 0.2 lr u / rms(u).

        Matrices of one shape are stacked, so the host launches as many kernels for 100 layers as for one.
        """
        by_shape = defaultdict(list)
        momentum = self.tuning.momentum
        for name, weight in weights.items():
            by_shape[weight.shape].append(name)
            if name not in self.state:
                self.state[name] = {_EXP_AVG: torch.zeros_like(weight)}
                if self.tuning.normuon:  # it starts at the mean square of an orthogonal matrix
                    start = to_local(weight).new_full((len(weight), 1), 1 / max(weight.shape))
                    self.state[name][_EXP_AVG_SQ] = shard_like(weight, start)
        active = (~skip).float()  # 0 on a skipped step: then the factors below change nothing
        beta = 1 - active * (1 - momentum)
        shrink = 1 - active * (lr * decay)
        sq_blend = active * 0.05  # NorMuon's 1 - beta2
        step_size = active * (-0.2 * lr)  # 0.2 is the RMS of AdamW's updates, so both take the same `lr`
        for shape, names in by_shape.items():
            params = [to_local(weights[name]) for name in names]
            exp_avgs = self._local_state(names, _EXP_AVG)
            stack = torch.stack([to_local(weights[name].grad) for name in names]).masked_fill_(skip, 0)  # (n, out, in)
            matrices = stack.unbind()  # views of the stack: first gradients, in the end updates
            torch._foreach_mul_(exp_avgs, beta)
            torch._foreach_add_(exp_avgs, matrices, alpha=1 - momentum)
            torch._foreach_lerp_(matrices, exp_avgs, momentum)  # Nesterov momentum
            stack.copy_(self._orthogonalise(stack, shape))
            inverse_rms: float | Tensor = max(shape) ** 0.5
            if self.tuning.normuon:
                exp_avg_sqs = self._local_state(names, _EXP_AVG_SQ)
                exp_avg_sq = torch.stack(exp_avg_sqs).lerp_(stack.square().mean(2, keepdim=True), sq_blend)
                torch._foreach_copy_(exp_avg_sqs, exp_avg_sq.unbind())
                inverse_rms = (exp_avg_sq + 1e-12).rsqrt()  # (n, out, 1)
            stack *= inverse_rms * step_size
            torch._foreach_mul_(params, shrink)
            torch._foreach_add_(params, matrices)

    def _orthogonalise(self, stack: Tensor, shape: torch.Size) -> Tensor:
        """Each rank does its part of the n matrices, and gets the rest from the others."""
        polynomials = _QUICK_NEWTON_SCHULZ if self.tuning.quick_newton_schulz else _NEWTON_SCHULZ
        if self.config.shard:
            stack = gather_chunks(stack, dim=1, size=shape[0])  # from (n, out / ranks, in) to (n, out, in)
        mine = local_chunk(stack, dim=0)  # (n / ranks, out, in)
        mine = mine.div_(torch.linalg.vector_norm(mine, dim=(1, 2), keepdim=True) + 1e-20).to(self.dtype)
        updates = gather_chunks(_newton_schulz(mine, polynomials), dim=0, size=len(stack))
        return local_chunk(updates, dim=1) if self.config.shard else updates

    def _local_state(self, names: Iterable[str], key: str) -> list[Tensor]:
        return [to_local(self.state[name][key]) for name in names]

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, stored: Mapping[str, Any], device: torch.device) -> None:
        self.state = broadcast_state(stored, self.weights, device)


def _newton_schulz(x: Tensor, polynomials: Sequence[tuple[float, float, float]]) -> Tensor:
    """Moves the singular values of a stack of matrices, (n, out, in) and each of norm 1, close to 1."""
    is_tall = x.size(1) > x.size(2)
    for a, b, c in polynomials:  # each takes s to a s + b s^3 + c s^5
        gram = torch.bmm(x.mT, x) if is_tall else torch.bmm(x, x.mT)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if is_tall else torch.baddbmm(x, factor, x, beta=a)
    return x


class TorchOptimizer:
    """Any of torch's optimizers in the place of `MuonAdamW`. Each group's `lr` is its peak under the schedule."""

    def __init__(self, own: OwnOptimizer, model: Trainable, peak_lr: float) -> None:
        self.optimizer = own if isinstance(own, torch.optim.Optimizer) else own(model)
        groups = self.optimizer.param_groups
        names = {weight: name for name, weight in model.named_parameters()}
        self.weights = dict(enumerate(weight for group in groups for weight in group["params"]))
        self._names = [[names.get(weight) for weight in group["params"]] for group in groups]
        held = {names.get(weight) for weight in self.weights.values()}
        trained = trained_weights(model)
        if lacking := [name for name in trained if name not in held]:
            remedy = "freeze it, or give `Run` a function from the model to the optimizer, as LoRA and shard need"
            raise UserError(f"the optimizer lacks the weight {lacking[0]}: {remedy}.")
        if None in held:
            raise UserError("the optimizer has a weight that would be neither reduced nor saved: add it to the model.")
        peaks = [float(group.setdefault("initial_lr", group["lr"])) for group in groups]
        self.lr_multiples = {f"group {number}": peak / peak_lr for number, peak in enumerate(peaks)}
        self.name = type(self.optimizer).__name__
        self.logged_multiple = peaks[0] / peak_lr
        self._is_checked = False
        self.n_bytes = 8 * sum(weight.numel() for weight in trained.values())  # as if it kept two moments

    def step(self, lr: float, skip: Tensor) -> None:
        if skip:  # the host waits for the device here: not every optimizer can be told to skip
            return
        for group, multiple in zip(self.optimizer.param_groups, self.lr_multiples.values(), strict=True):
            group["lr"] = lr * multiple
        self.optimizer.step()
        if not self._is_checked:  # now, rather than at the first save
            self._is_checked = bool(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer.state_dict() | {"name": self.name, "weights": self._names}
        for leaf in tree_leaves(state, is_leaf=lambda node: type(node) not in (dict, list, tuple, torch.Size)):
            if not isinstance(leaf, Tensor | torch.dtype) and type(leaf) not in (int, float, bool, str, type(None)):
                raise UserError(f"last.pt cannot hold the optimizer's {type(leaf)}: use tensors and plain values.")
        return state

    def load_state_dict(self, stored: Mapping[str, Any], device: torch.device) -> None:
        rest = from_rank_0({key: value for key, value in stored.items() if key != "state"})
        name = rest.pop("name")
        if rest.pop("weights") != self._names or name != self.name:
            raise UserError(f"this run began with {name}, and its groups must stay too: restore it, or --overwrite.")
        state = broadcast_state(stored.get("state", {}), self.weights, device)
        state = tree_map_only(Tensor, lambda x: x if x.ndim else x.cpu(), state)  # torch reads `step` on the host
        self.optimizer.load_state_dict(rest | {"state": state})

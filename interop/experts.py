"""The loss that keeps a mixture's experts equally busy (Fedus et al., 2021), as transformers has it for that model."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import core


def has_experts(module: nn.Module) -> bool:
    parts = module.named_modules()
    return any(name.endswith("experts") or type(part).__name__.endswith(("Experts", "MoE")) for name, part in parts)


class Balancing:
    """Collects the routers' logits during training. Shapes: L layers with a router, E experts."""

    def __init__(self, module: Any, body: nn.Module) -> None:
        config = module.config.get_text_config()
        weight = getattr(module, "router_aux_loss_coef", None) or getattr(module, "aux_loss_coef", None)
        self.weight: float = weight or getattr(config, "router_aux_loss_coef", 0.0)
        self._top_k = getattr(module, "num_experts_per_tok", None) or getattr(config, "num_experts_per_tok", None)
        self._formula: Any = getattr(sys.modules[type(module).__module__], "load_balancing_loss_func", None)
        self._of_calls: list[Tensor] = []  # Each is (tokens, L, E).
        self._of_passes: list[Tensor] = []  # Each is (B, T, L, E).
        body.register_forward_pre_hook(self._ask_for_logits, with_kwargs=True)
        body.register_forward_hook(self._keep_logits)

    @property
    def has_formula(self) -> bool:
        return self._formula is not None

    def give_up(self) -> None:
        self._formula = None
        self._of_calls.clear()
        self._of_passes.clear()

    def _is_wanted(self, body: nn.Module) -> bool:
        return body.training and torch.is_grad_enabled() and self.has_formula

    def _ask_for_logits(self, body: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return (args, kwargs | {"output_router_logits": True}) if self._is_wanted(body) else None

    def _keep_logits(self, body: nn.Module, _args: Any, output: Any) -> None:
        if self._is_wanted(body) and (logits := getattr(output, "router_logits", None)):
            self._of_calls.append(torch.stack([layer.flatten(0, -2) for layer in logits], 1))

    def end_pass(self, lay_out: Callable[[Callable[[Tensor], Tensor]], Tensor]) -> None:
        """A pass may have taken several calls. `lay_out` repeats them, and so puts the logits in the batch's order."""
        if self._of_calls:
            self._of_passes.append(lay_out(lambda ids: self._of_calls.pop(0).unflatten(0, ids.shape)))

    def take_loss(self, batch: core.Batch) -> Tensor | None:
        """Unweighted, and of the passes since the last call. What follows a row's last target is padding."""
        is_real = (batch.targets != core.IGNORE).flip(1).cumsum(1).flip(1) > 0  # (B, T)
        is_real |= ~is_real.any()  # Or the loss would be 0 / 0.
        losses = []
        while self._of_passes:
            logits = self._of_passes.pop()
            mask = is_real.long() if logits.shape[:2] == is_real.shape else None
            losses.append(self._formula(logits.flatten(0, 1).unbind(1), logits.size(-1), self._top_k, mask))
        return torch.stack(losses).mean() if losses else None

"""What people would pick instead: transformers' Llama under a plain fused-AdamW loop with warm-up and cosine."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import core
from runtime.batches import read_rows
from runtime.devices import _keep_freed_memory, pick_device, pick_dtype


class Tuning(NamedTuple):
    lr: float = 1e-3
    rows: int = 8  # in a step
    warm_up: float = 0.1  # a share of the steps
    floor: float = 0.1  # the final learning rate, as a fraction of `lr`
    weight_decay: float = 0.1


class Baseline:
    def __init__(self, shape: core.ModelConfig, settings: core.Settings, *, tricks: bool) -> None:
        """Our CPU `tricks`, which no user's loop has: freed memory is kept, and bfloat16 attention is plain matmuls."""
        self.device = pick_device(settings.device)
        self.dtype = pick_dtype(settings.dtype, self.device)
        by_matmul = tricks and self.device.type == "cpu" and self.dtype == torch.bfloat16
        if tricks:
            _keep_freed_memory()
        config = LlamaConfig(
            vocab_size=shape.vocab_size, hidden_size=shape.n_embd, intermediate_size=shape.d_ff,
            num_hidden_layers=shape.n_layer, num_attention_heads=shape.n_head, num_key_value_heads=shape.n_kv_head,
            max_position_embeddings=shape.seq_len, tie_word_embeddings=shape.tie_embeddings, use_cache=False,
            attn_implementation="eager" if by_matmul else "sdpa",
        )  # fmt: skip
        torch.manual_seed(settings.seed)
        self.model = LlamaForCausalLM(config).to(self.device)
        self.has_fused_loss = False  # as under Liger, where the model takes the targets and keeps no logits
        self._training_loss = torch.compile(self._loss) if settings.compile else self._loss

    def _loss(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            if self.has_fused_loss:
                return self.model(inputs, labels=targets, shift_labels=targets, num_items_in_batch=1).loss
            logits = self.model(inputs).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")

    def _batches(self, rows: core.Rows, numbers: range, size: int) -> list[core.Batch]:
        chunks = (read_rows(rows, numbers[at : at + size]) for at in range(0, len(numbers), size))
        return [core.Batch.of(chunk).pinned_for(self.device).to(self.device) for chunk in chunks]

    def train(self, rows: core.Rows, steps: int, tuning: Tuning, batch_size: int) -> Iterator[torch.Tensor]:
        """Yields the loss of each step when it is done."""
        weights: list[Any] = list(self.model.parameters())
        groups = [
            {"params": [weight for weight in weights if weight.ndim == 2], "weight_decay": tuning.weight_decay},
            {"params": [weight for weight in weights if weight.ndim < 2], "weight_decay": 0.0},
        ]
        optimizer, warm = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True), max(1, tuning.warm_up * steps)
        for step in range(steps):
            cosine = (1 + math.cos(math.pi * max(0, step - warm) / max(1, steps - warm))) / 2
            for group in optimizer.param_groups:
                group["lr"] = tuning.lr * min((step + 1) / warm, tuning.floor + (1 - tuning.floor) * cosine)
            batches = self._batches(rows, range(step * tuning.rows, (step + 1) * tuning.rows), batch_size)
            mean, n_targets = torch.zeros((), device=self.device), sum(len(batch.target_index) for batch in batches)
            for batch in batches:
                loss = self._training_loss(batch.inputs, batch.targets) / n_targets
                loss.backward()
                mean += loss.detach()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield mean

    @torch.no_grad()
    def evaluate(self, rows: core.Rows, count: int) -> float:
        batches = self._batches(rows, range(min(count, len(rows))), 8)
        return sum(self._loss(b.inputs, b.targets).item() for b in batches) / sum(len(b.target_index) for b in batches)

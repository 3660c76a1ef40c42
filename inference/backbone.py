"""Runs a model's layers at our positions, under our mask and into our KV cache, if it is seen to bear that."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import core
from inference.prefix_trees import Trees, pack_trees
from interop.hf_model import HFModel
from runtime.console import is_out_of_memory
from runtime.kernels import aligned, linear, matmul_dtype

# This takes a layer's number and its new keys and values, each (B, KV, T, D), and returns all that it reads.
UpdateByLayer = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


class Backbone:
    """Runs the layers and the output matrix of our own model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device = next(model.parameters()).device
        self.widest_tree: float = 4096  # A tree's mask is dense.
        self.longest_sequence = math.inf

    def hidden(
        self, ids: Tensor, positions: Tensor, mask: Tensor | None, update: UpdateByLayer | None = None
    ) -> Tensor:
        """Maps (B, T) to (B, T, C). `mask` is (B, 1, T, S), or None for causal attention."""
        caches = [] if update is None else [partial(update, layer) for layer in range(len(self.model.layers))]
        if mask is not None and ids.size(1) == 1:
            mask = self._additive(mask)  # once, and not in each layer
        return self.model.run_layers(ids, positions, mask, caches)

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self._head)[..., : len(self.model.head)]

    @cached_property
    def _head(self) -> Tensor:
        """The output matrix is cast once: autocast would do it at every step."""
        return aligned(self.model.head.to(matmul_dtype(self.model.head)))

    def refresh(self) -> None:
        """Takes the model's present output matrix."""
        if self._head is not self.model.head:
            self._head[: len(self.model.head)] = self.model.head

    def _additive(self, mask: Tensor) -> Tensor:
        return torch.where(mask, 0, -math.inf).to(matmul_dtype(self.model.head))


class _TransformersCache(NamedTuple):
    """Offers as much of transformers' `Cache` as a model uses when it is given its positions and its mask."""

    write: UpdateByLayer

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.write(layer_idx, keys, values)

    def get_seq_length(self, *_: Any) -> int:
        return 0


class _TransformersBackbone(Backbone):
    """Runs the layers and the output matrix of a model of transformers."""

    def __init__(self, model: HFModel) -> None:
        super().__init__(model)
        config = model.module.config.get_text_config()
        has_sliding_layers = "sliding_attention" in (getattr(config, "layer_types", None) or ())
        self._window = config.sliding_window if has_sliding_layers else None
        # Past these lengths it attends in ways that our masks do not repeat, and that no short check would show.
        limits = [getattr(config, name, None) for name in ("window_size", "attention_chunk_size")]
        if not has_sliding_layers:
            limits.append(getattr(config, "sliding_window", None))
        if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
            limits.append(config.rope_parameters.get("original_max_position_embeddings", 1))
        self.longest_sequence = min([model.context, *(limit for limit in limits if isinstance(limit, int))])
        self.widest_tree = min(self.widest_tree, self.longest_sequence)

    def hidden(
        self, ids: Tensor, positions: Tensor, mask: Tensor | None, update: UpdateByLayer | None = None
    ) -> Tensor:
        if mask is None and update is None:
            return self.model.hidden(ids)
        if mask is None:
            mask = core.attention_mask(positions)
        masks: Any = self._additive(mask)
        if self._window:
            key_positions = positions
            if mask.size(-1) != ids.size(1):  # The keys are a slot's, and not just these tokens'.
                key_positions = torch.arange(mask.size(-1), device=ids.device)[None]
            is_near = positions[:, None, :, None] - key_positions[:, None, None, :] < self._window  # (B, 1, T, S)
            masks = {"full_attention": masks, "sliding_attention": self._additive(mask & is_near)}
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": masks, "use_cache": False}
        if update is not None:
            inputs["use_cache"] = True
            inputs[self.model.cache_keyword] = _TransformersCache(update)
        return self.model.run_body(inputs)

    def logits(self, hidden: Tensor) -> Tensor:
        bias = getattr(self.model.module.get_output_embeddings(), "bias", None)
        logits = super().logits(hidden)
        return self.model.capped(logits if bias is None else logits + bias.to(logits.dtype))


def checked_backbone(model: core.LanguageModel, longest: int) -> Backbone | None:
    """Returns None for a model.py, and for a model that a prefix tree gives other logits: a recurrent one, say."""
    if not isinstance(model, core.Transformer | HFModel):
        return None
    backbone = _TransformersBackbone(model) if isinstance(model, HFModel) else Backbone(model)
    if longest > backbone.longest_sequence:
        return None
    sequences = trial_sequences(model)

    def in_a_tree() -> Tensor:
        trees: Trees = next(pack_trees(sequences, math.inf, backbone.device))
        hidden = backbone.hidden(trees.ids, trees.positions, trees.mask).flatten(0, 1)
        return backbone.logits(hidden[trees.places[0]])

    return backbone if gives_own_logits(model, sequences[0], in_a_tree) else None


def trial_sequences(model: core.LanguageModel) -> list[list[int]]:
    """Returns two that begin alike. In a tree, the second one's last tokens come between the first one's."""
    generator = torch.Generator().manual_seed(0)
    first = torch.randint(1, model.vocab_size, (min(10, model.context),), generator=generator).tolist()
    return [first, [*first[:-3], 0, *first[-2:]]]


def gives_own_logits(model: core.LanguageModel, ids: list[int], shortcut: Callable[[], Tensor]) -> bool:
    """Says whether the shortcut's logits, (T, V), are the last T of a plain forward pass."""
    expected = model(torch.tensor([ids], device=next(model.parameters()).device))[0][0]
    try:
        got = shortcut()
        expected = expected[-len(got) :]
        error = (got - expected).float().norm()
    except Exception as failure:  # A model may refuse an argument in any way it likes.
        if is_out_of_memory(failure):
            raise
        return False
    tolerance = 3e-3 if matmul_dtype(model.head) == torch.float32 else 0.1
    return bool(error <= tolerance * (expected - expected.mean(-1, keepdim=True)).float().norm())

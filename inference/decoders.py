"""The KV cache of a batch, in which each row has a slot and a position of its own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import core
from inference.backbone import Backbone, checked_backbone, gives_own_logits, trial_sequences
from inference.prefix_trees import pack_trees


class BatchDecoder:
    """Decodes all rows in one forward pass."""

    def __init__(self, backbone: Backbone, n_slots: int, capacity: int) -> None:
        self._backbone, self._n_slots, self._capacity = backbone, n_slots, capacity
        self._stores: dict[int, tuple[Tensor, Tensor]] = {}  # by layer, keys and values: (slots, KV, capacity, D)

    @property
    def n_bytes(self) -> int:
        return sum(store.nbytes for pair in self._stores.values() for store in pair)

    def _stores_of(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Made on first use, as only the model knows their shapes."""
        if layer not in self._stores:
            keys, values = (x.new_zeros(self._n_slots, x.size(1), self._capacity, x.size(3)) for x in (k, v))
            self._stores[layer] = keys, values
        return self._stores[layer]

    def prefill(self, first_slot: int, prompts: Sequence[Sequence[int]]) -> None:
        """Reads the prompts into consecutive slots, but for their last tokens, which the next step reads."""
        backbone = self._backbone
        for trees in pack_trees([ids[:-1] for ids in prompts], backbone.widest_tree, backbone.device):
            moves = [
                (places, np.full(len(places), first_slot + number), np.arange(len(places)))
                for number, places in trees.places.items()
            ]
            indices = torch.from_numpy(np.concatenate(moves, axis=1)).to(backbone.device)  # (3, N)
            backbone.hidden(trees.ids, trees.positions, trees.mask, partial(self._store_prompts, *indices))

    def _store_prompts(
        self, places: Tensor, slots: Tensor, positions: Tensor, layer: int, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor]:
        for store, new in zip(self._stores_of(layer, k, v), (k, v), strict=True):
            store[slots, :, positions] = new.transpose(1, 2).flatten(0, 1)[places]  # (N, KV, D)
        return k, v

    def next_logits(self, ids: Tensor, positions: Tensor) -> Tensor:
        """What follows each row's token at its position: (B, V). `ids` are the first slots' rows, (B, S)."""
        n_rows, width = ids.shape
        rows = torch.arange(n_rows, device=ids.device)

        def update(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            # The compiler writes in place only to a whole tensor. Through a slice, it would copy that slice twice.
            keys, values = self._stores_of(layer, k, v)
            keys[rows, :, positions[:, 0]] = k[:, :, 0]
            values[rows, :, positions[:, 0]] = v[:, :, 0]
            return keys[:n_rows, :, :width], values[:n_rows, :, :width]

        mask = torch.arange(width, device=ids.device) <= positions[:, :, None, None]  # (B, 1, 1, S)
        return self._backbone.logits(self._backbone.hidden(ids.gather(1, positions), positions, mask, update))[:, 0]

    def move(self, sources: Tensor, targets: Tensor, width: int) -> None:
        for pair in self._stores.values():
            for store in pair:
                store[targets, :, :width] = store[sources, :, :width]


class RowDecoder:
    """For a model that cannot take our mask and cache. It has one slot, and must not be asked twice for one token."""

    def __init__(self, model: core.LanguageModel) -> None:
        self._model, self._cache = model, core.KVCache()

    def prefill(self, first_slot: int, prompts: Sequence[Sequence[int]]) -> None:
        self._cache = core.KVCache()  # the first step reads the whole prompt

    def next_logits(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self._model.next_logits(ids[:, : int(positions) + 1], None, self._cache)


def batched_backbone(model: core.LanguageModel, longest: int) -> tuple[Backbone | None, float]:
    """The backbone, if a `BatchDecoder` gives this model's own logits, and the KV cache's bytes for each token."""
    if backbone := checked_backbone(model, longest):
        ids = trial_sequences(model)[0]
        decoder, device = BatchDecoder(backbone, 1, len(ids) + 1), backbone.device

        def decode() -> Tensor:
            decoder.prefill(0, [ids])
            padded = torch.tensor([[*ids, 0]], device=device)  # as when another row is longer
            return decoder.next_logits(padded, torch.tensor([[len(ids) - 1]], device=device))

        if gives_own_logits(model, ids, decode):
            return backbone, decoder.n_bytes / (len(ids) + 1)
    return None, 0.0


def cache_values_per_token(model: Any) -> int:
    """Roughly, from the model's shape: keys and values in every layer."""
    if isinstance(model, core.Transformer):
        return 2 * model.config.n_layer * model.config.n_kv_head * model.config.head_dim
    config = model.module.config.get_text_config()
    n_heads = getattr(config, "num_attention_heads", None) or 1
    head_dim = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // n_heads
    return 2 * len(model.blocks) * (getattr(config, "num_key_value_heads", None) or n_heads) * head_dim

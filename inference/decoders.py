"""The KV cache of a batch, in which each row has a slot and a position of its own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import core
from inference.backbone import Backbone, checked_backbone, gives_own_logits, trial_sequences
from inference.prefix_trees import pack_trees


class BatchDecoder:
    """Decodes all rows in one forward pass."""

    def __init__(self, backbone: Backbone, n_slots: int, capacity: int) -> None:
        self.capacity = capacity
        self._backbone = backbone
        self._n_slots = n_slots
        # Each layer has its keys and its values, both (slots, KV, capacity, D).
        self._stores: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def n_bytes(self) -> int:
        return sum(store.nbytes for pair in self._stores.values() for store in pair)

    def _stores_of(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's stores are made on first use, as only the model knows their shapes."""
        if layer not in self._stores:
            keys = k.new_zeros(self._n_slots, k.size(1), self.capacity, k.size(3))
            values = v.new_zeros(self._n_slots, v.size(1), self.capacity, v.size(3))
            self._stores[layer] = keys, values
        return self._stores[layer]

    def grow(self, capacity: int) -> None:
        """Moves the cache into longer stores."""
        padding = (0, 0, 0, capacity - self.capacity)
        for layer, (keys, values) in self._stores.items():
            self._stores[layer] = F.pad(keys, padding), F.pad(values, padding)
        self.capacity = capacity

    def prefill(self, first_slot: int, prompts: Sequence[Sequence[int]]) -> None:
        """Reads the prompts into consecutive slots, but for their last tokens, which the next step reads."""
        backbone = self._backbone
        for trees in pack_trees([ids[:-1] for ids in prompts], backbone.widest_tree, backbone.device):
            moves = [
                (places, np.full(len(places), first_slot + number), np.arange(len(places)))
                for number, places in trees.places.items()
            ]
            indices = torch.from_numpy(np.concatenate(moves, axis=1)).to(backbone.device)  # (3, N)
            update = partial(self._store_prompts, *indices)
            backbone.hidden(trees.ids, trees.positions, trees.mask, update)

    def _store_prompts(
        self, places: Tensor, slots: Tensor, positions: Tensor, layer: int, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor]:
        for store, new in zip(self._stores_of(layer, k, v), (k, v), strict=True):
            store[slots, :, positions] = new.transpose(1, 2).flatten(0, 1)[places]  # (N, KV, D)
        return k, v

    def read_prompt(self, ids: Tensor, n_cached: int) -> Tensor:
        """Reads one prompt, (1, S), into every slot, and returns the logits that follow it, (1, V).

        The slots already hold its first `n_cached` tokens.
        """
        width = ids.size(1)

        def update(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = self._stores_of(layer, k, v)
            keys[:, :, n_cached:width] = k
            values[:, :, n_cached:width] = v
            if not n_cached:
                return k, v
            return keys[:1, :, :width], values[:1, :, :width]

        positions = torch.arange(n_cached, width, device=ids.device)[None]  # (1, T)
        mask = _up_to(positions, width) if n_cached else None  # Without one, attention is faster.
        hidden = self._backbone.hidden(ids[:, n_cached:], positions, mask, update)
        return self._backbone.logits(hidden[:, -1])

    def next_logits(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Returns what follows each row's token at its position, (B, V). `ids` are the first slots', (B, S)."""
        n_rows, width = ids.shape
        rows = torch.arange(n_rows, device=ids.device)
        columns = positions[:, 0]

        def update(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            # The compiler writes in place only to a whole tensor. It would copy a slice twice.
            keys, values = self._stores_of(layer, k, v)
            if self._n_slots == 1:  # This takes a third of the operations, which a small model feels.
                keys.index_copy_(2, columns, k)
                values.index_copy_(2, columns, v)
                return keys.narrow(2, 0, width), values.narrow(2, 0, width)
            keys[rows, :, columns] = k[:, :, 0]
            values[rows, :, columns] = v[:, :, 0]
            return keys[:n_rows, :, :width], values[:n_rows, :, :width]

        hidden = self._backbone.hidden(ids.gather(1, positions), positions, _up_to(positions, width), update)
        return self._backbone.logits(hidden)[:, 0]

    def move(self, sources: Tensor, targets: Tensor, width: int) -> None:
        """Copies the first `width` positions of some slots into others."""
        for pair in self._stores.values():
            for store in pair:
                store[targets, :, :width] = store[sources, :, :width]


def _up_to(positions: Tensor, width: int) -> Tensor:
    """Returns the mask, (B, 1, T, S), under which each token, (B, T), sees its slot up to itself."""
    return torch.arange(width, device=positions.device) <= positions[:, None, :, None]


class RowDecoder:
    """Decodes with the model's own cache, for a model that cannot take our mask and ours.

    That cache can be neither rewound nor rearranged. So all rows must be at one position, no token may be asked for
    twice, and the rows are read anew when one leaves.
    """

    def __init__(self, model: core.LanguageModel) -> None:
        self._model = model
        self._forget()

    def _forget(self) -> None:
        self._cache = core.KVCache()
        self._cached_shape = (0, 0)  # (B, S)

    def prefill(self, first_slot: int, prompts: Sequence[Sequence[int]]) -> None:
        self._forget()  # The next step reads the whole prompts.

    def read_prompt(self, ids: Tensor, n_cached: int) -> Tensor:
        if self._cached_shape != (1, n_cached):
            self._forget()
        return self._read(ids)

    def next_logits(self, ids: Tensor, positions: Tensor) -> Tensor:
        position = int(positions[0])
        if self._cached_shape != (len(ids), position):
            self._forget()
        return self._read(ids[:, : position + 1])

    def _read(self, ids: Tensor) -> Tensor:
        self._cached_shape = (ids.size(0), ids.size(1))
        return self._model.next_logits(ids, None, self._cache)

    def move(self, sources: Tensor, targets: Tensor, width: int) -> None:
        self._forget()


def batched_backbone(model: core.LanguageModel, longest: int) -> tuple[Backbone | None, float]:
    """Returns the backbone, if a `BatchDecoder` gives the model's own logits, and the cache's bytes a token."""
    backbone = checked_backbone(model, longest)
    if backbone is None:
        return None, 0.0
    ids = trial_sequences(model)[0]
    decoder = BatchDecoder(backbone, 1, len(ids) + 1)

    def decode() -> Tensor:
        decoder.prefill(0, [ids])
        padded = torch.tensor([[*ids, 0]], device=backbone.device)  # as when another row is longer
        return decoder.next_logits(padded, torch.tensor([[len(ids) - 1]], device=backbone.device))

    if not gives_own_logits(model, ids, decode):
        return None, 0.0
    return backbone, decoder.n_bytes / decoder.capacity


def streaming_decoder(model: core.LanguageModel, n_slots: int) -> BatchDecoder | RowDecoder:
    """Returns a decoder for the samples of one prompt, whose cache has no room yet."""
    if isinstance(model, core.Transformer):
        # It decodes as in `core.generate`. The check would only delay the first token by five passes.
        return BatchDecoder(Backbone(model), n_slots, capacity=0)
    backbone, _ = batched_backbone(model, model.context)
    if backbone is None:
        return RowDecoder(model)
    return BatchDecoder(backbone, n_slots, capacity=0)


def cache_values_per_token(model: Any) -> int:
    """Estimates the keys and values in all layers from the model's shape."""
    if isinstance(model, core.Transformer):
        return 2 * model.config.n_layer * model.config.n_kv_head * model.config.head_dim
    config = model.module.config.get_text_config()
    n_heads = getattr(config, "num_attention_heads", None) or 1
    n_kv_heads = getattr(config, "num_key_value_heads", None) or n_heads
    head_dim = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // n_heads
    return 2 * len(model.blocks) * n_kv_heads * head_dim

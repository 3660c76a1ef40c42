"""Gives a model rows for the tokens that a chat format adds."""

from dataclasses import replace
from typing import Any

import torch

import core
from interop.adapter import Adapter


def _vocabulary_weights(model: Any) -> set[torch.Tensor]:
    """The weights with a row for each token: the embedding, the output matrix and any bias of it."""
    embedding = model.module.get_input_embeddings() if isinstance(model, Adapter) else model.embed_tokens
    heads = [module for module in model.modules() if getattr(module, "weight", None) is model.head]
    return {weight for module in (embedding, *heads) for weight in module.parameters()}


@torch.no_grad()
def welcome_tokens(model: core.LanguageModel, old: core.Tokenizer, new: core.Tokenizer) -> None:
    """Initialises the rows of ChatML's two tokens, even reserved ones: pretraining has learned to suppress those.

    The end of a turn starts as EOS, which means the same, so the model can stop from the first step. The start of
    a turn begins as the average token, which disturbs no prediction.
    """
    opening, closing = (new.backend.token_to_id(token) for token in ("<|im_start|>", "<|im_end|>"))
    for weight in _vocabulary_weights(model):
        if len(weight) < new.size:
            weight.data = torch.cat([weight, weight.new_zeros(new.size - len(weight), *weight.shape[1:])])
        average = weight[: old.size].mean(0, dtype=torch.float64)
        if opening not in (old.bos_id, old.eos_id):
            weight[opening] = average
        if closing not in (old.bos_id, old.eos_id):
            weight[closing] = average if old.eos_id is None else weight[old.eos_id]
    model.vocab_size = max(model.vocab_size, new.size)
    if isinstance(model, Adapter):
        model.hf_config["vocab_size"] = model.module.config.vocab_size = model.vocab_size
    elif isinstance(model, core.Transformer):
        model.config = replace(model.config, vocab_size=model.vocab_size)

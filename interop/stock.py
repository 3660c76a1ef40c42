"""Tells whether a model computes what Llama and Qwen3 do. Other runtimes take its weights, and know no other code."""

from collections.abc import Sequence

import core
from runtime.fingerprint import same_fingerprint

# `Transformer.fingerprint` before any edit, by `qk_norm`. The tests get the same from transformers.
_STOCK_FINGERPRINTS = {
    True: [-0.94, 1.884, 1.243, -1.371, -0.516, -0.488, -1.32, 0.981, -0.164, 1.326, 0.132, 1.72],
    False: [-0.885, 1.134, 0.576, -1.589, -0.955, 0.094, -0.713, 0.913, -1.015, 2.105, 0.461, 1.886],
}


def is_stock(model: core.LanguageModel, trained_with: Sequence[float] | None = None) -> bool:
    """By the fingerprint of the code that trained it, if that is known, and otherwise by the present code's."""
    if not isinstance(model, core.Transformer):
        return True
    fingerprint = model.code_fingerprint() if trained_with is None else trained_with
    return same_fingerprint(fingerprint, _STOCK_FINGERPRINTS[model.config.qk_norm])


def refuse_edited(loaded: core.Pretrained, name: str) -> None:
    if loaded.is_hugging_face or is_stock(loaded.model, loaded.fingerprint):
        return
    cause = f"{name} was trained with edited layers"
    if loaded.fingerprint is None:
        cause = f"the model's code is edited, and {name} does not tell which code trained it"
    raise core.UserError(f"{cause}. Other runtimes would compute the stock model: run this one with sample.py.")

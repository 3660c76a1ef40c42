"""Stretches a base's rotary angles, so that it can be tuned on rows longer than those it was trained on."""

from dataclasses import replace

import core
from core import UserError


def stretch_rope(model: core.LanguageModel, theta: float | None, factor: float | None, seq_len: int | None) -> None:
    """Applies `--rope_theta` and `--yarn_factor`, if they are given."""
    if not (theta or factor):
        return
    if not isinstance(model, core.Transformer):
        if factor or theta != model.describe().get("rope_theta"):
            remedy = "for this model, set them in a copy of its config.json"
            raise UserError(f"--rope_theta and --yarn_factor are for Llama, Mistral, Qwen2 and Qwen3: {remedy}.")
        return
    config = replace(model.config, rope_theta=theta or model.config.rope_theta)
    if factor:
        if config.rope_scaling:
            raise UserError("the base has Llama 3's RoPE scaling, which rules out YaRN: leave out --yarn_factor.")
        original_context = config.yarn[1] if config.yarn else config.seq_len
        config = replace(config, yarn=(factor, original_context), seq_len=round(factor * original_context))
        if factor <= 1 or (seq_len or 0) > config.seq_len:
            least = max(1, (seq_len or 0) / original_context)
            raise UserError(
                f"--yarn_factor multiplies the base's context of {original_context}: raise it past {least:g}."
            )
        core.say(f"context   {config.seq_len:,} by YaRN, from {original_context:,}; --seq_len sets the length of a row")
    model.config = config
    model.context = config.seq_len

"""The base of dpo.py and grpo.py. It gives the policy, which is trained, and the reference, which stays as it was."""

from json import dumps

import torch

import core
from core import Settings, UserError
from interop.frozen import freeze, weights_digest
from interop.load import load_base
from interop.lora_saves import note_base
from interop.shared_prefixes import SharingTransformer
from interop.vocabulary import welcome_tokens
from loaders.formats import takes_up_chatml, with_format, with_template
from loaders.plan import narrowness


class Base:
    """The model keeps the format that it was tuned in, unless `chat_template` names another."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.digest = settings, ""
        self.start, self._own_tokenizer = load_base(settings)
        tokenizer = self._own_tokenizer
        if settings.chat_template:
            tokenizer = with_template(tokenizer, settings.chat_template)
        if not tokenizer.chat_template and tokenizer.eos_id is None:
            raise UserError("the base has neither a chat template nor an EOS to end an answer: run sft.py on it first.")
        self.tokenizer = with_format(tokenizer, "chat" if tokenizer.chat_template else "plain")
        template = settings.chat_template or "the model's own template"
        core.say(f"format    chat, in {template}" if tokenizer.chat_template else "format    plain")

    @property
    def default_lr(self) -> float:
        """Tried at widths 128 and 576. From 2048 on, it is the 1e-6 that is usual for large models."""
        return max(1e-6, 1e-3 * narrowness(self.start.model) ** 4)

    def policy(self) -> core.LanguageModel:
        model, new_tokens = self._prepared(self.start.model)
        self.digest = _digest_of_policy(model)
        if self._settings.lora_rank:
            note_base(model, self._settings.base, new_tokens)
        return model

    def reference(self) -> core.LanguageModel:
        """Reads the base again."""
        model, _ = self._prepared(load_base(self._settings)[0].model)
        if _digest_of_policy(model) != self.digest:
            cause = f"--base={self._settings.base} is the reference, and has changed since the run began"
            raise UserError(f"{cause}: restore it, then run the same command.")
        device = core.pick_device(self._settings.device)
        return freeze(model, device, core.pick_dtype(self._settings.dtype, device))

    @torch.no_grad()
    def _prepared(self, model: core.LanguageModel) -> tuple[core.LanguageModel, list[int]]:
        """Ready for packed rows; and the tokens whose rows are no longer the base's."""
        new_tokens = []
        if takes_up_chatml(self._own_tokenizer, self.tokenizer):
            new_tokens = welcome_tokens(model, self._own_tokenizer, self.tokenizer)
        model = model.for_training(self._settings.seq_len, packed=True)
        if isinstance(model, core.Transformer):
            return SharingTransformer(model.config, model.state_dict()), new_tokens
        core.disable_dropout(model)  # Its noise would count as a difference from the weights that scored or sampled.
        return model, new_tokens


def _digest_of_policy(model: core.LanguageModel) -> str:
    return core.digest(weights_digest(model), dumps(model.describe(), default=str), str(model.fingerprint()))

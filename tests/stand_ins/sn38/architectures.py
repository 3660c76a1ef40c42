"""A small model with the quirks of SN38's nanochrono.

It ignores position_ids, takes only a 2-D mask, calls SDPA itself (with a window in every second layer), mixes in the
previous token through a gate that starts at zero, caps its logits in the outer forward only, has no activation
checkpointing, and wants the whole sequence even with a cache.
"""

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast


class ChronoConfig(transformers.PretrainedConfig):
    model_type = "sn38-nanochrono"

    def __init__(self, vocab_size=300, final_logit_softcapping=15.0, smear=True, **kwargs):
        self.vocab_size, self.final_logit_softcapping, self.smear = vocab_size, final_logit_softcapping, smear
        super().__init__(**{"max_position_embeddings": 128, "tie_word_embeddings": False} | kwargs)


class Layer(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.window, self.qkv, self.out = window, nn.Linear(32, 96, bias=False), nn.Linear(32, 32, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(F.rms_norm(x, [32])).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        if self.window:
            near = torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril().triu(-self.window)
            mixed = F.scaled_dot_product_attention(q, k, v, near)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Body(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, 32)
        self.gate = nn.Parameter(torch.zeros(32)) if config.smear else 0
        self.layers = nn.ModuleList([Layer(None), Layer(4)])

    def forward(self, input_ids, attention_mask=None, **_ignored):
        if attention_mask is not None and attention_mask.ndim != 2:
            raise ValueError("only a padding mask is supported")
        x = self.embed_tokens(input_ids)
        x = x + self.gate * F.pad(x, (0, 0, 1, -1))
        for layer in self.layers:
            x = layer(x)
        return BaseModelOutputWithPast(last_hidden_state=F.rms_norm(x, [32]))


class Chrono(transformers.PreTrainedModel):
    config_class = ChronoConfig

    def __init__(self, config):
        super().__init__(config)
        self.model, self.lm_head = Body(config), nn.Linear(32, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.model.embed_tokens

    def forward(self, input_ids, past_key_values=None, use_cache=False, **kwargs):
        states, cap = self.model(input_ids, **kwargs).last_hidden_state, self.config.final_logit_softcapping
        logits = cap * torch.tanh(self.lm_head(states[:, -1:] if past_key_values else states) / cap)
        return CausalLMOutputWithPast(logits=logits, past_key_values=(states,) if use_cache else None)


def register_all():
    transformers.AutoConfig.register(ChronoConfig.model_type, ChronoConfig, exist_ok=True)
    transformers.AutoModelForCausalLM.register(ChronoConfig, Chrono, exist_ok=True)

"""The transformer's forward pass, against transformers."""

import numpy as np
import pytest
import torch
import transformers

import core
from tests.helpers import lively_model, some_ids


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["Qwen3", "Llama"])
def test_logits_equal_transformers(family, tied):
    model = lively_model(qk_norm=family == "Qwen3", tie_embeddings=tied, rope_theta=500.0)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, head_dim=8, rope_theta=500.0, rms_norm_eps=1e-6, tie_word_embeddings=tied,
    )  # fmt: skip
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    weights = {f"model.{name}": weight for name, weight in model.state_dict().items() if "lm_head" not in name}
    reference.load_state_dict(weights | {"lm_head.weight": model.head})
    ids = some_ids(2, 32)
    torch.testing.assert_close(model(ids)[0], reference(ids).logits, atol=1e-4, rtol=0)


def test_packed_documents_do_not_see_each_other():
    model, ids = lively_model(), some_ids(1, 20)
    packed = model(ids, positions=torch.cat([torch.arange(7), torch.arange(13)])[None])[0]
    torch.testing.assert_close(packed[:, 7:], model(ids[:, 7:])[0], atol=1e-4, rtol=0)
    assert not torch.allclose(packed[:, 7:], model(ids)[0][:, 7:], atol=0.1)


def test_cached_logits_equal_uncached_for_single_tokens_and_chunks():
    model, ids, cache = lively_model(), some_ids(2, 30), core.KVCache()
    with torch.no_grad():
        pieces = [model(piece, cache=cache)[0] for piece in ids.split([3, 1, 1, 9, 1, 15], dim=1)]
        torch.testing.assert_close(torch.cat(pieces, dim=1), model(ids)[0], atol=1e-4, rtol=0)


def test_rope_tells_positions_256_and_257_apart_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        cos, _ = core._rope_table(lively_model().config, torch.tensor([[256, 257]]))
    assert cos[0, :, 0, 0].tolist() == pytest.approx(np.cos([256, 257]), abs=1e-5)

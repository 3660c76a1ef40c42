"""A checkpoint knows the code that trained it."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

import core
import cpt
import sample
from interop import stock
from interop.llama_family import to_hf_config
from runtime.fingerprint import fingerprint_of_code
from tests.helpers import CPU, ROOT, hf_folder, lively_model, train
from tools import evaluate, export


def relu_squared(mlp, x):
    return mlp.down_proj(F.relu(mlp.gate_proj(x)).square() * mlp.up_proj(x))


@pytest.mark.parametrize("qk_norm", [True, False])
def test_the_stock_fingerprint_is_what_transformers_computes(qk_norm):
    class Theirs(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            whole = AutoModelForCausalLM.from_config(AutoConfig.for_model(**to_hf_config(core.ModelConfig.of(config))))
            for name, module in (*whole.model.named_children(), ("lm_head", whole.lm_head)):
                self.add_module(name, module)  # under our names
            self.forward = lambda ids: (whole(ids).logits, None)

    model = lively_model(qk_norm=qk_norm, tie_embeddings=True, rope_theta=500)
    assert fingerprint_of_code(Theirs, model.describe()) == pytest.approx(model.code_fingerprint(), abs=1e-4)
    assert model.code_fingerprint() == pytest.approx(stock._STOCK_FINGERPRINTS[qk_norm], abs=1e-3)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("F.silu(self.gate_proj(x))", "F.gelu(self.gate_proj(x))"),
        ("return self.norm(x)", "return 15 * torch.tanh(self.norm(x) / 15) * 1.02"),
        ("self.q_norm(q), *rope)", "self.q_norm(q) * 1.2, *rope)"),
        ("x = layer(x, rope,", "x = 0.1 * self.embed_tokens(ids) + layer(x, rope,"),
        ("n_cached) if needs_mask else None", "n_cached) & (positions.T - positions < 512)"),
    ],
)
def test_an_edit_without_weights_changes_the_fingerprint(old, new):
    source = (ROOT / "core.py").read_text("utf-8")
    assert source.count(old) == 1
    edited = {"__name__": "core"}
    exec(source.replace(old, new).partition("# Schedule ==")[0], edited)
    fingerprint = edited["get_model"](lively_model().describe()).code_fingerprint()
    assert fingerprint
    assert not stock.is_stock(lively_model(), fingerprint)


def test_other_code_is_refused_except_for_a_base_and_only_what_was_trained_as_stock_is_exported(
    text, monkeypatch, capsys
):
    train(text, max_steps=2, out="stock")
    hf_folder("hf", "llama")
    with monkeypatch.context() as patch:
        patch.setattr(core._SwiGLU, "forward", relu_squared)
        train(text, max_steps=2, out="edited")
        evaluate.main(ckpt="edited", data=text, **CPU)
        for use in (
            lambda: evaluate.main(ckpt="edited,stock", data=text, **CPU),
            lambda: sample.main(ckpt="stock", prompt="a", device="cpu"),
            lambda: core.load_checkpoint("stock"),
            lambda: train(text, max_steps=3, out="stock"),
            lambda: train(text, max_steps=1, teacher="stock"),
        ):
            with pytest.raises(core.UserError, match="not that which trained stock"):
                use()
        for unknown in ("hf", ROOT / "tests/checkpoints/format_1"):
            with pytest.raises(core.UserError, match="not that which trained"):
                evaluate.main(ckpt=unknown, data=text, **CPU)

        export.main(ckpt="stock", out="folder")
        with pytest.raises(core.UserError, match="does not tell which code trained it"):
            export.main(ckpt=ROOT / "tests/checkpoints/format_1", out="other")
        cpt.main(base="hf", data=text, out="tuned", max_steps=1, seq_len=32, global_tokens=32, eval_tokens=32, **CPU)
        assert "no step folder" in capsys.readouterr().err
        assert not Path("tuned/latest").exists()
    for out in ("other", "m.gguf"):
        with pytest.raises(core.UserError, match="was trained with edited layers"):
            export.main(ckpt="edited", out=out)

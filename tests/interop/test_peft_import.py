"""Loading peft's adapters."""

import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import core
import cpt
from tests.helpers import assert_same_logits, edit_json, enliven, hf_folder, open_model, some_ids
from tests.interop.helpers import LORA, logits_of
from tools import export

pytestmark = pytest.mark.usefixtures("lora_data")


def peft_folder(family="llama", tied=False, n_tokens=None, **options):
    """Saves a random adapter for a new base in hf/, and returns peft's model."""
    hf_folder("hf", family, tie_word_embeddings=tied)
    base = AutoModelForCausalLM.from_pretrained("hf")
    if n_tokens:
        base.resize_token_embeddings(n_tokens, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options)).eval()
    enliven(torch.nn.ParameterList(weight for weight in model.parameters() if weight.requires_grad))
    model.save_pretrained("adapter")
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_rslora": True, "alpha_pattern": {"up_proj": 3, r"0\.mlp\.down_proj": 1}},
        {
            "rank_pattern": {"q_proj": 2},
            "layers_to_transform": [1],
            "modules_to_save": ["norm", "lm_head"],
            "tied": True,
        },
        {"family": "qwen2", "bias": "all"},
        {"family": "gpt2", "tied": True, "target_modules": ["c_attn", "wte", "lm_head"]},
        {"target_modules": ["embed_tokens", "v_proj"], "tied": True},
        {"target_modules": ["embed_tokens", "v_proj"], "tied": True, "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"], "tied": True, "ensure_weight_tying": True},
        {"n_tokens": 304, "tied": True},
        {"n_tokens": 304, "trainable_token_indices": [3, 302]},
        {"trainable_token_indices": [3, 9], "tied": True},
    ],
    ids=str,
)
def test_a_peft_folder_loads_with_pefts_logits_and_exports_with_them(options):
    model, ids = peft_folder(**options), torch.arange(12)[None]
    assert_same_logits(logits_of("adapter", ids), model(ids).logits)
    export.main(ckpt="adapter", out="merged", dtype="f32")
    assert_same_logits(
        AutoModelForCausalLM.from_pretrained("merged")(ids).logits[..., :300], model(ids).logits[..., :300]
    )


def test_an_adapter_beside_its_base_is_applied_and_serves_as_a_base(capsys):
    model, ids = peft_folder(), some_ids(1, 9)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(f"adapter/{name}", "hf")
    edit_json("hf/adapter_config.json", base_model_name_or_path="/gone")
    assert_same_logits(logits_of("hf", ids), model(ids).logits)
    assert "the adapter is applied" in capsys.readouterr().err
    cpt.main(**LORA, dry_run=True)
    cpt.main(**LORA | {"lr": 1e-9, "max_steps": 1})
    assert_same_logits(logits_of("out/last.pt", ids), model(ids).logits)
    export.main(ckpt="out", out="second", adapter=True)
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained("second")(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "has use_dora=True, which stockpot does not compute"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"an_option_of_next_year": [1]}, "an_option_of_next_year"),
        ({"feedforward_modules": ["a"], "peft_type": "IA3"}, "peft_type=IA3"),
        ({"base_model_name_or_path": "/gone"}, "its base '/gone' is not here: name it as base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "is not here"),
        ({"base_model_name_or_path": "adapter"}, "is its own base"),
        ({"base_model_name_or_path": "narrow"}, "q_proj does not fit this base"),
        ({"base_model_name_or_path": "short"}, "layers.1.self_attn.q_proj, which its base lacks"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused(changes, message):
    peft_folder()
    hf_folder("narrow", "llama", hidden_size=16)
    hf_folder("short", "llama", num_hidden_layers=1)
    edit_json("adapter/adapter_config.json", **changes)
    with pytest.raises(core.UserError, match=message):
        open_model("adapter")

"""Loading a Hugging Face folder, or a checkpoint as a base."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import core
import pretrain
from interop.hf_model import HFModel
from interop.tokenizer_files import load_tokenizer
from tests.helpers import (
    Payload,
    assert_same_logits,
    column,
    edit_json,
    hf_folder,
    load,
    open_model,
    read_log,
    small_tokenizer,
    some_ids,
    train,
)
from tests.interop.helpers import LLAMA3


@pytest.mark.parametrize(
    ("family", "options", "native"),
    [
        ("llama", {"tie_word_embeddings": True, "rope_theta": 500.0}, True),
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 300.0}, "head_dim": 16, "shard_size": "20KB"}, True),
        ("mistral", {"sliding_window": None}, True),
        ("qwen2", {"vocab_size": 320}, True),
        ("qwen3", {}, True),
        ("llama", {"attention_bias": True}, False),
        ("llama", {"mlp_bias": True}, False),
        ("llama", {"hidden_act": "gelu"}, False),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0}}, False),
        ("mistral", {"sliding_window": 5}, False),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}, False),
        ("smollm3", {"no_rope_layer_interval": 2}, False),
        ("gpt2", {}, False),
    ],
)
def test_each_family_matches_transformers_and_no_feature_is_ignored(family, options, native):
    reference, ids = hf_folder("hf", family, **options), some_ids(2, 40)
    model = open_model("hf").model
    assert isinstance(model, core.Transformer if native else HFModel)
    assert_same_logits(model(ids)[0], reference(ids).logits)


def test_a_4x_config_with_absent_keys_loads_without_transformers(monkeypatch):
    reference, ids = hf_folder("hf", "qwen3", rope_parameters=LLAMA3 | {"rope_theta": 300.0}), some_ids(2, 40)
    expected = reference(ids).logits
    edit_json("hf/config.json", "rope_parameters", "head_dim", "dtype", rope_theta=300.0, rope_scaling=LLAMA3)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_same_logits(open_model("hf").model(ids)[0], expected)
    edit_json("hf/config.json", "sliding_window", model_type="mistral", max_position_embeddings=8192)
    with pytest.raises(core.UserError, match="transformers extra"):  # an absent window is 4096
        open_model("hf")


def test_norm_weights_of_a_bfloat16_model_move_at_a_rate_of_1e_5(text):
    before = hf_folder("hf", "llama").bfloat16()
    before.save_pretrained("hf")
    pretrain.main(base="hf", data=text, max_steps=1, lr=1e-5, global_tokens=128, dtype="bfloat16", device="cpu")
    moved = load()["model"]["norm.weight"] - before.model.norm.weight.float()
    assert moved.abs().tolist() == pytest.approx([1e-5] * 32, rel=0.05)


def change_tensor(change):
    tensors = load_file("hf/model.safetensors")
    name = next(name for name in tensors if "mlp" in name and name.endswith("weight"))
    changed = change(tensors.pop(name))
    save_file(tensors if changed is None else tensors | {name: changed}, "hf/changed", metadata={"format": "pt"})
    os.replace("hf/changed", "hf/model.safetensors")


def pickled_payload():
    os.remove("hf/model.safetensors")
    torch.save({"weight": Payload()}, "hf/pytorch_model.bin")


def missing_shard():
    os.rename("hf/model.safetensors", "hf/one.safetensors")
    edit_json("hf/model.safetensors.index.json", weight_map={"a": "one.safetensors", "b": "two.safetensors"})


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (missing_shard, r"two\.safetensors is missing"),
        (lambda: change_tensor(lambda _: None), "(Missing|lacks).*mlp"),
        (lambda: change_tensor(lambda tensor: tensor[:3].clone()), "(mismatch|wrong shape).*mlp"),
        (lambda: Path("hf/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda: os.truncate("hf/model.safetensors", 9000), "truncated"),
        (lambda: os.remove("hf/model.safetensors"), "has no model.safetensors"),
        (lambda: edit_json("hf/config.json", quantization_config={"quant_method": "gptq"}), "quantised"),
        (lambda: edit_json("hf/config.json", model_type="novel"), "--import_module"),
        (lambda: Path("hf/config.json").write_text("{"), "not a JSON object"),
        (lambda: small_tokenizer("hf", 310), "310 ids"),
        (pickled_payload, "would run code"),
    ],
)
def test_a_broken_folder_is_refused_with_its_cause(family, damage, message):
    hf_folder("hf", family)
    damage()
    with pytest.raises(core.UserError, match=message):
        open_model("hf")
    assert not Path("ran").exists()


def test_a_weights_file_that_its_folder_would_not_load_is_refused():
    hf_folder("hf", "llama")
    assert open_model("hf/model.safetensors").tokenizer
    with pytest.raises(core.UserError, match="not what its folder loads"):
        open_model(shutil.copy("hf/model.safetensors", "hf/tuned.safetensors"))


def test_a_folders_conventions_are_read():
    hf_folder("hf", "llama")
    edit_json("hf/generation_config.json", eos_token_id=[0, 2])
    roles = {"bos_token": {"content": "<|im_start|>"}, "eos_token": "<|endoftext|>", "pad_token": None}
    edit_json("hf/tokenizer_config.json", chat_template="old", **roles)
    Path("hf/chat_template.jinja").write_text("new")
    got = load_tokenizer("hf")
    assert (got.bos_id, got.start_ids, got.stop_ids, got.pad_id, got.chat_template) == (1, [], [0, 2], None, "new")
    edit_json("hf/tokenizer_config.json", add_bos_token=True)
    assert load_tokenizer("hf").encode_prompt("<|im_start|>").count(1) == 1


def test_a_base_gives_its_weights_shape_and_tokenizer_and_one_modest_rate(text, capsys):
    import pretrain

    first = train(text, max_steps=20)
    pretrain.main(data=text, base="out", out="more", max_steps=1, device="cpu")
    assert "lr 0.0001: embedding 0.0001, norms 0.0001, muon 0.0001, head 0.0001" in capsys.readouterr().out
    assert column(read_log("more"), "val_loss") == pytest.approx(column(first, "val_loss") * 2, abs=0.05)
    assert load("more/best.pt")["tokenizer"] == load()["tokenizer"]
    with pytest.raises(core.UserError, match="--n_layer differs"):
        train(text, base="out", out="third", n_layer=3)
    with pytest.raises(core.UserError, match="--base lies in --out"):
        train(text, base="out/best.pt", overwrite=True)


@pytest.mark.parametrize("setting", ["base", "resume_from"])
def test_a_misspelt_path_never_trains_from_scratch(tokens, setting):
    with pytest.raises(core.UserError, match="otu"):
        train(tokens, **{setting: "./otu/last.pt"})
    assert not Path("out").exists()

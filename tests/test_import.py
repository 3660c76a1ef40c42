"""Other people's models and tokenizers in."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import core
import pretrain
import sft
from interop.adapter import Adapter
from interop.older_formats import read_any_checkpoint
from interop.tokenizer_files import load_tokenizer
from tests.helpers import (
    CPU,
    ROOT,
    SCRIPTS,
    Payload,
    assert_same_logits,
    command,
    edit_json,
    hf_folder,
    load,
    open_model,
    prose,
    sampled,
    small_tokenizer,
    some_ids,
    train,
    write_jsonl,
)
from tests.mock_hub import mock_hub
from tests.processes import forked
from tools import evaluate, export

SAMPLES = ROOT / "tests/checkpoints"
OLDER = ["fused_qkv/model_best.pt", "model_args/final_model.pt", "gqa_tied/best.pt"]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def assert_reference_logits(model, name):
    expected = np.load(SAMPLES / Path(name).parent / "expected.npz")
    assert_same_logits(model(torch.from_numpy(expected["input_ids"]))[0], torch.from_numpy(expected["logits"]))


@pytest.mark.parametrize("name", OLDER)
def test_older_formats_give_their_reference_logits_and_ids(name, capsys):
    assert_reference_logits(open_model(SAMPLES / name).model, name)
    expected = json.loads((SAMPLES / name).with_name("expected.json").read_text())
    (got,) = sampled(capsys, ckpt=SAMPLES / name, prompt=expected["prompt"], temperature=0, max_new_tokens=12)
    assert (got["prompt_ids"], got["ids"]) == (expected["prompt_ids"], expected["greedy_ids"])


@pytest.mark.parametrize("name", OLDER)
def test_older_formats_are_a_base_whose_result_needs_no_other_file(name, text, capsys):
    original = shutil.copytree((SAMPLES / name).parent, "original")
    with pytest.raises(core.UserError, match=f"--base=original/{Path(name).name} and another --out"):
        train(text, out=original)
    pretrain.main(base=original, data=text, max_steps=1, global_tokens=64, **CPU)
    shutil.rmtree(original)
    (got,) = sampled(capsys, prompt="the", max_new_tokens=2)
    assert (got["prompt_ids"][0] == 1) == name.startswith("fused_qkv")  # its documents begin with BOS


def test_bare_weights_with_prefixes_and_their_files_one_folder_up():
    shutil.copytree(SAMPLES / "fused_qkv", "run")
    Path("run/weights").mkdir()
    weights = load("run/model_best.pt")["model"]
    torch.save({"model": {f"module._orig_mod.{k}": v for k, v in weights.items()}}, "run/weights/model.pt")
    model, tokenizer, *_ = open_model("run/weights/model.pt")
    assert_reference_logits(model, OLDER[0])
    assert (tokenizer.pad_id, tokenizer.bos_id, tokenizer.eos_id) == (0, 1, 2)


def test_a_bare_tensor_dictionary_asks_for_its_heads():
    torch.save(read_any_checkpoint(SAMPLES / OLDER[1])["model_state_dict"], "bare.pt")
    with pytest.raises(core.UserError, match="how many heads"):
        open_model("bare.pt")
    edit_json("config.json", n_heads=4)
    assert_reference_logits(open_model("bare.pt").model, OLDER[1])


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
    assert isinstance(model, core.Transformer if native else Adapter)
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


def test_a_tokenizer_that_does_not_fit_is_refused():
    hf_folder("hf", "llama")
    small_tokenizer(".", 290)
    with pytest.raises(core.UserError, match="another tokenizer"):
        open_model("hf", tokenizer="tokenizer.json")
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save("small.json")
    with pytest.raises(core.UserError, match="only 1 ids"):
        open_model(SAMPLES / OLDER[2], tokenizer="small.json")


def add_token_past_the_embedding(in_vocab=False):
    backend = tokenizers.Tokenizer.from_file("hf/tokenizer.json")
    backend.add_special_tokens(["<image_soft_token>"])
    definition = json.loads(backend.to_str())
    definition["model"]["vocab"] |= {"<image_soft_token>": 300} if in_vocab else {}
    edit_json("hf/tokenizer.json", **definition)
    added, named = {300: {"content": "<image_soft_token>", "special": True}}, {"image_token": "<image_soft_token>"}
    edit_json("hf/tokenizer_config.json", added_tokens_decoder=added, extra_special_tokens=named, **named)


def test_an_added_token_past_the_embedding_is_dropped_as_gemma_3_needs(text, capsys):
    from transformers import AutoTokenizer  # `make test-oldest` imports this file, and has none

    hf_folder("hf", "gemma3_text", head_dim=8)
    prompt = "the <image_soft_token>"
    expected = tokenizers.Tokenizer.from_file("hf/tokenizer.json").encode(prompt).ids
    add_token_past_the_embedding()
    Path("hf/chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '<image_soft_token>' if m.image }}{{ eos_token }}"
        "{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    open_model("hf", tokenizer="hf")
    assert capsys.readouterr().err.count("no embedding for <image_soft_token>") == 1
    pretrain.main(base="hf", tokenizer="hf", data=text, dry_run=True, **CPU)
    (got,) = sampled(capsys, ckpt="hf", prompt=prompt, raw=True, allow_special=True, max_new_tokens=1)
    assert got["prompt_ids"] == expected
    pairs = write_jsonl("pairs.jsonl", [{"prompt": "a " * n, "response": prompt} for n in range(1, 6)])
    sft.main(base="hf", tokenizer="hf", data=pairs, allow_special=True, max_steps=1, sample_every=0, **CPU)
    evaluate.main(ckpt="out/sft", tokenizer="hf", data=pairs, device="cpu")
    export.main(ckpt="out/sft", tokenizer="hf", out="exported")
    tokenizer = AutoTokenizer.from_pretrained("exported")
    assert (len(tokenizer), tokenizer(prompt).input_ids) == (300, expected)


def test_chatml_takes_the_id_of_the_token_that_was_dropped():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    hf_folder("hf", "gemma3_text", head_dim=8)
    Path("hf/tokenizer.json").write_bytes(Path("hf/tokenizer.json").read_bytes().replace(b"<|im_", b"<|unused_"))
    add_token_past_the_embedding()
    pairs = write_jsonl("pairs.jsonl", [{"prompt": "a " * n, "response": "the cat"} for n in range(1, 6)])
    sft.main(base="hf", data=pairs, format="chat", max_steps=1, sample_every=0, **CPU)
    export.main(ckpt="out/sft", out="exported", dtype="f32")
    tokenizer, ids = AutoTokenizer.from_pretrained("exported"), torch.tensor([[300, 5, 6, 301]])
    assert (len(tokenizer), tokenizer.decode([300, 301])) == (302, "<|im_start|><|im_end|>")
    theirs = AutoModelForCausalLM.from_pretrained("exported")(ids).logits
    assert_same_logits(open_model("out/sft").model(ids)[0], theirs)


@pytest.mark.parametrize("role", ["pad_token_id", "bos_token_id", "eos_token_id"])
def test_of_the_tokens_with_a_role_only_the_pad_may_be_dropped(role):
    hf_folder("hf", "llama")
    add_token_past_the_embedding(in_vocab=True)
    edit_json("hf/generation_config.json", **{role: [0, 300] if role == "eos_token_id" else 300})
    if role == "pad_token_id":
        assert open_model("hf").tokenizer.pad_id is None
    else:
        with pytest.raises(core.UserError, match="301 ids"):
            open_model("hf")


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


@pytest.fixture(
    scope="module",
    params=[
        None,
        {"model_type": "unigram", "byte_fallback": True, "vocab_size": 330},
        {"model_type": "unigram", "user_defined_symbols": ["<sep>"]},
        {"model_type": "bpe", "user_defined_symbols": ["<sep>"], "add_dummy_prefix": False},
        {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False},
    ],
    ids=str,
)
def sentencepiece_pair(request, tmp_path_factory):
    path = SAMPLES / "model_args/tokenizer.model"
    if request.param:
        path = tmp_path_factory.mktemp("pieces") / "pieces.model"
        options = {"vocab_size": 90, "hard_vocab_limit": False, "minloglevel": 2} | request.param
        lines = iter([*prose(200).split("\n\n"), "</s>"])
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=path.with_suffix(""), **options)
    return load_tokenizer(str(path)), sentencepiece.SentencePieceProcessor(str(path))


@given(
    st.lists(
        st.sampled_from([*prose(3).split(), *SCRIPTS.split(), *" \n\t", " ", " ", "<sep>", "</s>", "ﬁ²", "<0x41>"])
    )
)
def test_sentencepiece_models_give_the_ids_of_sentencepiece(sentencepiece_pair, words):
    ours, reference = sentencepiece_pair
    assert ours.encode_prompt("the") == reference.encode("the")
    assert ours.encode(["".join(words)])[0] == reference.encode("".join(words))


def test_sentencepiece_beside_int32_files_is_found_and_keeps_the_space_before_a_sample():
    shutil.copy(SAMPLES / "model_args/tokenizer.model", ".")
    ids = sentencepiece.SentencePieceProcessor("tokenizer.model").encode(prose(40))
    for name in ("dataset.bin", "valid.bin"):
        np.array(ids, "<i4").tofile(name)
    train(".", vocab_size=None, max_steps=1, sample_every=1)
    tokenizer = open_model("out").tokenizer
    assert tokenizer.decode(tokenizer.encode(["cat"])[0], continues=True) == " cat"


def test_hub_ids_online_and_offline():
    def ask(name, ok):
        return forked(command("sample.py", ckpt=name, prompt="the", json=1, max_new_tokens=3), ok=ok, env=env)

    hf_folder("hf", "llama")
    with mock_hub({"acme/open": "hf"}) as env:
        online = ask("acme/open", True).stdout
        assert "is gated" in ask("acme/gated", False).stderr
        assert "nor a model on the Hub" in ask("acme/typo", False).stderr
    assert ask("acme/open", True).stdout == online
    assert "is not cached and cannot be fetched" in ask("acme/other", False).stderr

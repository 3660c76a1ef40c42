"""nanoGPT's checkpoints and character vocabularies in."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import core
import cpt
import pretrain
import sft
from interop import nanogpt
from interop.tokenizer_files import load_tokenizer
from tests.helpers import (
    CPU,
    Payload,
    assert_same_logits,
    column,
    open_model,
    prose,
    read_log,
    sampled,
    small_tokenizer,
    train,
    write_jsonl,
)
from tools import evaluate, export

TEXT = prose(60) + "user assistant"
CHARS = sorted(set(TEXT))
META = Path("nano/data/chars/meta.pkl")


def ids_of(text):
    return [CHARS.index(char) for char in text]


def write_meta(path, chars=CHARS):
    stoi = {char: number for number, char in enumerate(chars)}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(pickle.dumps({"vocab_size": len(chars), "itos": dict(enumerate(chars)), "stoi": stoi}))


def write_nanogpt(bias=False, prefix="", vocab_size=None, **more_args):
    """A clone of nanoGPT after prepare.py and train.py, with random weights, which it returns."""
    torch.manual_seed(0)
    vocab_size, width = vocab_size or len(CHARS), 16
    shapes = {"wte": (vocab_size, width), "wpe": (64, width), "ln_f": (width,)}
    for layer in ("h.0", "h.1"):
        shapes |= {f"{layer}.ln_1": (width,), f"{layer}.ln_2": (width,)}
        shapes |= {f"{layer}.attn.c_attn": (3 * width, width), f"{layer}.attn.c_proj": (width, width)}
        shapes |= {f"{layer}.mlp.c_fc": (4 * width, width), f"{layer}.mlp.c_proj": (width, 4 * width)}
    weights = {f"{name}.weight": torch.randn(shape) / 3 + (len(shape) == 1) for name, shape in shapes.items()}
    if bias:
        weights |= {f"{name}.bias": torch.randn(shape[0]) / 3 for name, shape in shapes.items() if name[0] != "w"}
    state = {f"transformer.{name}": weight for name, weight in weights.items()}
    state |= {"lm_head.weight": weights["wte.weight"], "transformer.h.0.attn.bias": torch.ones(1, 1, 64, 64).tril()}
    model_args = {"n_layer": 2, "n_head": 2, "n_embd": width, "block_size": 64, "bias": bias, "vocab_size": vocab_size}
    saved = {
        "model": {prefix + name: weight for name, weight in state.items()},
        "model_args": model_args | {"dropout": 0.2} | more_args,
        "best_val_loss": torch.tensor(1.5),
        "config": {"dataset": "chars"},
    }
    Path("nano/out").mkdir(parents=True)
    torch.save(saved, "nano/out/ckpt.pt")
    write_meta(META)
    for name, part in (("train.bin", TEXT[:-257]), ("val.bin", TEXT[-257:])):
        np.array(ids_of(part), "<u2").tofile(META.with_name(name))
    return weights


def reference_logits(weights, ids):
    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights.get(f"{name}.bias"), 1e-5)

    x = weights["wte.weight"][ids] + weights["wpe.weight"][: ids.size(1)]
    for layer in ("h.0", "h.1"):
        qkv = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        q, k, v = qkv.unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + linear(attended, f"{layer}.attn.c_proj")
        x = x + linear(F.gelu(linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")), f"{layer}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


@pytest.mark.parametrize(("bias", "prefix"), [(False, "_orig_mod."), (True, "")])
def test_a_checkpoint_gives_the_reference_logits_and_text_here_and_in_transformers(bias, prefix, capsys):
    weights, ids = write_nanogpt(bias, prefix), torch.tensor([ids_of(TEXT[:64])])
    model = open_model("nano/out").model
    assert_same_logits(model(ids)[0], reference_logits(weights, ids))
    assert model.head is model.module.transformer.wte.weight

    text = "the café \n"
    (got,) = sampled(capsys, ckpt="nano/out/ckpt.pt", prompt=text, temperature=0, max_new_tokens=5)
    for _ in range(5):
        text += CHARS[reference_logits(weights, torch.tensor([ids_of(text)]))[0, -1].argmax()]
    assert got["prompt"] + got["text"] == text

    export.main(ckpt="nano/out", out="exported", dtype="f32")
    assert "no special token to pad with" in capsys.readouterr().err
    assert_same_logits(AutoModelForCausalLM.from_pretrained("exported")(ids).logits, reference_logits(weights, ids))
    tokenizer = AutoTokenizer.from_pretrained("exported")
    assert tokenizer(TEXT).input_ids == ids_of(TEXT)
    assert tokenizer.decode(ids_of(TEXT), skip_special_tokens=True) == TEXT
    exec(Path("exported/README.md").read_text().split("```")[1].removeprefix("python"), {})


def test_it_is_evaluated_and_trained_on_its_own_token_files(capsys):
    weights, ids = write_nanogpt(), torch.tensor(ids_of(TEXT[-257:]))
    expected = F.cross_entropy(reference_logits(weights, ids[:-1].view(4, 64)).flatten(0, 1), ids[1:]).item()
    evaluate.main(ckpt="nano/out", data=META.parent, device="cpu")
    assert f"{expected:.4f}" in capsys.readouterr().out
    pretrain.main(base="nano/out", data=META.parent, max_steps=3, lr=1e-2, global_tokens=256, sample_every=0, **CPU)
    assert column(read_log(), "val_loss")[-1] < expected
    shutil.rmtree("nano")
    assert sampled(capsys, prompt="the", max_new_tokens=1)[0]["prompt_ids"] == ids_of("the")


def test_a_new_model_takes_the_characters_beside_its_token_files(capsys):
    write_nanogpt()
    train(META.parent, max_steps=1)
    assert sampled(capsys, prompt="the", max_new_tokens=1)[0]["prompt_ids"] == ids_of("the")
    shutil.copytree(META.parent, "nano/data/other")
    write_meta("nano/data/other/meta.pkl", CHARS[::-1])
    with pytest.raises(core.UserError, match="different tokenizers"):
        train("nano/data", out="mixed")


def test_a_meta_with_no_characters_stops_no_run_and_a_run_begun_without_them_resumes(capsys):
    write_nanogpt()
    META.write_bytes(pickle.dumps({"vocab_size": 64, "encoder": Payload()}))
    train(META.parent, max_steps=1)
    assert "meta.pkl is left unread" in capsys.readouterr().err and not Path("ran").exists()
    write_meta(META)
    assert column(train(META.parent, max_steps=2), "iter")[-1] == 2


@pytest.mark.soak
def test_it_is_tuned_on_text_and_on_chats_which_bring_a_stop_token():
    write_nanogpt()
    flags = CPU | {"base": "nano/out", "max_steps": 1, "global_tokens": 64}
    cpt.main(data=write_jsonl("texts.jsonl", [{"text": text} for text in TEXT.split("\n\n")]), **flags)
    pairs = write_jsonl("pairs.jsonl", [{"prompt": "the " * n, "response": "a cat"} for n in range(1, 6)])
    with pytest.raises(core.UserError, match=r"no EOS.*--format=chat"):
        sft.main(data=pairs, **flags)
    sft.main(data=pairs, format="chat", **flags)
    assert open_model("out/sft").tokenizer.stop_ids == [len(CHARS) + 1]


def test_an_unknown_character_is_never_dropped():
    write_meta("meta.pkl")
    with pytest.raises(Exception, match="not trained on"):
        load_tokenizer("meta.pkl").backend.encode("the Z")


def test_an_unknown_character_is_named(capsys):
    write_nanogpt()
    Path("other.txt").write_text(TEXT * 3 + "Z", encoding="utf-8")
    for use in (
        lambda: sampled(capsys, ckpt="nano/out", prompt="the Z"),
        lambda: sampled(capsys, ckpt="nano/out", prompt="the Z", chat=True),
        lambda: evaluate.main(ckpt="nano/out", data="other.txt", device="cpu"),
        lambda: pretrain.main(base="nano/out", data="other.txt", max_steps=1, **CPU),
    ):
        with pytest.raises(core.UserError, match="take out 'Z'"):
            use()


def test_a_vocabulary_needs_no_latin_letter(capsys):
    write_nanogpt()
    write_meta(META, [chr(0x905 + n) for n in range(len(CHARS))])
    export.main(ckpt="nano/out", out="exported")
    assert sampled(capsys, ckpt="exported", prompt="आ", max_new_tokens=2)[0]["prompt_ids"] == [1]


def test_where_the_vocabulary_is_looked_for(capsys):
    write_nanogpt()
    os.renames("nano/out", "elsewhere/out")
    with pytest.raises(core.UserError, match="--tokenizer"):
        sampled(capsys, ckpt="elsewhere/out", prompt="the")
    assert f"no {Path('data/chars/meta.pkl')}" in capsys.readouterr().err
    assert open_model("elsewhere/out", tokenizer=str(META.parent)).tokenizer.encode(["the"]) == [ids_of("the")]
    for shift, place in enumerate(["data/chars/meta.pkl", "elsewhere/data/chars/meta.pkl", "elsewhere/out/meta.pkl"]):
        write_meta(place, CHARS[shift:] + CHARS[:shift])
        assert open_model("elsewhere/out").tokenizer.decode([0]) == CHARS[shift]
    write_meta("elsewhere/out/meta.pkl", CHARS[1:])
    with pytest.raises(core.UserError, match=f"{len(CHARS) - 1} characters"):
        open_model("elsewhere/out")


def test_a_vocabulary_of_50304_is_gpt2s_unless_another_is_given(monkeypatch, capsys):
    write_nanogpt(vocab_size=50304)
    META.unlink()
    stand_in = small_tokenizer(".")
    monkeypatch.setattr(nanogpt, "load_tokenizer", {"openai-community/gpt2": stand_in}.get)
    assert open_model("nano/out").tokenizer == stand_in
    assert "GPT-2's tokenizer" in capsys.readouterr().err
    write_meta("meta.pkl")
    assert open_model("nano/out", tokenizer="meta.pkl").tokenizer.size == len(CHARS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"stoi": Payload()}), "would run code"),
        (pickle.dumps({"stoi": Payload()}, protocol=0), "would run code"),
        (pickle.dumps({"stoi": {"a": 0}})[:-4], "not a plain pickle"),
        (pickle.dumps({"stoi": {"the": 0}}), "single characters"),
        (pickle.dumps({"stoi": {"a": 0, "b": 0}}), "each once"),
    ],
    ids=range(5),
)
def test_a_hostile_or_broken_meta_is_refused(content, message):
    write_nanogpt()
    META.write_bytes(content)
    with pytest.raises(core.UserError, match=message):
        open_model("nano/out")
    assert not Path("ran").exists()


def test_a_vocabulary_with_too_few_characters_is_refused():
    write_nanogpt()
    write_meta("meta.pkl", CHARS[1:])
    with pytest.raises(core.UserError, match=f"--tokenizer has {len(CHARS) - 1} characters"):
        open_model("nano/out", tokenizer="meta.pkl")


def test_a_fork_is_not_taken_for_nanogpt():
    write_nanogpt(use_relu=True)
    with pytest.raises(core.UserError, match="use_relu would be ignored"):
        open_model("nano/out")
    saved = torch.load("nano/out/ckpt.pt")
    del saved["model_args"]["use_relu"]
    saved["model"]["transformer.h.0.gate"] = torch.ones(1)
    torch.save(saved, "nano/out/fork.pt")
    with pytest.raises(core.UserError, match=r"Unexpected.*gate"):
        open_model("nano/out/fork.pt")

"""Other people's tokenizers, also SentencePiece's, and whether they fit their model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

import core
import pretrain
import sft
from interop.tokenizer_files import load_tokenizer
from tests.helpers import (
    CPU,
    SCRIPTS,
    assert_same_logits,
    edit_json,
    hf_folder,
    open_model,
    prose,
    sampled,
    small_tokenizer,
    train,
    write_jsonl,
)
from tests.interop.helpers import OLDER, SAMPLES
from tools import evaluate, export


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
    train(".", vocab_size=None, max_steps=1, sample_every=1, allow_overlap=True)
    tokenizer = open_model("out").tokenizer
    assert tokenizer.decode(tokenizer.encode(["cat"])[0], continues=True) == " cat"

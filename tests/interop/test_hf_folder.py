"""An exported Hugging Face folder computes the same in transformers."""

import json
import resource
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import core
from interop.export.hf_folder import write_hf_folder
from interop.tokenizer_files import load_tokenizer
from loaders.encode.bpe import train_bpe
from tests.helpers import (
    BYTES,
    SCRIPTS,
    assert_same_logits,
    edit_json,
    hf_folder,
    lively_model,
    open_model,
    sampled,
    some_ids,
    train,
)
from tests.interop.helpers import LLAMA3, OLDER, SAMPLES, assert_reference_logits
from tools import export


def exported(ckpt, **flags):
    export.main(ckpt=ckpt, out="exported", dtype="float32", **flags)
    return AutoModelForCausalLM.from_pretrained("exported"), AutoTokenizer.from_pretrained("exported")


@pytest.mark.parametrize("name", OLDER)
def test_older_formats_give_their_reference_outputs_in_transformers(name):
    model, tokenizer = exported(SAMPLES / name)
    assert_reference_logits(model, name)
    expected = json.loads((SAMPLES / name).with_name("expected.json").read_text())
    assert tokenizer(expected["prompt"]).input_ids == expected["prompt_ids"]


@pytest.mark.parametrize("shape", [{}, {"qk_norm": False, "tie_embeddings": True, "rope_theta": 99}])
def test_a_pretrained_model_gives_the_same_ids_and_text_in_transformers(text, shape, capsys):
    # The prompt must fit the context, which only sample.py would cut it to.
    train(text, max_steps=30, seq_len=32, vocab_size=1000, **shape)  # more rows than the text has tokens for
    model, tokenizer = exported("out")
    (ours,) = sampled(capsys, prompt=f"the 123 {SCRIPTS}"[:14], temperature=0, max_new_tokens=3)
    ids = model.generate(**tokenizer(ours["prompt"], return_tensors="pt"), max_new_tokens=3)[0].tolist()
    assert ids == ours["prompt_ids"] + ours["ids"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == ours["prompt"] + ours["text"]
    assert tokenizer(SCRIPTS).input_ids == open_model("out").tokenizer.encode_prompt(SCRIPTS)
    assert model.config.vocab_size == len(tokenizer) < open_model("out").model.vocab_size


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 300.0}}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 5, "rope_theta": 300.0}),
        ("gpt2", {"vocab_size": 304}),
        ("sn38-nanochrono", {}),
    ],
)
def test_an_imported_model_goes_back_as_it_came_with_4x_keys(family, options):
    reference, ids = hf_folder("hf", family, **options), some_ids(2, 40)
    edit_json("hf/tokenizer_config.json", bos_token="<|im_start|>", add_bos_token=True)
    model, tokenizer = exported("hf")
    assert type(model) is type(reference)
    assert_same_logits(model(ids).logits, reference(ids).logits)
    assert tokenizer("the cat").input_ids == open_model("hf").tokenizer.encode_prompt("the cat")
    assert tokenizer("the cat").input_ids.count(1) == 1
    assert not {"rope_parameters", "dtype"} & json.loads(Path("exported/config.json").read_text()).keys()
    suppressed = json.loads(Path("exported/generation_config.json").read_text()).get("suppress_tokens", [])
    assert suppressed == list(range(300, reference.config.vocab_size))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_bfloat16_is_the_default_and_the_live_weights_are_not_rounded(family):
    reference, ids = hf_folder("hf", family), some_ids(1, 9)
    model, tokenizer, *_ = open_model("hf")
    write_hf_folder(model, tokenizer, Path("exported"))
    assert {tensor.dtype for tensor in load_file("exported/model.safetensors").values()} == {torch.bfloat16}
    assert_same_logits(model(ids)[0], reference(ids).logits)


# Not Qwen2: transformers 5 forces Qwen's own rule on it, and we write a Qwen2 only where one came in with that rule.
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_transformers_keeps_our_splitting_rule_whatever_the_architecture(family):
    hf_folder("hf", family)
    Path("hf/tokenizer.json").write_text(train_bpe([" किताबें" * 9], 300), encoding="utf-8")
    assert len(exported("hf")[1](" किताबें").input_ids) == 1


def test_a_failed_export_leaves_the_earlier_one_and_no_temporary_files():
    hf_folder("hf", "llama")
    export.main(ckpt="hf", out="exported")
    before, limits = Path("exported/model.safetensors").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(core.UserError, match="cannot write"):
            export.main(ckpt="hf", out="exported", dtype="float32")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("exported/model.safetensors").read_bytes() == before
    assert sorted(path.name for path in Path().iterdir()) == ["exported", "hf"]


def test_a_weight_that_no_stock_model_has_is_never_left_out():
    model = lively_model(vocab_size=259)
    model.layers[0].gate = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(core.UserError, match=r"no stock model has the weight layers\.0\.gate"):
        write_hf_folder(model, BYTES, Path("folder"))


def test_padded_batches_generate_as_single_prompts_do_and_the_pad_is_forgotten_on_loading():
    hf_folder("hf", "llama")
    export.main(ckpt="hf", out="exported", dtype="f32")
    model, tokenizer = AutoModelForCausalLM.from_pretrained("exported"), AutoTokenizer.from_pretrained("exported")
    before = open_model("hf").tokenizer
    assert tokenizer.get_vocab() == before.backend.get_vocab()

    def continued(*prompts):
        inputs = tokenizer(list(prompts), padding=True, return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=4)[:, -4:].tolist()

    assert continued("the", "a dog sat on the") == continued("the") + continued("a dog sat on the")
    assert model.config.pad_token_id is None  # or the embedding of EOS would get no gradient
    tokenizer.save_pretrained("resaved")
    for after in (open_model("exported").tokenizer, load_tokenizer("resaved")):
        assert (after.pad_id, after.stop_ids) == (None, before.stop_ids)

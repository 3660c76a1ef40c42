"""A model's embeddings grow with the tokens that are added."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

import sft
from interop.export import hf_architecture
from interop.vocabulary import resize_embeddings, resize_embeddings_for_chatml, vocabulary_weights
from loaders.encode.formats import with_format
from tests.helpers import CPU, assert_same_logits, hf_folder, load, open_model, sampled, some_ids, write_jsonl
from tests.interop.helpers import CONFIGS, SHORT, chats, make_base, read
from tests.loaders.helpers import pairs
from tools import export


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_new_tokens_get_sensible_rows_and_survive_saving(family, capsys):
    hf_folder("hf", family)
    Path("hf/tokenizer.json").write_text(
        Path("hf/tokenizer.json").read_text("utf-8").replace("<|im_", "<|other_"), "utf-8"
    )
    model, old, *_ = open_model("hf")
    ids = torch.tensor([[5, 6, 7]])
    before = model(ids)[0]
    resize_embeddings_for_chatml(model, old, with_format(old, "chat"))
    expected = torch.cat([before, before.mean(-1, keepdim=True), before[..., :1]], -1)
    torch.testing.assert_close(model(ids)[0], expected, atol=1e-4, rtol=0)

    sft.main(base="hf", data=write_jsonl("a.jsonl", pairs(20)), format="chat", max_steps=1, **CPU)
    assert load("out/sft/best.pt")["tokenizer"]["extra_stop_ids"] == (301,)
    for ckpt in ("out/sft", "out/sft/latest"):
        assert sampled(capsys, ckpt=ckpt, prompt="a", max_new_tokens=1)[0]["prompt_ids"][0] == 300
    assert (
        sampled(capsys, ckpt="out/sft", prompt="a", raw=True, max_new_tokens=1)[0]["prompt_ids"] == old.encode(["a"])[0]
    )


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


def load_as_named(folder):
    (name,) = read(f"{folder}/config.json")["architectures"]
    model, found = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(found.values()), found
    return model


@pytest.mark.parametrize(
    ("family", "has_processor", "exported_as"),
    [
        ("gemma3", True, "Gemma3ForConditionalGeneration"),
        ("gemma3", False, "Gemma3ForCausalLM"),
        ("gemma3n_text", False, "Gemma3nForCausalLM"),
        ("gemma4", True, "Gemma4ForConditionalGeneration"),
        ("qwen3_5", True, "Qwen3_5ForCausalLM"),
        soak("gemma4", False, "Gemma4ForCausalLM"),
        soak("gemma4_text", False, "Gemma4ForCausalLM"),
        soak("mistral3", True, "Mistral3ForConditionalGeneration"),
        soak("mistral3", False, "MistralForCausalLM"),
        soak("lfm2", False, "Lfm2ForCausalLM"),
    ],
)
def test_a_base_that_gained_chatml_tokens_exports_as_the_class_that_it_names(
    family, has_processor, exported_as, capsys
):
    hf_architecture._warn_once.cache_clear()
    base, ids = make_base(family, has_processor), some_ids(1, 12)
    sft.main(data=chats(), format="chat", lr=1e-12, **SHORT)  # so the base's logits stay
    shutil.rmtree("hf")
    tuned = open_model("out/best.pt").model
    assert_same_logits(tuned(ids)[0][..., :300], base(input_ids=ids).logits)

    export.main(ckpt="out/best.pt", out="model", dtype="f32")
    exported, ids = load_as_named("model"), torch.cat([ids, torch.tensor([[300, 5, 301]])], 1)
    assert type(exported).__name__ == type(load_as_named("out/latest")).__name__ == exported_as
    assert_same_logits(exported(input_ids=ids).logits, tuned(ids)[0])
    assert Path("model/preprocessor_config.json").exists() == ("Conditional" in exported_as)
    assert not getattr(exported.config, "mtp_num_hidden_layers", 0)
    has_lost_vision = "text_config" in CONFIGS[family] and "CausalLM" in exported_as
    assert capsys.readouterr().err.count("reads only text") == has_lost_vision


def test_only_tables_of_tokens_grow():
    make_base("gemma4")  # its table of positions is as long as the vocabulary
    model = open_model("hf").model
    resize_embeddings(model, 302)
    lengths = {name.split(".")[-2]: len(weight) for name, weight in vocabulary_weights(model).items()}
    assert lengths == {"embed_tokens": 302, "embed_tokens_per_layer": 302}


def test_a_checkpoint_that_states_its_grown_vocabulary_outside_text_config_loads():
    make_base("gemma3")
    sft.main(data=chats(), format="chat", export_hf=False, **SHORT)
    saved = load("out/best.pt")
    del saved["config"]["base_files"]
    saved["config"]["hf_config"]["vocab_size"], saved["config"]["hf_config"]["text_config"]["vocab_size"] = 302, 300
    torch.save(saved, "released.pt")
    assert_same_logits(*(open_model(name).model(some_ids(1, 8))[0] for name in ("released.pt", "out/best.pt")))

"""The files of its base that an export carries."""

import shutil
from pathlib import Path

import pytest
import transformers
from sentencepiece import SentencePieceTrainer
from tokenizers import Tokenizer

import cpt
import sft
from loaders.encode.prelude import completed_template
from tests.helpers import edit_json, hf_folder, open_model, prose, small_tokenizer
from tests.interop.helpers import SHORT, chats, make_base, read
from tools import export


def gemma_tokenizer():
    """Replaces the base's tokenizer with files like Gemma's."""
    options = {"model_type": "bpe", "byte_fallback": True, "add_dummy_prefix": False, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "vocab_size": 300}
    options |= {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"}
    lines, symbols = iter(prose(100).split("\n\n")), ["<mask>", "<image>"]
    SentencePieceTrainer.train(sentence_iterator=lines, model_prefix="hf/tokenizer", control_symbols=symbols, **options)
    Path("hf/tokenizer.json").unlink()
    named = {"extra_special_tokens": {"image_token": "<image>"}, "add_bos_token": True}
    transformers.GemmaTokenizer.from_pretrained("hf", **named).save_pretrained("hf")
    edit_json("hf/tokenizer_config.json", processor_class="Gemma3Processor")


def test_an_export_carries_the_bases_files_and_its_tokenizers_class():
    make_base("gemma3")
    gemma_tokenizer()
    kept = {name: Path("hf", name).read_bytes() for name in ("tokenizer.model", "preprocessor_config.json")}
    sft.main(data=chats(), format="chat", **SHORT)
    shutil.rmtree("hf")
    for _ in range(2):  # the second replaces the first
        export.main(ckpt="out", out="model")
    ours, text = open_model("out").tokenizer, "<|im_start|>user\nthe  cat <image> 😀<|im_end|>"
    for folder in ("model", "out/latest"):
        assert {name: Path(folder, name).read_bytes() for name in kept} == kept
        config, theirs = read(f"{folder}/tokenizer_config.json"), transformers.AutoTokenizer.from_pretrained(folder)
        assert (config["tokenizer_class"], config["processor_class"]) == ("GemmaTokenizer", "Gemma3Processor")
        assert config["added_tokens_decoder"]["301"]["content"] == "<|im_end|>"
        assert Path(folder, "chat_template.jinja").read_text() == completed_template(ours)
        assert (theirs.image_token, len(theirs)) == ("<image>", 302)
        assert theirs(text).input_ids == Tokenizer.from_str(ours.definition).encode(text).ids


def test_the_bases_tokenizer_files_are_left_out_where_they_would_give_other_ids():
    make_base("gemma3")
    gemma_tokenizer()
    small_tokenizer("hf")
    export.main(ckpt="hf", out="model")
    assert not Path("model/tokenizer.model").exists()
    assert read("model/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


@pytest.mark.parametrize(("family", "limit"), [("gpt2", None), ("sn38-nanochrono", 100)])
def test_only_an_sn38_model_has_sn38s_generation_settings(family, limit, text):
    hf_folder("hf", family)
    cpt.main(data=text, val_docs=2, **SHORT)
    generation = transformers.GenerationConfig.from_pretrained("out/latest")
    assert (generation.max_new_tokens, generation.repetition_penalty) == (limit, limit and 1.1)

"""Multimodal models, those with a table for each layer, and those that carry state from token to token."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from sentencepiece import SentencePieceTrainer
from tokenizers import Tokenizer

import core
import cpt
import sft
from interop import adapted_export
from interop.vocabulary import grow_vocabulary, vocabulary_weights
from tests.helpers import (
    CPU,
    ListedRows,
    assert_same_logits,
    column,
    edit_json,
    enliven,
    hf_folder,
    load,
    open_model,
    prose,
    read_log,
    run_settings,
    small_tokenizer,
    some_ids,
    write_jsonl,
)
from tests.processes import Job, scalar_kernels
from tools import export

TEXT = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
GEMMA = TEXT | {"head_dim": 8, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
PER_LAYER = GEMMA | {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 4, "num_kv_shared_layers": 0}
QWEN = TEXT | {
    "head_dim": 24,
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [1, 1, 1]},
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "mtp_num_hidden_layers": 1,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
CONFIGS = {
    "gemma3": {"text_config": GEMMA, "vision_config": VISION | {"image_size": 8}, "mm_tokens_per_image": 4},
    "gemma3n_text": PER_LAYER | {"vocab_size_per_layer_input": 290, "activation_sparsity_pattern": [0.0, 0.0]},
    "gemma4": {"text_config": PER_LAYER, "vision_config": VISION | {"position_embedding_size": 300}},
    "gemma4_text": PER_LAYER,
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral"},
        "vision_config": VISION,
        "tie_word_embeddings": False,
    },
    "qwen3_5": {"text_config": QWEN, "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2}},
    "qwen3_5_text": QWEN,
    "lfm2": TEXT | {"layer_types": ["conv", "full_attention"]},
}
SHORT = CPU | {"base": "hf", "out": "out", "seq_len": 96, "global_tokens": 192, "max_steps": 1, "sample_every": 0}


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


def make_base(family, has_processor=True):
    """Saves a tiny random model as hf/, and returns it."""
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(CONFIGS[family])))
    is_multimodal = "text_config" in CONFIGS[family]
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    model = enliven(auto.from_config(config))
    model.save_pretrained("hf")
    Path("hf/tokenizer.json").write_text(small_tokenizer("hf").definition.replace("<|im_", "<|other_"))  # no ChatML
    if is_multimodal and has_processor:
        edit_json("hf/preprocessor_config.json", size={"height": 8, "width": 8})
    return model


def chats():
    """Short enough for several to share a row."""
    pairs = (prose(1, seed).split()[:2] for seed in range(60))
    return write_jsonl("chats.jsonl", [{"prompt": prompt, "response": response} for prompt, response in pairs])


def read(path):
    return json.loads(Path(path).read_text())


def load_as_named(folder):
    (name,) = read(f"{folder}/config.json")["architectures"]
    model, found = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(found.values()), found
    return model


# Added tokens and exports ---------------------------------------------------------------------------------------------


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
def test_a_base_that_took_up_chatml_exports_as_the_class_that_it_names(family, has_processor, exported_as, capsys):
    adapted_export._warn_once.cache_clear()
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
    grow_vocabulary(model, 302)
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
        assert Path(folder, "chat_template.jinja").read_text() == ours.chat_template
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


# One document to a row ------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_recurrent_models_step_is_that_of_each_document_alone(family, capsys):
    reference, ids = make_base(family), some_ids(2, 97)
    layout, losses = [[90, 3, 1, 1, 1], [2, 1, 40, 7, 44, 1, 1]], []
    for row, lengths in zip(ids, layout, strict=True):
        for inputs, targets in zip(row[:-1].split(lengths), row[1:].split(lengths), strict=True):
            losses.append(F.cross_entropy(reference(inputs[None]).logits[0], targets, reduction="sum") / 192)
    sum(losses).backward()

    model = open_model("hf").model.for_training(96, packed=True)
    assert "each document runs in its own row" in capsys.readouterr().out
    positions = [np.concatenate([np.arange(length) for length in lengths]) for lengths in layout]
    rows = ListedRows(map(core.Row, ids[:, :-1].numpy(), ids[:, 1:].numpy(), positions))
    settings = run_settings(seq_len=96, global_tokens=192, grad_clip=0, activation_checkpointing=True, log_every=1)
    got, shapes = {}, []
    model.network.get_input_embeddings().register_forward_hook(lambda _, given, __: shapes.append(given[0].shape))
    with core.Run(model, None, rows, settings) as training:
        training.optimizer.step = lambda *_, **__: got.update({n: w.grad for n, w in model.network.named_parameters()})
        for _ in training:
            training.train_step()
    torch.testing.assert_close(got, {n: w.grad for n, w in reference.named_parameters()}, atol=1e-5, rtol=1e-4)
    assert column(read_log(), "train_loss") == pytest.approx([sum(losses).item()], abs=1e-4)
    assert [length for _, length in shapes] == [90, 44, 7]


def uneven_run(**flags):
    """Settings for documents so unlike in length that rows need different numbers of calls."""
    sizes = np.random.default_rng(0).choice([3, 8, 20, 300], 200, p=[0.4, 0.3, 0.25, 0.05])
    data = write_jsonl("texts.jsonl", [{"text": prose(9, seed)[:size]} for seed, size in enumerate(sizes)])
    batches = {"seq_len": 128, "global_tokens": 512, "batch_size": 1, "max_steps": 6}
    return SHORT | batches | {"data": data, "lr": 1e-3, "log_every": 1} | flags


@pytest.mark.soak
@pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])
@pytest.mark.parametrize(
    ("ranks", "lora_rank", "way"), [(2, 0, {}), (2, 2, {}), (2, 0, {"shard": True}), (1, 0, {"compile": True})]
)
def test_a_recurrent_model_trains_alike_on_two_ranks_sharded_and_compiled(family, ranks, lora_rank, way):
    make_base(family)
    cpt.main(**uneven_run(lora_rank=lora_rank))
    flags = uneven_run(lora_rank=lora_rank, out="other", activation_checkpointing=True, **way)
    assert "compile failed" not in Job("cpt", ranks, scalar_kernels, **flags).wait()
    for name in ("train_loss", "grad_norm", "val_loss"):
        assert column(read_log("other"), name) == pytest.approx(column(read_log(), name), rel=1e-4)

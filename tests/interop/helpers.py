"""Test data and helpers for the subjects in this folder."""

import json
from pathlib import Path

import numpy as np
import torch

from tests.helpers import (
    CPU,
    ROOT,
    assert_same_logits,
    edit_json,
    enliven,
    open_model,
    prose,
    small_tokenizer,
    write_jsonl,
)

SAMPLES = ROOT / "tests/checkpoints"
OLDER = ["fused_qkv/model_best.pt", "model_args/final_model.pt", "gqa_tied/best.pt"]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}

LORA = CPU | {"base": "hf", "data": "a.jsonl", "out": "out", "seq_len": 64, "global_tokens": 128, "lora_rank": 2}
LORA |= {"lr": 0.01, "max_steps": 4, "schedule": "constant", "warmup_steps": 0}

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


def assert_reference_logits(model, name):
    expected = np.load(SAMPLES / Path(name).parent / "expected.npz")
    assert_same_logits(model(torch.from_numpy(expected["input_ids"]))[0], torch.from_numpy(expected["logits"]))


def without_chatml_tokens():
    path = Path("hf/tokenizer.json")
    path.write_text(path.read_text("utf-8").replace("<|im_", "<|unused_"), "utf-8")


def logits_of(name, ids):
    return open_model(name).model(ids)[0]


def make_base(family, has_processor=True):
    """Saves a tiny random model as hf/, and returns it."""
    import transformers  # `make test-oldest` imports this file without it.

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


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def local_paths_in(folder):
    """The files that name the test's own folder."""
    return [name for name, content in files_in(folder).items() if Path.cwd().name.encode() in content]


def read(path):
    return json.loads(Path(path).read_text())

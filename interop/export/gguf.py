"""Writes our model, and so any that loads into it, as one GGUF file for llama.cpp and Ollama."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import core
from core import UserError
from interop.export import unrecorded
from interop.export.gguf_vocabulary import add_gguf_vocabulary
from interop.llama_family import stock_weights, to_hf_config
from runtime.console import needs
from runtime.files import file_sha256, write_atomically

_SEAL_KEY = "stockpot.digest"  # Of all that follows it, so that a file which was edited or quantised since is known
_SEAL_SIZE = 64


def write_gguf(
    model: core.LanguageModel, tokenizer: core.Tokenizer, templates: Mapping[str, str], path: Path, dtype: str
) -> None:
    """`dtype` is f32, f16, bf16 or q8_0. Writes the file atomically, and replaces only an earlier export."""
    with needs("GGUF", "install the gguf extra (pip install gguf)"):
        import gguf
    if not isinstance(model, core.Transformer):
        raise UserError(
            "only a plain Llama, Mistral, Qwen2 or Qwen3 goes into GGUF here: export a Hugging Face folder, and give "
            "it to llama.cpp's convert_hf_to_gguf.py."
        )
    path = path.resolve()
    is_unsealed = path.is_file() and unrecorded.GGUF_MARK.encode() in _first_bytes(path)
    if path.exists() and not (is_unsealed or _is_as_sealed(path)):
        raise _other_file_error(path)
    config = model.config
    family = to_hf_config(model.config)["model_type"]
    if config.rope_scaling and family != "llama":
        raise UserError(f"llama.cpp has Llama 3's RoPE scaling only for a llama, not a {family}: export a folder.")

    writer = gguf.GGUFWriter(None, family)
    writer.add_string(_SEAL_KEY, "0" * _SEAL_SIZE)
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config, tokenizer.size)
    add_gguf_vocabulary(writer, tokenizer)
    writer.add_chat_template([{"name": name, "template": template} for name, template in templates.items()])
    for name, weight in _gguf_tensors(model, tokenizer.size, family):
        # Norms and biases stay exact. Q8_0 takes rows in blocks of 32, so other rows are left in 16 bits.
        stored = dtype
        if weight.ndim == 1:
            stored = "f32"
        elif dtype == "q8_0" and weight.size(1) % 32:
            stored = "f16"
        if stored == "f16" and weight.half().isinf().any():
            raise UserError(f"{name} is too large for f16: export with another --dtype.")
        kind = gguf.GGMLQuantizationType[stored.upper()]
        writer.add_tensor(name, gguf.quantize(weight.contiguous().numpy(), kind), raw_dtype=kind)
    with write_atomically(path) as file:
        try:
            writer.write_header_to_file(Path(file.name))
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        start, _ = _find_seal(Path(file.name))
        file.seek(start)
        file.write(file_sha256(Path(file.name), start + _SEAL_SIZE).encode())
        if is_unsealed and not unrecorded.is_same_gguf_but_for_weights(path, Path(file.name)):
            raise _other_file_error(path)


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


def _find_seal(path: Path) -> tuple[int, bytes]:
    """Its place and its value, which is empty if there is none. It is among the first values of the file."""
    before, key, after = _first_bytes(path).partition(_SEAL_KEY.encode())
    type_and_length = 12
    return len(before + key) + type_and_length, after[type_and_length:][:_SEAL_SIZE]


def _is_as_sealed(path: Path) -> bool:
    if not path.is_file():
        return False
    start, seal = _find_seal(path)
    return bool(seal) and seal == file_sha256(path, start + _SEAL_SIZE).encode()


def _other_file_error(path: Path) -> UserError:
    cause = "is not an export of ours that is known to be unedited"
    return UserError(f"{path} {cause}, and stays as it is: delete it, or give another --out.")


def _add_shape(writer: Any, config: core.ModelConfig, n_ids: int) -> None:
    import gguf

    writer.add_vocab_size(n_ids)
    writer.add_context_length(config.seq_len)
    writer.add_block_count(config.n_layer)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.d_ff)
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(config.n_kv_head)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    if config.yarn:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(config.yarn[0])
        writer.add_rope_scaling_orig_ctx_len(config.yarn[1])


def _gguf_tensors(model: core.Transformer, n_ids: int, family: str) -> Iterator[tuple[str, Tensor]]:
    import gguf

    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.n_layer)
    for name, weight in stock_weights(model, n_ids, torch.float32).items():
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp's RoPE rotates pairs (2i, 2i + 1): (heads, 2, head_dim / 2, C) -> (heads, head_dim / 2, 2, C)
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        yield names.get_name(name, try_suffixes=(".weight", ".bias")) or name, weight
    if config.rope_scaling:  # the factor by which each RoPE frequency is divided
        yield (
            "rope_freqs.weight",
            core.rope_frequencies(replace(config, rope_scaling=None)) / core.rope_frequencies(config),
        )

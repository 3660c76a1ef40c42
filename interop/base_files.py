"""The files beside a base's weights that vLLM and llama.cpp's converter read. Checkpoints carry them to the export."""

from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from io import BytesIO
from json import dumps, loads
from pathlib import Path
from typing import Any

import core
from runtime.files import parsing
from runtime.tokenizer import tokenizers_library

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_BASE_FILES = (*PROCESSOR_FILES, "tokenizer.model", "tokenizer_config.json")
_STANDARD_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
_AWKWARD_TEXT = "  It's I'LL 1234567, cafe\u0301 ﬁ किताबें 你好 😀\r\n\n\tx  =  y \n"


def read_base_files(folder: Path) -> dict[str, str]:
    """Each file's content in base64, as a checkpoint holds plain values."""
    paths = (folder / name for name in _BASE_FILES)
    return {path.name: b64encode(path.read_bytes()).decode() for path in paths if path.is_file()}


def write_base_files(files: Mapping[str, str], tokenizer: core.Tokenizer, folder: Path) -> None:
    """Adds to a finished export those of the base's files, and of its tokenizer's settings, that still hold."""
    with parsing("a file that the checkpoint keeps from its base"):
        contents = {name: b64decode(files[name]) for name in _BASE_FILES if name in files}
        base_config = loads(contents.pop("tokenizer_config.json", b"{}"))
        named_tokens = _named_tokens(base_config, tokenizer)
    path = folder / "tokenizer_config.json"
    config = named_tokens | loads(path.read_bytes())
    if _has_same_pieces(contents.get("tokenizer.model", b""), tokenizer):
        # The converter takes the pieces from tokenizer.model, and later tokens, such as ChatML's, from here alone.
        added = sorted(tokenizer.backend.get_added_tokens_decoder().items())
        config["added_tokens_decoder"] = {number: token.__getstate__() for number, token in added}
    else:
        contents.pop("tokenizer.model", None)
    if contents.keys() & PROCESSOR_FILES:
        config |= {key: base_config[key] for key in ("processor_class",) if key in base_config}
        if isinstance(config.get("chat_template"), str):  # a processor does not look in tokenizer_config.json
            contents["chat_template.jinja"] = config["chat_template"].encode()
    for name, content in contents.items():
        (folder / name).write_bytes(content)

    base_class = base_config.get("tokenizer_class")
    if base_class not in (None, config["tokenizer_class"], "TokenizersBackend"):  # transformers 4 lacks that one
        # A class may rebuild the tokenizer by rules of its own, and in transformers 4 adds BOS by these keys.
        own = {"tokenizer_class": base_class, "add_bos_token": bool(tokenizer.start_ids), "add_eos_token": False}
        path.write_text(dumps(config | own), encoding="utf-8")
        config |= own if _auto_tokenizer_agrees(folder) else {}
    path.write_text(dumps(config, indent=2) + "\n", encoding="utf-8")


def _named_tokens(base_config: Mapping[str, Any], tokenizer: core.Tokenizer) -> dict[str, Any]:
    """Such as the `image_token` that a processor asks for. One that the tokenizer lacks would be given a new id."""
    extra = base_config.get("extra_special_tokens")
    added = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()]
    named = {}
    for role, token in {**base_config, **(extra if isinstance(extra, dict) else {})}.items():
        text = token.get("content") if isinstance(token, dict) else token
        if role.endswith("_token") and role not in tokenizer.role_tokens and text in added:
            named[role] = text
    unusual = {role: text for role, text in named.items() if role not in _STANDARD_ROLES}
    return named | ({"extra_special_tokens": unusual} if unusual else {})  # where transformers 4 looks for those


def _has_same_pieces(sentencepiece_model: bytes, tokenizer: core.Tokenizer) -> bool:
    """Whether it gives each token the tokenizer's id. Added tokens may follow its pieces, or rename some."""
    pieces = dict(enumerate(_read_pieces(sentencepiece_model)))
    added = tokenizer.backend.get_added_tokens_decoder()
    if not 0 < len(pieces) <= tokenizer.size:
        return False
    vocabulary = tokenizer.backend.get_vocab().items()
    return all(number in added or pieces.get(number) == token.encode() for token, number in vocabulary)


def _read_pieces(sentencepiece_model: bytes) -> Iterator[bytes]:
    """Needs no sentencepiece, which few have installed: the pieces are protobuf field 1, and their text its field 1."""

    def field_1(stream: BytesIO) -> bytes:
        if stream.read(1) != b"\n":  # the tag
            return b""
        size = 0
        for shift in range(0, 35, 7):  # a varint
            byte = int.from_bytes(stream.read(1), "little")
            size |= (byte & 127) << shift
            if byte < 128:
                break
        return stream.read(size)

    stream = BytesIO(sentencepiece_model)
    while piece := field_1(stream):
        yield field_1(BytesIO(piece))


def _auto_tokenizer_agrees(folder: Path) -> bool:
    """Whether AutoTokenizer treats text as the folder's tokenizer.json does, which is how training did."""
    from transformers import AutoTokenizer

    ours = tokenizers_library().Tokenizer.from_file(str(folder / "tokenizer.json"))
    size = ours.get_vocab_size()
    added = list(ours.get_added_tokens_decoder().values())
    # Text made of the vocabulary's own tokens is in every script that it has merges for.
    texts = ["word", _AWKWARD_TEXT, ours.decode(list(range(0, size, 1 + size // 5000)))]
    texts += [f"{token.content}word {token.content} word" for token in added[:2] + added[-2:]]
    expected = [ours.encode(text).ids for text in texts]
    try:
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return (
            theirs.get_vocab() == ours.get_vocab()
            and theirs(texts).input_ids == expected
            and theirs.batch_decode(expected) == ours.decode_batch(expected, skip_special_tokens=False)
        )
    except Exception:  # a class may refuse these files in any way it likes
        return False

"""Converts the character vocabulary in nanoGPT's meta.pkl to a tokenizer, and runs nothing that the pickle names."""

import pickle
from pathlib import Path
from typing import NoReturn

import core
from core import UserError
from runtime.console import first_line
from runtime.tokenizer import tokenizers_library

# Named as the unknown token, and in no vocabulary. So tokenizers raises an error that quotes it, where it would
# otherwise drop a character that it does not know.
_NO_UNKNOWN_TOKEN = "for a character that the model was not trained on"


class _PlainUnpickler(pickle.Unpickler):
    """Numbers, strings and containers need no lookup, and a pickle can call only what it has looked up."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"loading it would run code, {module}.{name}")


def convert_characters(path: Path) -> core.Tokenizer:
    """One token for each character, and no BOS or EOS."""
    remedy = "give nanoGPT's own meta.pkl, or a tokenizer.json, as --tokenizer"
    with path.open("rb") as file:
        try:
            meta = _PlainUnpickler(file).load()
        except Exception as error:  # a damaged pickle can raise anything
            raise UserError(f"{path} is not a plain pickle ({first_line(error)}): {remedy}.") from None
    stoi = meta.get("stoi") if isinstance(meta, dict) else None
    if not isinstance(stoi, dict) or not stoi or not all(isinstance(key, str) and len(key) == 1 for key in stoi):
        raise UserError(f"{path} has no `stoi` from single characters to ids: {remedy}.")
    if {number for number in stoi.values() if type(number) is int} != set(range(len(stoi))):
        raise UserError(f"the ids in {path} are not 0 to {len(stoi) - 1}, each once: {remedy}.")
    tokenizers = tokenizers_library()
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(stoi, merges=[], unk_token=_NO_UNKNOWN_TOKEN))
    backend.decoder = tokenizers.decoders.Fuse()
    return core.Tokenizer(backend.to_str())


def is_character_vocabulary(tokenizer: core.Tokenizer) -> bool:
    return getattr(tokenizer.backend.model, "unk_token", None) == _NO_UNKNOWN_TOKEN

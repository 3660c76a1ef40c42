"""The fast ways to encode give the tokenizer's own ids."""

from dataclasses import replace
from itertools import chain

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import core
from interop.tokenizer_files import load_tokenizer
from loaders.encode import encoders
from loaders.encode.encoders import WordCache, encode_in_pieces
from tests.helpers import ROOT, SCRIPTS, prose
from tests.loaders.helpers import CHINESE, OURS


def variant(change):
    backend = replace(OURS).backend
    change(backend)
    return core.Tokenizer(backend.to_str())


def with_pre_tokenizer(**options):
    return variant(lambda backend: setattr(backend, "pre_tokenizer", tokenizers.pre_tokenizers.ByteLevel(**options)))


TOKENIZERS = {
    "ours": OURS,
    "GPT-2's rule": with_pre_tokenizer(add_prefix_space=False),
    "no rule": with_pre_tokenizer(add_prefix_space=False, use_regex=False),
    "a token that strips": variant(lambda backend: backend.add_tokens([tokenizers.AddedToken("cat", rstrip=True)])),
    "a token of two words": variant(lambda backend: backend.add_tokens(["the cat"])),
    "SentencePiece": load_tokenizer(str(ROOT / "tests/checkpoints/model_args/tokenizer.model")),
}
CACHES = {name: WordCache(tokenizer.backend, tokenizer) for name, tokenizer in TOKENIZERS.items()}
PIECES = ["the", "cat", "the cat", " ", " ", "  ", "\n", "\t", "'s", "12", ".", "\u0301", "天", "\xa0", "\x1c", "😀"]


@pytest.mark.parametrize("name", TOKENIZERS)
@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_remembered_words_give_the_tokenizers_own_ids(name, text):
    assert CACHES[name].encode(text) == TOKENIZERS[name].encode([text])[0]
    assert (len(CACHES[name].words("a b")) == 2) == (name in ("ours", "GPT-2's rule"))


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize("text", [prose(300), CHINESE, SCRIPTS * 99], ids=["prose", "Chinese", "scripts"])
def test_a_huge_text_in_pieces_gives_the_tokenizers_own_ids(name, text, monkeypatch):
    monkeypatch.setattr(encoders, "PIECE_CHARS", 1000)
    pieces = list(encode_in_pieces(TOKENIZERS[name].backend, text))
    assert len(pieces) > 4
    assert list(chain(*pieces)) == TOKENIZERS[name].encode([text])[0]

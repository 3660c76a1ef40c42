"""The tokenizer that we train."""

import json

from hypothesis import given
from hypothesis import strategies as st

from loaders.encode import bpe
from loaders.encode.bpe import train_bpe
from tests.helpers import SCRIPTS, prose
from tests.loaders.helpers import TOKENIZER


@given(st.text() | st.just(SCRIPTS + "<|endoftext|><|im_start|>"))
def test_the_tokenizer_is_lossless_and_text_never_becomes_a_special_token(text):
    ids = TOKENIZER.encode([text])[0]
    assert TOKENIZER.decode(ids) == text
    assert not set(ids) & set(TOKENIZER.special_tokens)
    assert TOKENIZER.count_bytes(ids) == len(text.encode())


def test_combining_marks_stay_in_their_word():
    assert len(TOKENIZER.encode([" किताबें"])[0]) == 1


def test_cutting_a_huge_text_trains_the_same_tokenizer_and_an_endless_word_is_cut(monkeypatch):
    text = prose(99) + SCRIPTS * 20 + "天地，人山。12" * 99
    whole = train_bpe([text], 400)
    monkeypatch.setattr(bpe, "PIECE_CHARS", 7)
    assert train_bpe([text], 400) == whole
    longest = max(map(len, json.loads(train_bpe(["天地" * 3000], 400))["model"]["vocab"]))
    assert longest == 32 * 3
